"""A conditional outside `jit`. The index is known, so Python branches and nothing new is compiled."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statefx._cond import batched, experts
from statefx._cond.conditional import Conditional
from statefx._cond.primitive import branch_p
from statefx._jaxpr import analysis, jaxprs
from statefx._lanes import draws, levels
from statefx._lanes.operation import in_call_context


@in_call_context
def _evaluate(index: Any, *operands: Any, **params: Any) -> list[Any]:
    cond = Conditional(**params)
    if any(level.mesh_axis for level in cond.lanes):
        return jax.jit(functools.partial(branch_p.bind, **params))(index, *operands)
    lanes = experts.eagerly if cond.experts else batched.eagerly
    if any(analysis.calls_out(branch) or draws.depend_on_batch(branch) for branch in cond.branches):
        lanes = batched.loop
    with jax.disable_jit():
        outs = levels.nested(lanes, _one_lane)(cond, jnp.asarray(index), list(map(_as_array, operands)))
    return list(map(_as_array, outs))


def _one_lane(cond: Conditional, index: jax.Array, operands: Sequence[Any]) -> list[Any]:
    return jaxprs.run(cond.branches[int(cond.branch_of(index))], *operands)


def _as_array(x: Any) -> Any:
    return x if isinstance(x, jax.Ref) else jnp.asarray(x)


branch_p.def_impl(_evaluate)
