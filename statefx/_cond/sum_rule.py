"""A conditional in a branch of another, when a pass of the outer one sums its results over the lanes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn
from statefx._cond import batching_rule, branch_parts
from statefx._cond.conditional import Conditional
from statefx._cond.primitive import branch_p
from statefx._lanes import cross_lane, sums
from statefx._lanes.operation import Axes
from statefx._mesh import casts


def _summed(eqn: Eqn, live: jax.Array, values: Sequence[Any], summed: Sequence[bool]) -> list[Any]:
    """The outer lanes become a level of this conditional. Those that are not live take a branch that gives zeros."""
    cond, (index, *operands) = Conditional(**eqn.params).with_wide_sums(summed), values
    idle = cond.experts.number if cond.experts else len(cond.branches)
    if cond.experts is None or len(cond.branches) == 1:
        nothing = branch_parts.Part(jax_core.trace(lambda: [], []), [], [])
        zeros = branch_parts.assemble(cond, [nothing], cond.inputs, cond.outputs).branches
        cond = cond.replace(branches=(*cond.branches, *zeros))
    index = jnp.where(casts.retype(live, jax.typeof(index)), jnp.asarray(index).astype(jnp.int32), idle)

    def rule(axis: Any, args: Sequence[Any], dims: Axes) -> tuple[Sequence[Any], Axes]:
        return batching_rule.with_level(cond, axis, args, dims, summed)

    return cross_lane.with_rule(rule, [index, *operands], cond.result_avals())


sums.register(branch_p, _summed)
