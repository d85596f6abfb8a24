"""`axis_index` in a branch or a loop is the number of the lane, as in `lax`."""

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close
from jax import lax

import statefx

XS = jnp.array([0.5, -1.0, 2.0, -3.0, 1.0])
AROUND = {
    "bare": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x: lax.scan(lambda x, _: (f(x), None), x, length=2)[0],
    "conditional": lambda f: lambda x: statefx.cond(x > 0.7, f, lambda x: f(2 * x), x),
}


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("around", AROUND)
def test_in_a_branch(around, transform, lowering):
    branch = AROUND[around](lambda x: x * (lax.axis_index("i") + 2))

    def total(cond, xs):
        return (jax.vmap(lambda x: cond(x > 0, branch, jnp.sin, x), axis_name="i")(xs) ** 2).sum()

    got = transform(jax.value_and_grad(lambda xs: total(statefx.cond, xs)))(XS)
    assert_close(got, jax.value_and_grad(lambda xs: total(lax.cond, xs))(XS))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_in_both_functions_of_a_loop_under_two_vmaps(transform, lowering):
    def run(loop):
        lane = lambda x: loop(lambda x: x < 2 * lax.axis_index("i"), lambda x: x + 1 + lax.axis_index("j"), x)
        return transform(jax.vmap(jax.vmap(lane, axis_name="i"), axis_name="j"))(jnp.stack([XS, -XS]))

    assert_close(run(statefx.while_loop), run(lax.while_loop))


@pytest.mark.parametrize("pred", [True, False])
def test_under_a_predicate_that_the_lanes_share(pred):
    lane = lambda x: statefx.when(jnp.array(pred), lambda x: x + lax.axis_index("i"), x)
    assert_close(jax.vmap(lane, axis_name="i")(XS), XS + pred * jnp.arange(5))
