"""Lowerings for a batched index: every branch on all lanes, each branch on its own lanes, or lane by lane."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from statefx._compat import jax_core
from statefx._cond import pricing, scalar
from statefx._cond.conditional import Conditional
from statefx._cost.calibration import Constants
from statefx._jaxpr import analysis, arrays
from statefx._lanes import buffers, passes, runner
from statefx._lanes.queue import Queue


def select(cond: Conditional, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Each branch runs on every lane, and its results are masked."""
    (level,), aliases = cond.lanes, scalar.written_aliases(cond)
    outs = _unset(cond, aliases, operands)
    unmade = set(range(len(outs) - cond.saved, len(outs)))  # Saved results that need no mask yet.
    for b, branch in enumerate(cond.branches):
        outs = [None if j in unmade else x for j, x in enumerate(outs)]
        unmade &= {j for j, is_zero in enumerate(analysis.zero_outputs(branch)) if is_zero}
        outs = passes.task(branch, level, aliases).on_all(scalar.takes(cond.branch_of(index), b), operands, outs)
    return arrays.conform_all(outs, cond.result_avals())


def loop(cond: Conditional, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """One lane after another, in order."""
    (level,), aliases = cond.lanes, cond.aliases()
    tasks = [passes.task(branch, level, aliases) for branch in cond.branches]

    def step(lane: jax.Array, outs: list[jax.Array]) -> list[jax.Array]:
        own = cond.branch_of(lax.dynamic_index_in_dim(index, lane, 0, False, allow_negative_indices=False))
        for b, task in enumerate(tasks):
            if not task.is_idle:
                outs = runner.when(scalar.takes(own, b), functools.partial(task.on_one, lane, operands), outs)
        return outs

    outs = runner.repeat(level.size, step, starting_outputs(cond, aliases, operands))
    return arrays.conform_all(outs, cond.result_avals())


def gather(
    cond: Conditional, index: jax.Array, operands: Sequence[jax.Array], *, device: Constants, nested: bool
) -> list[jax.Array]:
    """Each branch runs on the lanes that take it, in the passes of its schedule."""
    (level,) = cond.lanes
    layout = pricing.layout(cond, level, device, nested=nested)
    first, aliases, costs, schedules, falls_back = layout
    if falls_back:
        return _gather_or_select(cond, index, operands, layout)
    if first is None:
        outs = starting_outputs(cond, aliases, operands)
    else:
        task = passes.task(cond.branches[first], level, aliases)
        outs = task.on_all(scalar.takes(index, first), operands, _unset(cond, aliases, operands))
        outs = _conformed(cond, outs)
    # With many branches one sort serves all. Otherwise each sorts only if it turns out to need to.
    queue = Queue(index, len(cond.branches)) if len(schedules) > 2 else None
    for b, schedule in schedules.items():
        task = passes.task(cond.branches[b], level, aliases)
        if not task.is_idle:
            place = None if queue is None else (queue, (index < b).sum(dtype=jnp.int32))
            outs = runner.run(task, costs[b], schedule, scalar.takes(index, b), operands, outs, place)
    return arrays.conform_all(outs, cond.result_avals())


def _gather_or_select(
    cond: Conditional, index: jax.Array, operands: Sequence[jax.Array], layout: pricing.GatherLayout
) -> list[jax.Array]:
    """For one dear branch and one cheap one. If many lanes take the dear one, this is just `select`."""
    ((dear, schedule),), (level,) = layout.schedules.items(), cond.lanes
    assert schedule.whole_above is not None
    live = scalar.takes(index, dear)
    count = live.sum(dtype=jnp.int32)
    cheap_task, dear_task = (passes.task(cond.branches[b], level, layout.aliases) for b in (1 - dear, dear))

    def few() -> list[jax.Array]:
        # If an operand went on as an output here, JAX 0.12's XLA would copy it ahead of the conditional, for the
        # select too. So there it is masked, though the passes overwrite those lanes.
        start = _unset if jax_core.CONDITIONALS_COPY else starting_outputs
        outs = cheap_task.on_all(~live, operands, start(cond, layout.aliases, operands))
        outs = _conformed(cond, outs)
        outs = runner.run(
            dear_task, layout.costs[dear], schedule._replace(whole_above=None), live, operands, outs, count=count
        )
        return arrays.conform_all(outs, cond.result_avals())

    return lax.cond(count > schedule.whole_above, lambda: select(cond, index, operands), few)


def eagerly(cond: Conditional, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Outside `jit`: shapes do not depend on the index, so no operation is compiled twice."""
    (level,), aliases = cond.lanes, cond.aliases()
    outs = starting_outputs(cond, aliases, operands)
    for b, branch in enumerate(cond.branches):
        if (live := scalar.takes(index, b)).any():
            outs = passes.task(branch, level, aliases).on_all_padded(live, operands, outs)
    return arrays.conform_all(outs, cond.result_avals())


def starting_outputs(cond: Conditional, aliases: buffers.Aliases, operands: Sequence[jax.Array]) -> list[jax.Array]:
    summed = [not mapped for mapped in cond.lanes[0].out_mapped]
    return passes.starting_outputs(cond.result_avals(), summed, aliases, operands)


def _conformed(cond: Conditional, outs: Sequence[jax.Array]) -> list[jax.Array]:
    """The outputs in the types that a loop carries. The running totals have theirs."""
    kinds = zip(outs, cond.result_avals(), cond.lanes[0].out_mapped)
    return [arrays.conform(x, aval) if mapped else x for x, aval, mapped in kinds]


def _unset(cond: Conditional, aliases: buffers.Aliases, operands: Sequence[jax.Array]) -> list[Any]:
    """The starting outputs, with None for those that a first pass over all lanes fills."""
    outs = zip(starting_outputs(cond, aliases, operands), aliases, cond.lanes[0].out_mapped)
    return [None if mapped and alias is None else x for x, alias, mapped in outs]
