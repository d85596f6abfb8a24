"""A sharded site sends what the plain form sends, and counts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu import cards
from helpers import assert_close, normal, spec, temp_bytes
from jax import P, lax
from meshes import collectives, on_mesh, put

import statefx

BF16 = jnp.bfloat16


def mlp(w, x):
    return x + jax.nn.gelu(x @ w[0].astype(BF16)) @ w[1].astype(BF16)


LAYERS = {
    "casts": mlp,
    "casts in a checkpoint": jax.checkpoint(jax.jit(mlp)),
    "transposes first": lambda w, x: mlp([w[1].T, w[0].T], x),
}


def where(live, fun, x):
    return jnp.where(live[..., None], fun(x), x)


def gradient(when, layer, before=lambda w: w):
    return jax.grad(
        lambda w, x, live: (when(live, functools.partial(layer, before(w)), x).astype("f4") ** 2).mean(), (0, 1)
    )


@pytest.mark.gpu
@pytest.mark.skipif(not cards.has_compiler, reason="needs the extra cuda-compiler")
@pytest.mark.parametrize("strategy", ["gather", "select"])
@pytest.mark.parametrize("layer", [*LAYERS, "cast before the site"])
def test_fully_sharded_weights_travel_in_the_dtype_of_their_products(layer, strategy):
    on = functools.partial(cards.spec, on=cards.mesh(d=8))
    w, x = (on((1024, 4096), "f4", "d"), on((4096, 1024), "f4", None, "d")), on((8, 2048, 1024), BF16, "d")
    before = (lambda w: w) if layer in LAYERS else lambda w: [each.astype(BF16) for each in w]

    def sent(when):
        shardings = jax.tree.map(lambda a: a.sharding, (w, x))
        step = jax.jit(gradient(when, LAYERS.get(layer, mlp), before), out_shardings=shardings)
        return cards.count(step, w, x, on((8, 2048), bool, "d")).sent

    assert 0 < sent(functools.partial(statefx.when, strategy=strategy)) <= 1.01 * sent(where)


@pytest.mark.parametrize("tensor", [None, "t"])
@pytest.mark.parametrize("layer", [*LAYERS, "also in full precision"])
def test_narrow_weights_keep_their_values(layer, tensor):
    fun = LAYERS.get(layer, lambda w, x: mlp(w, x) + (w[0] - w[0].astype(BF16))[:1, None, :16].astype(BF16) * 500)
    w, x, live = (normal(0, 16, 32) / 4, normal(1, 32, 16) / 6), normal(2, 4, 8, 16).astype(BF16), normal(3, 4, 8) > 0
    want = jax.device_get(jax.jit(gradient(where, fun))(w, x, live))
    with on_mesh(d=(2, "auto"), t=(2, "auto")):
        step = jax.jit(gradient(functools.partial(statefx.when, strategy="gather"), fun))
        got = step((put(w[0], "d", tensor), put(w[1], tensor, "d")), put(x, "d"), put(live, "d"))
    assert_close(jax.device_get(got), want, 3e-3 if layer in LAYERS else 2e-2)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_explain_lists_the_gathers_of_a_sites_weights(kind):
    lane = lambda w, x: statefx.when(x[0] > 1, lambda x: jnp.tanh(x @ w), x, strategy="gather")
    with on_mesh(d=(4, kind)):
        step = lambda w, x: jax.vmap(functools.partial(lane, w))(x)
        report = statefx.explain(step, put(normal(0, 64, 64), "d"), put(normal(1, 32, 64), "d"))
    assert [(each.kind, each.bytes) for each in report.collectives] == [("all-gather", 64 * 64 * 4)]


def test_the_axis_of_the_experts_is_inferred():
    w, index, x = normal(0, 8, 32, 32) / 6, np.arange(64) * 5 % 8, normal(1, 64, 32)
    with_gradient = lambda fun: jax.jit(jax.value_and_grad(lambda *args: jnp.sin(fun(*args)).sum(), (0, 2)))
    want = jax.device_get(with_gradient(lambda w, i, x: jnp.einsum("td,tde->te", x, w[i]))(w, index, x))
    with on_mesh(e=(4, "auto")):
        step, args = (
            with_gradient(lambda w, i, x: statefx.dispatch(i, lambda w, x: x @ w, w, x)),
            put((w, index, x), "e"),
        )
        assert_close(jax.device_get(step(*args)), want, 1e-4)
        assert "all-gather" not in dict(collectives(step, *args))
        assert {site.lowering for site in statefx.explain(step, *args).sites} == {"exchange"}


def with_a_matrix(w, matrix, index, x):
    return statefx.dispatch(index, lambda w, x: jnp.tanh(x @ w) @ matrix, w, x, axis_name="e")


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_matrix_that_may_differ_between_devices_travels_once(check_vma):
    w, matrices, x = normal(0, 8, 32, 32) / 6, normal(1, 4 * 32, 32), normal(2, 64, 32)
    with_gradient = lambda fun: jax.jit(jax.value_and_grad(lambda *args: jnp.sin(fun(*args)).sum(), (0, 1, 3)))

    def plain(w, matrices, index, x):
        return jnp.tanh(jnp.einsum("td,tde->te", x, w[index])).reshape(4, 16, 32) @ matrices.reshape(4, 32, 32)

    for index in np.arange(64) * 5 % 8, np.full(64, 3):
        want = jax.device_get(with_gradient(plain)(w, matrices, index, x))
        with on_mesh(e=(4, "auto")):
            layer = jax.shard_map(with_a_matrix, in_specs=P("e"), out_specs=P("e"), check_vma=check_vma)
            assert_close(jax.device_get(with_gradient(layer)(w, matrices, index, x)), want, 1e-3)
    with on_mesh(e=(4, "auto")):
        large = spec(8, 256, 256), spec(1024, 256), jax.ShapeDtypeStruct((4096,), "i4"), spec(4096, 256)
        assert temp_bytes(with_gradient(layer), *large) < 32 << 20  # A copy for each token would take 256 MiB.


@pytest.mark.parametrize("tokens", [P("e"), P()], ids=["split", "on every device"])
def test_axis_index_in_an_expert_is_the_callers_or_is_refused(tokens):
    w, index, x = normal(0, 4, 8), np.array([3, 2, 1, 0]), normal(1, 4, 8)
    masked = lambda w, i, x: statefx.dispatch(i, lambda w, x: x * w[None] + lax.axis_index("e"), w, x, axis_name="e")
    one_lane = lambda w, i, x: masked(w, i[0], x)
    with on_mesh(e=(4, "auto")):
        run = lambda f: jax.jit(jax.shard_map(f, in_specs=(P("e"), tokens, tokens), out_specs=P("e")))(w, index, x)
        got = np.asarray(run(masked)).reshape(4, -1, 8)
        with pytest.raises(ValueError, match="calls axis_index over the mesh axis 'e', which splits the experts"):
            run(one_lane)
    products = np.asarray(x * w[index]).reshape(-1, *got.shape[1:])
    assert_close(got, products + np.arange(4, dtype="f4")[:, None, None])
