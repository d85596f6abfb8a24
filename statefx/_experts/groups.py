"""Passes whose lanes all have one expert.

Such a pass shares the index operand, so the expert's weights are sliced once, and its gradient is added to one slice.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from statefx._cost.platforms import Platform
from statefx._cost.schedule import Profile
from statefx._experts.dispatch import Dispatch
from statefx._jaxpr import arrays
from statefx._lanes.operation import Level
from statefx._lanes.running import passes, profiles


def start(op: Dispatch, operands: Sequence[jax.Array], **options: bool) -> tuple[passes.Task, list[jax.Array]]:
    """The task of one expert, and the outputs before any has run."""
    level = of_one_expert(op, op.lanes[0])
    aliases = op.replace(lanes=(level,)).aliases()
    return passes.task(op.branches[0], level, aliases, **options), op.starting_outputs(aliases, operands)


def operands_for(op: Dispatch, operands: Sequence[jax.Array], expert: jax.Array) -> list[jax.Array]:
    return [expert if i == op.index_operand else x for i, x in enumerate(operands)]


def profile(op: Dispatch, level: Level, platform: Platform) -> Profile:
    return profiles.of(op.branches[0], of_one_expert(op, level), [None] * len(op.out_avals), platform)


def eagerly(op: Dispatch, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Outside `jit`: one pass for each expert, padded to a power of two so that few shapes are compiled."""
    task, outs = start(op, operands)
    chosen = np.asarray(index)
    for expert in np.unique(chosen[chosen < op.experts]):
        lanes = np.flatnonzero(chosen == expert).astype(np.int32)
        size = 1 << (len(lanes) - 1).bit_length()
        live, padded = jnp.asarray(np.arange(size) < len(lanes)), jnp.asarray(np.resize(lanes, size))
        outs = task.on_some(live, padded, operands_for(op, operands, jnp.int32(expert)), outs)
    return arrays.conform_all(outs, op.result_avals())


def of_one_expert(op: Dispatch, level: Level) -> Level:
    return level._replace(in_axes=tuple(None if i == op.index_operand else a for i, a in enumerate(level.in_axes)))
