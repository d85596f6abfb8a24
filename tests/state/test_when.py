"""`when`, against a Python `if`."""

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, conditionals, copies_of, loop_map, spec

import statefx

X = jnp.array([1.0, 4.0])


@pytest.mark.parametrize("pred", [True, False])
def test_it_returns_the_result_or_the_operands(pred):
    def run(p):
        swapped = statefx.when(p, lambda a, b: (b, a), X, -X)
        return statefx.when(p, lambda: None), statefx.when(p, lambda t: {"x": t["x"] * 2}, {"x": X}), swapped

    want = (None, {"x": 2 * X}, (-X, X)) if pred else (None, {"x": X}, (X, -X))
    assert_close([run(pred), jax.jit(run)(pred)], [want, want])


def test_lanes_that_skip_pass_their_gradient_through():
    xs = jnp.array([4.0, -1.0, 0.0])
    ours = jax.grad(lambda x: statefx.when(x > 0, jnp.sqrt, x))
    oracle = jax.grad(lambda x: jnp.sqrt(x) if x > 0 else x)
    assert_close(jax.jit(jax.vmap(ours))(xs), loop_map(oracle)(xs))


def test_an_operand_that_is_handed_back_stays_outside():
    (eqn,) = conditionals(lambda p, a, b: statefx.when(p, lambda a, b: (a + 1, b), a, b), True, 1.0, X)
    assert [var.aval.shape for var in (*eqn.invars, *eqn.outvars)] == [(), (), ()]


@pytest.mark.parametrize(
    ("fun", "operands", "message"),
    [
        (lambda x: None, (X,), "fun must return their structure"),
        (lambda a, b: [a, b], (X, X), "several as a tuple"),
        (jnp.sum, (X,), r"float32\[2\].* in the implicit else, but float32\[\].* in fun"),
        (X, (X,), "^fun must be callable"),
    ],
)
def test_a_result_unlike_the_operands_is_refused(fun, operands, message):
    with pytest.raises(TypeError, match=message):
        statefx.when(True, fun, *operands)


def test_with_no_operands_the_result_is_dropped():
    ref = jax.new_ref(0.0)
    assert statefx.when(jnp.array(True), lambda: jax.ref.swap(ref, ..., 1.0)) is None
    assert ref[...] == 1


def test_reading_the_weights_after_their_update_copies_nothing():
    def step(weights, average, fires):
        weights = weights * 0.9
        return weights, statefx.when(fires, lambda average: 0.9 * average + 0.1 * weights, average)

    shape = 512, 1024
    assert copies_of(shape, jax.jit(step, donate_argnums=(0, 1)), spec(*shape), spec(*shape), False) == 0
