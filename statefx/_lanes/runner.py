"""Runs a task on the live lanes of a batch, in the passes that a schedule gives for their number."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from statefx._cost.schedule import Profile, Schedule
from statefx._hlo import read_order
from statefx._jaxpr import analysis, arrays
from statefx._lanes import control, memory
from statefx._lanes.passes import Task
from statefx._lanes.queue import Queue
from statefx._mesh import exchanges
from statefx._mesh.placement import MeshAxes


def run(
    task: Task,
    cost: Profile,
    schedule: Schedule,
    live: jax.Array,
    operands: Sequence[jax.Array],
    outs: list[jax.Array],
    place: tuple[Queue, jax.Array] | None = None,
    most: jax.Array | None = None,
    in_step: MeshAxes = (),
) -> list[jax.Array]:
    """`place` says where the live lanes begin in a queue, if they are sorted already.

    The `most` live lanes that a device has along the axes `in_step` decide the passes. A caller that is itself a
    branch on that number passes it.
    """
    in_conditional, count = most is not None, live.sum(dtype=jnp.int32)
    most = exchanges.greatest(count, in_step) if most is None else most
    for buffer in arrays.pick(outs, task.written):
        most = jnp.where(read_order.once_read(buffer), most, 0)

    is_safe = not analysis.hazard(task.jaxpr)

    def in_passes(most: jax.Array, outs: list[jax.Array]) -> list[jax.Array]:
        queue, start = place or (Queue(~live, 1), 0)
        # A bounded loop has no conditional around it, which would make a GPU wait. So there this runs in any case.
        is_done_first = cost.has_shared_work and (is_safe or not schedule.is_bounded)
        own, args = task.with_shared_work_done(operands) if is_done_first else (task, operands)
        run_pass = lambda live, lanes, outs: own.on_some(live, lanes, args, outs)
        return queue.drain(start, count if in_step else most, most, schedule, run_pass, outs)

    def at_once(outs: list[jax.Array]) -> list[jax.Array]:
        outs = (task.on_all if is_safe else task.on_all_padded)(live, operands, outs)
        # On a GPU, a product that reads a cache would have its own layout spread to the passes.
        return [memory.row_major(x) if flag and task.reads_directly else x for x, flag in zip(outs, task.written)]

    def at_once_or_in_passes(outs: list[jax.Array]) -> list[jax.Array]:
        if schedule.whole_above is None:
            return in_passes(most, outs)
        # Two conditionals, since XLA up to JAX 0.10 copies the buffers of one that writes them in both branches.
        is_crowded = most > schedule.whole_above
        outs = control.when(is_crowded, at_once, outs)
        if schedule.is_bounded:
            return in_passes(jnp.where(is_crowded, 0, most), outs)
        return control.when(~is_crowded, functools.partial(in_passes, most), outs)

    is_free_when_empty = schedule.whole_above is None and not cost.has_shared_work and is_safe
    if schedule.is_bounded or (in_conditional and is_free_when_empty):
        return at_once_or_in_passes(outs)
    # XLA may move work on shared values out of a loop that makes no trip, but not out of a conditional.
    return control.when(most > 0, at_once_or_in_passes, outs)
