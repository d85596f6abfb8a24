"""The forward walk, against which outputs change when an input does."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import statefx
from statefx._jaxpr import dataflow, jaxprs


class Reached(dataflow.Analysis):
    nothing = False

    def transfer(self, eqn, operands):
        return self.through_bodies(eqn, operands) or [any(operands)] * len(eqn.outvars)


def shift(a, b, c, d):
    """It takes three trips for `a` to reach `d`."""
    return a, b + a, c + b, d + c


FUNCTIONS = {
    "jit": jax.jit(shift),
    "checkpoint": jax.checkpoint(shift),
    "cond": lambda *xs: lax.cond(jnp.array(True), shift, lambda *xs: xs, *xs),
    "statefx.when": lambda *xs: statefx.when(jnp.array(True), shift, *xs),
    "scan": lambda *xs: lax.scan(lambda xs, _: (shift(*xs), xs[2]), xs, length=5),
    "loop": lambda *xs: statefx.while_loop(lambda _: True, lambda xs: shift(*xs), xs, max_steps=5),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_input_reaches_the_outputs_that_it_changes(name):
    ones = [jnp.float32(1)] * 4
    jaxpr = jax.make_jaxpr(FUNCTIONS[name])(*ones)
    for i in range(4):
        flags = [j == i for j in range(4)]
        moved = jaxprs.run(jaxpr, *(x + flag for x, flag in zip(ones, flags)))
        changed = [bool((x != y).any()) for x, y in zip(moved, jaxprs.run(jaxpr, *ones))]
        assert Reached().outputs(jaxpr, flags) == changed
