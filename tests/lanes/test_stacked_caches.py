"""A cache with an axis of layers stays in place when rows are skipped."""

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, loop_map, normal, python_if
from jax import lax

import statefx
import statefx.testing

LAYERS, ROWS, LENGTH, WIDTH = 3, 8, 256, 64
W = normal(0, LAYERS, WIDTH, WIDTH) / 8


def layer(w, keys, x, at):
    keys = keys.at[at].set(x @ w)
    return keys, x + jax.nn.softmax(keys @ x) @ keys


def carried(cache, x, at):
    def step(i, carry):
        cache = carry[0].at[i, at].set(carry[1] @ W[i])
        return cache, carry[1] + jax.nn.softmax(cache[i] @ carry[1]) @ cache[i]

    return lax.fori_loop(0, LAYERS, step, (cache, x))


def scanned(cache, x, at):
    return lax.scan(lambda x, own: layer(*own, x, at)[::-1], x, (W, cache))[::-1]


def batch_first(cache, x, at):
    """The layers want a batch axis, here of one row."""

    def step(x, own):
        keys = lax.dynamic_update_slice(own[1], (x @ own[0])[:, None], (0, at, 0))
        return x + jnp.einsum("bt,btd->bd", jax.nn.softmax(jnp.einsum("btd,bd->bt", keys, x)), keys), keys

    x, cache = jax.jit(lambda x, cache: lax.scan(step, x, (W, cache), reverse=True))(
        x[None], cache[None].swapaxes(0, 1)
    )
    return cache[:, 0], x[0]


def in_linen(cache, x, at):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            keys = self.variable("cache", "keys", None)
            keys.value, x = layer(self.get_variable("params", "w"), keys.value, x, at)
            return x, None

    stack = nn.scan(Layer, variable_axes={"params": 0, "cache": 0}, length=LAYERS)()
    (x, _), changed = stack.apply({"params": {"w": W}, "cache": {"keys": cache}}, x, None, mutable="cache")
    return changed["cache"]["keys"], x


def in_nnx(cache, x, at):
    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    def run(x, own):
        keys, x = layer(own.w[...], own.keys[...], x, at)
        own.keys.set_value(keys)
        return x

    class Layers(nnx.Module):
        def __init__(self):
            self.w, self.keys = nnx.Param(W), nnx.Cache(cache)

    x = run(x, layers := Layers())
    return layers.keys.get_value(), x


def in_haiku(cache, x, at):
    stack = lambda: hk.layer_stack(LAYERS, with_per_layer_inputs=True)(lambda x, own: layer(*own, x, at)[::-1])
    return hk.transform(lambda: stack()(x, (W, cache))).apply({}, None)[::-1]


def decoding(cond, row, **options):
    return lambda cache, x, at, live: cond(live, lambda *both: row(*both, at), lambda *both: both, cache, x, **options)


@pytest.mark.parametrize("strategy", ["gather", "loop", "select"])
@pytest.mark.parametrize("axis", [0, 1], ids=["rows first", "layers first"])
@pytest.mark.parametrize("row", [carried, scanned, batch_first, in_linen, in_nnx, in_haiku])
def test_rows_that_decode(row, axis, strategy):
    cache, x = normal(1, ROWS, LAYERS, LENGTH, WIDTH) / 4, normal(2, ROWS, WIDTH)
    at, live = 31 * jnp.arange(ROWS), jnp.arange(ROWS) % 3 == 1
    batched = jax.vmap(decoding(statefx.cond, row, strategy=strategy, rate=0.1), (axis, 0, 0, 0), (axis, 0))
    step, args = jax.jit(batched, donate_argnums=0), (cache.swapaxes(0, axis).copy(), x, at, live)
    statefx.testing.assert_in_place(step, *args)
    assert step.lower(*args).compile().memory_analysis().temp_size_in_bytes < cache.nbytes * 0.9
    new, out = step(*args)
    assert_close((new.swapaxes(0, axis), out), loop_map(decoding(python_if, jax.jit(row)))(cache, x, at, live), 1e-4)


def test_the_gradient_through_a_scanned_cache(lowering):
    cache, x, at, live = (
        normal(1, 3, LAYERS, 8, WIDTH) / 4,
        normal(2, 3, WIDTH),
        jnp.arange(3),
        np.array([True, False, True]),
    )
    loss = lambda over, cond: jax.grad(
        lambda *a: sum((y**2).sum() for y in over(decoding(cond, batch_first))(*a, at, live)), (0, 1)
    )
    assert_close(jax.jit(loss(jax.vmap, statefx.cond))(cache, x), loss(loop_map, python_if)(cache, x), 1e-3)


@pytest.mark.parametrize("strategy", ["gather", "loop"])
@pytest.mark.parametrize(
    "row",
    [
        lambda cache, x, at: (jnp.stack([keys.at[at].set(x) for keys in cache]), x),
        lambda cache, x, at: (jnp.concatenate([cache[:, 1:], (x @ W)[:, None]], 1), x),
    ],
    ids=["restacked", "shifted"],
)
def test_assert_in_place_fails_if_a_row_that_decodes_copies_its_cache(row, strategy):
    step = jax.jit(jax.vmap(decoding(statefx.cond, row, strategy=strategy)), donate_argnums=0)
    args = jnp.zeros((ROWS, LAYERS, LENGTH, WIDTH)), jnp.zeros((ROWS, WIDTH)), jnp.arange(ROWS), jnp.ones(ROWS, bool)
    with pytest.raises(AssertionError, match=r"cache f.*put back"):
        statefx.testing.assert_in_place(step, *args)
