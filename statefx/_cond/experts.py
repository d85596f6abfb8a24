"""Lowerings for a `dispatch` with a batched index.

Its one branch slices the stacked weights by an operand that is the index. A pass holds the lanes of a single
expert and shares that operand, so the slice is taken once, and the gradient is added to one slice.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from statefx._compat import jax_core
from statefx._cond import batched, pricing
from statefx._cond.conditional import Conditional
from statefx._cost.calibration import Constants
from statefx._jaxpr import arrays
from statefx._lanes import passes, runner
from statefx._lanes.queue import Queue


def gather(cond: Conditional, index: jax.Array, operands: Sequence[jax.Array], *, device: Constants) -> list[jax.Array]:
    """Sorts the lanes by expert, and visits only the experts that have any."""
    assert cond.experts is not None
    task, outs = _start(cond, operands)
    cost, schedule = pricing.expert_layout(cond, cond.lanes[0], device)
    if cost.has_shared_work:
        task, operands = task.with_shared_work_done(operands, varies=cond.experts.operand)
    queue, total = Queue(index, cond.experts.number), (index < cond.experts.number).sum(dtype=jnp.int32)

    def next_expert(carry: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
        start, outs = carry
        expert = queue.group_at(start)
        end, args = (index <= expert).sum(dtype=jnp.int32), _with_expert(cond, operands, expert)
        run_pass = lambda live, lanes, outs: task.on_some(live, lanes, args, outs)
        return end, queue.drain(start, end, schedule.passes, run_pass, outs)

    _, outs = lax.while_loop(lambda carry: carry[0] < total, next_expert, (jnp.zeros_like(total), outs))
    return arrays.conform_all(outs, cond.result_avals())


def select(cond: Conditional, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Every expert runs on every lane. Where an expert is a few numbers, each lane just looks up its own."""
    assert cond.experts is not None
    if pricing.has_tiny_experts(cond):
        return batched.select(cond, index, operands)
    task, outs = _start(cond, operands)

    def one_expert(expert: jax.Array, outs: list[jax.Array]) -> list[jax.Array]:
        expert = arrays.vary(expert, jax_core.varying(jax.typeof(index)))
        return task.on_all(index == expert, _with_expert(cond, operands, expert), outs)

    outs = runner.repeat(cond.experts.number, one_expert, outs)
    return arrays.conform_all(outs, cond.result_avals())


def eagerly(cond: Conditional, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Outside `jit`: one pass for each expert, padded to a power of two so that few shapes are compiled."""
    assert cond.experts is not None
    task, outs = _start(cond, operands)
    chosen = np.asarray(index)
    for expert in np.unique(chosen[chosen < cond.experts.number]):
        lanes = np.flatnonzero(chosen == expert).astype(np.int32)
        size = 1 << (len(lanes) - 1).bit_length()
        live, padded = jnp.asarray(np.arange(size) < len(lanes)), jnp.asarray(np.resize(lanes, size))
        outs = task.on_some(live, padded, _with_expert(cond, operands, jnp.int32(expert)), outs)
    return arrays.conform_all(outs, cond.result_avals())


def _start(cond: Conditional, operands: Sequence[jax.Array]) -> tuple[passes.Task, list[jax.Array]]:
    level = pricing.within_expert(cond, cond.lanes[0])
    aliases = cond.replace(lanes=(level,)).aliases()
    return passes.task(cond.branches[0], level, aliases), batched.starting_outputs(cond, aliases, operands)


def _with_expert(cond: Conditional, operands: Sequence[jax.Array], expert: jax.Array) -> list[jax.Array]:
    position = cond.experts and cond.experts.operand
    return [expert if i == position else x for i, x in enumerate(operands)]
