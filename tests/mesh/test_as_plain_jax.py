"""What works on a mesh under `jnp.where` or `lax` works in a site, under every lowering."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from device_paths import compiled_safely
from helpers import assert_close, normal, temp_bytes
from jax import P, lax
from meshes import KINDS, on_mesh, put

import statefx

W, X = normal(0, 16, 16) / 4, normal(1, 32, 16)
LIVE = np.arange(32) % 11 < 2


def in_a_branch(strategy, fun, w, live, x):
    return statefx.when(live, functools.partial(fun, w), x, strategy=strategy)


def in_a_loop(strategy, fun, w, live, x):
    return statefx.while_loop(lambda c: c[0], lambda c: (False, fun(w, c[1])), (live, x), strategy=strategy)[1]


def in_an_expert(strategy, fun, w, live, x):
    expert = lambda gain, x: gain[0] * fun(w, x) + gain[1] * x
    return statefx.dispatch(live, expert, np.tile(np.float32([[0, 1], [1, 0]]), 200), x, strategy=strategy)


def plain(fun, w, live, x):
    return jnp.where(live, fun(w, x), x)


def with_gradient(site, fun):
    lanes = lambda w, live, x: jax.vmap(functools.partial(site, fun, w))(live, x)
    return jax.value_and_grad(lambda *args: jnp.sin(lanes(*args)).sum(), (0, 2))


def dense(w, x):
    return jnp.tanh(x @ w)


def over_tensor_axis(names):
    def device(w, x):
        return lax.all_gather(dense(w, x), "t", tiled=True, to="invarying")

    return lambda w, x: jax.shard_map(device, in_specs=(P(None, "t"), P()), out_specs=P(), axis_names=names)(w, x)


SITES = pytest.mark.parametrize("site", [in_a_branch, in_a_loop, in_an_expert])
STRATEGIES = pytest.mark.parametrize("strategy", ["select", "gather", "loop"])


@SITES
@STRATEGIES
@pytest.mark.parametrize(("sizes", "names"), [((2, 2), {"t"}), ((2, 2), set()), ((4, 1), set())], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_shard_map_over_the_tensor_axis(kind, sizes, names, strategy, site):
    want = jax.device_get(with_gradient(plain, dense)(W, LIVE, X))
    with on_mesh(d=(sizes[0], kind), t=(sizes[1], kind)):
        step, args = (
            with_gradient(functools.partial(site, strategy), over_tensor_axis(names)),
            (put(W, None, "t"), *put((LIVE, X), "d")),
        )
        assert_close(jax.device_get(compiled_safely(step, *args)(*args)), want, 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_of_a_weight_in_a_shard_map_is_not_made_for_each_lane(kind):
    step = with_gradient(functools.partial(in_a_branch, "select"), over_tensor_axis({"t"}))
    with on_mesh(d=(2, kind), t=(2, kind)):
        args = put(np.ones((256, 256), "f4"), None, "t"), *put((np.ones(512, bool), np.ones((512, 256), "f4")), "d")
        assert temp_bytes(step, *args) < 4 << 20  # A copy for each lane would take 32 MiB.


@SITES
@STRATEGIES
@pytest.mark.parametrize("kind", KINDS)
def test_rbg_keys(kind, strategy, site):
    noisy = lambda w, x: dense(w, x) * jax.random.uniform(jax.random.key(x[0].astype(int), impl="rbg"), x.shape)
    want = np.stack([plain(noisy, W, *lane) for lane in zip(LIVE, X)])
    with on_mesh(d=(2, kind), t=(2, kind)):
        step = jax.jit(jax.vmap(functools.partial(site, strategy, noisy), (None, 0, 0)))
        assert_close(np.asarray(step(put(W), *put((LIVE, X), "d"))), want)


@pytest.mark.parametrize("site", [in_a_branch, in_a_loop])
@pytest.mark.parametrize("sizes", [(2, 2), (4, 1)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_callback_fires_once_for_each_live_lane(kind, sizes, site):
    seen = []
    noted = lambda w, x: jax.debug.callback(lambda x: seen.append(float(x)), x[0]) or dense(w, x)
    with on_mesh(d=(sizes[0], kind), t=(sizes[1], kind)):
        got = jax.jit(jax.vmap(functools.partial(site, "auto", noted), (None, 0, 0)))(put(W), *put((LIVE, X), "d"))
        jax.effects_barrier()
    assert_close(np.asarray(got), np.where(LIVE[:, None], dense(W, X), X))
    assert sorted(seen) == sorted(np.asarray(X)[LIVE, 0].tolist())


@SITES
@STRATEGIES
@pytest.mark.parametrize("where", ["outside", "inside"])
def test_reduced_weights(where, strategy, site):
    want = jax.device_get(with_gradient(plain, dense)(W, LIVE, X))
    with on_mesh(d=(4, "explicit")):
        reduced = lambda w: jax.reshard(w, P(reduced={"d"}))
        inner = with_gradient(
            functools.partial(site, strategy), lambda w, x: dense(reduced(w) if where == "inside" else w, x)
        )

        def step(w, *rest):
            value, (dw, dx) = inner(reduced(w) if where == "outside" else w, *rest)
            return value, (jax.reshard(dw, P()), dx)

        assert_close(jax.device_get(jax.jit(step)(put(W), *put((LIVE, X), "d"))), want, 1e-4)


@SITES
@STRATEGIES
@pytest.mark.parametrize("jit", [jax.jit, lambda fun: fun], ids=["jit", "eager"])
@pytest.mark.parametrize("kind", KINDS)
def test_sharded_arrays_with_no_mesh_in_force(kind, jit, strategy, site):
    want = jax.device_get(with_gradient(plain, dense)(W, LIVE, X))
    with on_mesh(d=(2, kind), t=(2, kind)):
        args = put(W), *put((LIVE, X), "d")
    forward = jit(lambda w, *rest: jax.vmap(functools.partial(site, strategy, dense, w))(*rest))
    assert_close(np.sin(np.asarray(forward(*args))).sum(), want[0], 1e-4)
    if kind == "auto":  # On explicit axes JAX's own gradient needs a mesh.
        assert_close(jax.device_get(jit(with_gradient(functools.partial(site, strategy), dense))(*args)), want, 1e-4)


@SITES
@pytest.mark.parametrize("spec", [P(), P(P.UNCONSTRAINED)], ids=["whole", "open"])
def test_a_constraint_where_the_lanes_take_every_axis(spec, site):
    constrained = lambda w, x: lax.with_sharding_constraint(dense(w, x), spec)
    want = jax.device_get(with_gradient(plain, dense)(W, LIVE, X))
    with on_mesh(d=(4, "auto")):
        step = jax.jit(with_gradient(functools.partial(site, "gather"), constrained))
        assert_close(jax.device_get(step(put(W), *put((LIVE, X), "d"))), want, 1e-4)


@pytest.mark.parametrize("axis_name", ["e", None])
def test_an_expert_that_reads_the_stack(axis_name):
    w, index = normal(2, 4, 16, 16) / 4, np.arange(32) % 4
    ours = lambda w, i, x: statefx.dispatch(i, lambda own, x: x @ (own + w[0]), w, x, axis_name=axis_name)
    gradient = lambda fun: jax.jit(jax.value_and_grad(lambda *args: jnp.sin(fun(*args)).sum(), (0, 2)))
    want = jax.device_get(gradient(lambda w, i, x: jnp.einsum("td,tde->te", x, w[i] + w[:1]))(w, index, X))
    with on_mesh(e=(4, "auto")):
        assert_close(jax.device_get(gradient(ours)(*put((w, index, X), "e"))), want, 1e-4)
