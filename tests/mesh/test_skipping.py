"""Conditionals, loops and row resets skip work under every kind of mesh axis, and their lanes stay where they are."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from device_paths import compiled_safely
from helpers import assert_close, loop_map, normal, python_if
from jax import P, lax
from meshes import collectives, on_mesh, put

import statefx
import statefx.testing

BATCH, LENGTH, WIDTH, HIDDEN = 8, 60, 128, 512
W = normal(0, WIDTH, HIDDEN) / 11, normal(1, HIDDEN, WIDTH) / 22
X, LIVE = normal(2, BATCH, LENGTH, WIDTH), (normal(3, BATCH, LENGTH) > 1).at[:4].set(False)  # Half the devices idle.
WEIGHTS = {
    "replicated": ((), ()),
    "fsdp": (("d",), (None, "d")),
    "tensor": ((None, "t"), ("t",)),
    "both": (("d", "t"), ("t", "d")),
}


def mlp(w, x):
    # An explicit axis makes a product say where its sum goes.
    is_split = any(jax.typeof(w[1]).sharding.spec)
    return jnp.matmul(jnp.tanh(x @ w[0]), w[1], out_sharding=jax.typeof(x).sharding.spec if is_split else None)


def gradient(fun):
    return jax.jit(jax.value_and_grad(lambda *args: (fun(*args) ** 2).mean(), (0, 1)))


def by_mask(w, x, live):
    return statefx.when(live, lambda x: x + mlp(w, x), x, rate=0.1)


def by_vmap(w, x, live):
    return jax.vmap(jax.vmap(functools.partial(by_mask, w)))(x, live)


@functools.cache
def expected():
    return jax.device_get(gradient(lambda w, x, live: jnp.where(live[..., None], x + mlp(w, x), x))(W, X, LIVE))


def assert_lanes_stay(step, *args):
    found = collectives(step, *args)
    assert {kind for kind, _ in found} <= {"all-reduce", "all-gather", "reduce-scatter"}
    weights = [f"[{size}," for size in (WIDTH, WIDTH // 2, HIDDEN, HIDDEN // 2)]
    assert all(any(shape in types for shape in weights) for kind, types in found if kind == "all-gather")


@pytest.mark.parametrize("form", [by_mask, by_vmap])
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("tensor", ["auto", "explicit"])
@pytest.mark.parametrize("data", ["auto", "explicit"])
def test_tokens(data, tensor, weights, form):
    want = expected()
    with on_mesh(d=(2, data), t=(2, tensor)):
        args = tuple(put(w, *spec) for w, spec in zip(W, WEIGHTS[weights])), put(X, "d"), put(LIVE, "d")
        step = gradient(form)
        assert_close(jax.device_get(step(*args)), want, 1e-4)
        report = statefx.explain(step, *args)
        assert {(site.lowering, site.devices) for site in report.sites} == {("gather", 2)}
        assert "all-reduce" in {each.kind for each in report.collectives}
        assert_lanes_stay(step, *args)


@pytest.mark.parametrize("split", [(None, "d"), ("d", "s"), (("d", "s"),)], ids=["sequence", "both", "batch twice"])
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_other_ways_to_split_the_tokens(kind, split):
    want = expected()
    with on_mesh(d=(2, kind), s=(2, kind)):
        args, step = (put(W), put(X, *split), put(LIVE, *split)), gradient(by_mask)
        assert_close(jax.device_get(step(*args)), want, 1e-4)
        statefx.testing.assert_skips_work(step, *args)
        assert_lanes_stay(step, *args)


def test_lanes_that_come_from_a_batch_of_tokens_with_no_mesh_in_force():
    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    table, tokens = normal(4, 50, WIDTH), np.arange(BATCH * (LENGTH + 1)).reshape(BATCH, -1) % 50

    def loss(form, w, table, tokens):
        flat = tokens[:, 1:].reshape(-1)
        return (form(w, table[flat], flat < 5) ** 2).mean()

    shardings = [jax.NamedSharding(mesh, spec) for spec in (P("d"), P(), P("d"))]
    step = jax.jit(jax.grad(functools.partial(loss, by_mask)), in_shardings=shardings)
    plain = lambda w, x, live: jnp.where(live[:, None], x + mlp(w, x), x)
    assert_close(step(W, table, tokens), jax.grad(functools.partial(loss, plain))(W, table, tokens), 1e-4)
    assert {(site.lowering, site.devices) for site in statefx.explain(step, W, table, tokens).sites} == {("gather", 4)}


def gated(w, x):
    """The split of a sharded dimension makes the compiler permute, which waits for every device."""
    a, b = jnp.split(x @ w[0], 2, -1)
    return jnp.concatenate([a * b, a], -1) @ w[1]


@pytest.mark.parametrize("data", ["auto", "explicit", "manual", "manual, unchecked"])
def test_devices_that_skip_beside_an_automatic_tensor_axis_do_not_wait_for_each_other(data):
    form = lambda w, x, live: statefx.when(live, lambda x: x + gated(w, x), x, rate=0.1)
    if data.startswith("manual"):
        specs = {"in_specs": (P(), P("d"), P("d")), "out_specs": P("d")}
        form = jax.shard_map(form, axis_names={"d"}, check_vma=data == "manual", **specs)
    want = jax.device_get(gradient(lambda w, x, live: jnp.where(live[..., None], x + gated(w, x), x))(W, X, LIVE))
    with on_mesh(d=(2, "explicit" if data == "explicit" else "auto"), t=(2, "auto")):
        args, step = ((put(W[0], None, "t"), put(W[1], "t")), put(X, "d"), put(LIVE, "d")), gradient(form)
        assert_close(jax.device_get(compiled_safely(step, *args)(*args)), want, 1e-4)
        statefx.testing.assert_skips_work(step, *args)


@pytest.mark.parametrize("strategy", ["select", "gather"])
def test_a_sharding_constraint_in_a_branch(strategy):
    def layer(w, x):
        return x + lax.with_sharding_constraint(jnp.tanh(x @ w[0]), P("d", None, "t")) @ w[1]

    want = expected()
    with on_mesh(d=(2, "auto"), t=(2, "auto")):
        step = gradient(lambda w, x, live: statefx.when(live, functools.partial(layer, w), x, strategy=strategy))
        args = (put(W[0], None, "t"), put(W[1], "t")), put(X, "d"), put(LIVE, "d")
        assert_close(jax.device_get(step(*args)), want, 1e-4)
        assert_lanes_stay(step, *args)


def repeated(loop, w, x, trips):
    return loop(lambda c: c[0] < trips, lambda c: (c[0] + 1, mlp(w, c[1])), (0, x))[1]


def python_while(test, body, carry):
    while test(carry):
        carry = body(carry)
    return carry


@pytest.mark.parametrize("strategy", ["auto", "select", "loop"])
@pytest.mark.parametrize("weights", ["replicated", "fsdp"])
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_uneven_loops(kind, weights, strategy):
    x, trips = X[0, :16], np.array([0, 1, 3, 1] * 3 + [0] * 4)
    total = lambda over, loop: jax.value_and_grad(lambda w, *a: over(functools.partial(repeated, loop, w))(*a).sum())
    want = jax.device_get(total(loop_map, python_while)(W, x, trips))
    with on_mesh(d=(4, kind)):
        args = tuple(put(w, *spec) for w, spec in zip(W, WEIGHTS[weights])), put(x, "d"), put(trips, "d")
        loop = functools.partial(statefx.while_loop, strategy=strategy)
        assert_close(jax.device_get(jax.jit(total(jax.vmap, loop))(*args)), want, 1e-3)
        forward = jax.jit(lambda w, *rest: jax.vmap(functools.partial(repeated, loop, w))(*rest))
        assert {kind for kind, _ in collectives(forward, *args)} == ({"all-gather"} if weights == "fsdp" else set())


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_reset_of_rows_moves_no_row(kind, axis):
    done, shape = np.arange(16) % 5 == 0, np.roll([16, 3], axis).tolist()
    with on_mesh(d=(2, kind), t=(2, kind)):
        step = jax.jit(lambda cache, done: statefx.reset_if(done, cache, axis=axis, rate=0.01), donate_argnums=0)
        args = put(jnp.ones((*shape, 64, 1024)), *np.roll(["d", None], axis), None, "t"), put(done, "d")
        assert set(collectives(step, *args)) <= {("all-reduce", "s32[]")}  # The devices agree on a count.
        statefx.testing.assert_in_place(step, *args)
        statefx.testing.assert_skips_work(step, *args)
        assert np.array_equal(np.asarray(step(*args)).mean((1 - axis, 2, 3)), ~done)


@pytest.mark.parametrize("strategy", ["select", "gather", "loop"])
@pytest.mark.parametrize("jit", [jax.jit, lambda fun: fun], ids=["jit", "eager"])
def test_constants_repeated_functions_and_small_experts_on_an_explicit_axis(jit, strategy):
    w, x, index = normal(0, 4, 6, 6), normal(1, 8, 6), np.arange(8) % 4

    def lane(cond, switch, dispatch):
        def run(i, x):
            halved = cond(i > 1, lambda: x[0] / 2, lambda: 0.0, strategy=strategy)
            bent = switch(i, [jnp.sin, jnp.cos, jnp.sin, jnp.zeros_like], x, strategy=strategy)
            return halved + bent + dispatch(i, lambda w, x: x @ w, w, x, strategy=strategy)

        return run

    plain = lane(python_if, lambda i, funs, x, **_: funs[i](x), lambda i, fun, w, x, **_: fun(w[i], x))
    want = jax.device_get(loop_map(plain)(index, x))
    with on_mesh(d=(4, "explicit")):
        w = np.asarray(w)
        ours = jax.vmap(lane(statefx.cond, statefx.switch, statefx.dispatch))
        assert_close(jax.device_get(jit(ours)(*put((index, x), "d"))), want)
        assert statefx.explain(ours, *put((index, x), "d")).sites


def test_explain_with_a_collective_in_a_batched_branch():
    token = lambda up, down, x: statefx.when(x[0] > 0, lambda x: lax.psum(x @ up @ down, "t"), x, rate=0.1)
    specs = {"in_specs": (P(None, "t"), P("t"), P("d")), "out_specs": P("d")}
    with on_mesh(d=(2, "auto"), t=(2, "auto")):
        report = statefx.explain(jax.shard_map(jax.vmap(token, (None, None, 0)), **specs), *W, X.reshape(-1, WIDTH))
    assert report.sites[0].lanes == BATCH * LENGTH // 2 and report.collectives[0].kind == "all-reduce"
