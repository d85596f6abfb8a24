"""JAX assumes that a function and its custom rule put the batch on one axis, under `lax` and statefx alike."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, copies_of, loop_map, normal, spec
from jax import lax

import statefx
import statefx.testing

SIDE = 130  # A square of this side is kept in place, and a transposed one has the same shape.


def count(loop, n, x):
    return loop(lambda c: c[0] < n, lambda c: (c[0] + 1, 2 * c[1]), (0, x))[1]


def stack(scan, x):
    return scan(lambda c, row: (c + row, c), 1.0, x)[1]


PAIRS = {
    "cond": (
        lambda p, x: statefx.when(p, lambda x: 2 * x, x),
        lambda p, x: lax.cond(p, lambda x: 2 * x, lambda x: x, x),
    ),
    "reset": (lambda p, x: statefx.reset_if(p, x), lambda p, x: lax.cond(p, jnp.zeros_like, lambda x: x, x)),
    "loop": (functools.partial(count, statefx.while_loop), functools.partial(count, lax.while_loop)),
    "scan": (lambda _, x: stack(functools.partial(statefx.scan, checkpoints=2), x), lambda _, x: stack(lax.scan, x)),
}


def with_rule(ours, plain):
    fun = jax.custom_jvp(ours)
    fun.defjvp(lambda xs, ts: (plain(*xs), plain(xs[0], ts[1])))
    return fun


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("pred", [np.arange(SIDE) % 3 == 0, np.array(True)], ids=["batched", "shared"])
def test_mapped_over_the_second_axis(name, pred):
    (ours, plain), x, axes = PAIRS[name], normal(0, SIDE, SIDE), (0 if pred.ndim else None, 1)
    batched = jax.jit(jax.vmap(with_rule(ours, plain), axes))
    want = jax.vmap(plain, axes)(pred, x)
    assert_close(jax.jvp(functools.partial(batched, pred), (x,), (x,)), (want, want), 1e-4)


def test_a_batched_loop_under_a_second_vmap():
    ours, plain = (jax.vmap(fun) for fun in PAIRS["loop"])
    n, x = jnp.arange(3), normal(0, 3, 3)
    got = jax.jvp(functools.partial(jax.jit(jax.vmap(with_rule(ours, plain), (None, 0))), n), (x,), (x,))[1]
    assert_close(got, loop_map(plain, (None, 0))(n, x))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_buffer_on_the_second_axis_stays_in_place_through_two_conditionals(wrap):
    def lane(p, cache):
        cache = statefx.when(p, lambda cache: cache.at[3].set(1.0), cache, strategy="loop")
        return statefx.reset_if(~p, cache, strategy="loop")

    step = jax.jit(jax.vmap(wrap(lane), (0, 1), 1), donate_argnums=1)
    args = jnp.arange(8) < 3, spec(64, 8, 1024)
    statefx.testing.assert_in_place(step, *args)
    assert copies_of((64, 8, 1024), step, *args) == copies_of((8, 64, 1024), step, *args) == 0
