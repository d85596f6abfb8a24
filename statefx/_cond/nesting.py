"""A conditional in a branch of another, when a pass of the outer one sums its results over the lanes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statefx._cond import assembling, batching
from statefx._cond.conditional import Conditional
from statefx._cond.primitive import branch_p
from statefx._jaxpr import casts, compat
from statefx._jaxpr.compat import Eqn
from statefx._lanes import across_lanes, sums
from statefx._lanes.batch import Axes


def _summed(eqn: Eqn, live: jax.Array, values: Sequence[Any], summed: Sequence[bool]) -> list[Any]:
    """The outer lanes become a level of this conditional. Those that are not live take a branch that gives zeros."""
    cond, (index, *operands) = Conditional(**eqn.params).with_wide_sums(summed), values
    idle = cond.experts.number if cond.experts else len(cond.branches)
    if cond.experts is None or len(cond.branches) == 1:
        nothing = assembling.Part(compat.trace(lambda: [], []), [], [])
        zeros = assembling.assemble(cond, [nothing], cond.inputs, cond.outputs).branches
        cond = cond.replace(branches=(*cond.branches, *zeros))
    index = jnp.where(casts.retype(live, jax.typeof(index)), jnp.asarray(index).astype(jnp.int32), idle)

    def rule(axis: Any, args: Sequence[Any], dims: Axes) -> tuple[Sequence[Any], Axes]:
        return batching.with_level(cond, axis, args, dims, summed)

    return across_lanes.with_rule(rule, [index, *operands], cond.result_avals())


sums.register(branch_p, _summed)
