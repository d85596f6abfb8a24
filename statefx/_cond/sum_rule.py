"""A conditional in a branch of another, when a pass of the outer one sums its results over the lanes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statefx._compat.jax_core import Eqn
from statefx._cond import batching_rule
from statefx._jaxpr import analysis
from statefx._lanes import operation
from statefx._lanes.operation import Axes
from statefx._lanes.running import cross_lane
from statefx._mesh import casts


def summed(eqn: Eqn, live: jax.Array, values: Sequence[Any], is_summed: Sequence[bool]) -> list[Any]:
    """The outer lanes become a level of this conditional. Those that are not live take a branch that does nothing."""
    cond, idle = operation.of(eqn).with_wide_sums(is_summed).with_idle_branch(is_summed)
    index, *operands = values
    index = jnp.where(casts.retype(live, jax.typeof(index)), jnp.asarray(index).astype(jnp.int32), idle)

    def rule(axis: Any, args: Sequence[Any], dims: Axes) -> tuple[Sequence[Any], Axes]:
        return batching_rule.with_level(cond, axis, args, dims, is_summed)

    handed_on = zip(cond.written_aliases(), analysis.sources(cond.branches[-1]))
    kept = [1 + i if i is not None and i == source else None for i, source in handed_on]
    return cross_lane.with_rule(rule, [index, *operands], cond.result_avals(), kept)
