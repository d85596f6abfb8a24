"""A lane of a `Dispatch` whose index is the number of experts gets zeros, under every lowering."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, lowered_as_for_a_gpu, normal
from jax import P
from jax.sharding import AxisType

import statefx

EXPERTS, INDEX = 4, np.array([4, 0, 3, 4, 4, 3, 1, 4], np.int32)


def expert(w, x):
    """The second result could reuse the buffer of `x`."""
    return jnp.log(x) @ w, x.at[0].add(w[0, 0])


def with_padding(strategy, w, index, x, **axes):
    return statefx.dispatch(index, expert, w, x, where=index < EXPERTS, strategy=strategy, **axes)


def with_gradient(fun):
    def loss(w, index, x):
        outs = fun(w, index, x)
        return sum(jnp.sin(out + 1).sum() for out in outs), outs

    return jax.grad(loss, (0, 2), has_aux=True)


def case(width, index=INDEX):
    """The lanes with no expert hold values for which an expert gives NaN."""
    w, x = (
        normal(0, EXPERTS, width, width),
        (abs(normal(1, len(index), width)) + 1) * np.where(index < 4, 1, -1)[:, None],
    )

    def plain(w, index, x):
        lanes = [expert(w[i], row) if i < EXPERTS else (0 * row, 0 * row) for i, row in zip(index, x)]
        return tuple(map(jnp.stack, zip(*lanes)))

    return (w, index, x), jax.device_get(with_gradient(plain)(w, index, x))


@pytest.mark.parametrize("width", [2, 48], ids=["tiny", "large"])
@pytest.mark.parametrize("how", ["select", "gather", "loop", "gpu", "eager"])
def test_lanes(how, width):
    args, want = case(width)
    strategy = how if how in ("select", "loop") else "gather"
    step = with_gradient(jax.vmap(functools.partial(with_padding, strategy), (None, 0, 0)))
    with lowered_as_for_a_gpu(1e6) if how == "gpu" else contextlib.nullcontext():
        assert_close((step if how == "eager" else jax.jit(step))(*args), want, 1e-4)


def test_one_lane(strategy):
    args, want = case(8, INDEX[:2])
    lanes = lambda w, index, x: tuple(map(jnp.stack, zip(*map(functools.partial(with_padding, strategy, w), index, x))))
    assert_close(jax.jit(with_gradient(lanes))(*args), want, 1e-4)


@pytest.mark.parametrize("tokens", ["e", None])
def test_sharded_experts(tokens):
    args, want = case(8)
    step = with_gradient(jax.vmap(functools.partial(with_padding, "auto", axis_name="e"), (None, 0, 0)))
    with jax.set_mesh(jax.make_mesh((2,), ("e",), (AxisType.Auto,))):
        got = jax.jit(step)(*jax.device_put(args, (P("e"), P(tokens), P(tokens))))
    assert_close(jax.device_get(got), want, 1e-4)
