"""One lane on each device, where the devices must take one path: all run a branch if any of them takes it."""

import dataclasses
import functools
from collections.abc import Sequence

import jax

from statefx._cond.conditional import Conditional
from statefx._cond.lowerings import cond as alone
from statefx._jaxpr import arrays
from statefx._lanes import shards
from statefx._lanes.lowering import Target
from statefx._lanes.operation import Emitter
from statefx._lanes.running import control, levels, passes
from statefx._mesh import exchanges
from statefx._mesh.placement import MeshAxes


def one_lane(axes: MeshAxes) -> Emitter:
    """For devices that go in step along these axes, if there are any."""
    return levels.as_batch(functools.partial(_emit, axes=axes)) if axes else alone.emit


def _emit(cond: Conditional, index: jax.Array, operands: Sequence[jax.Array], *, axes: MeshAxes) -> list[jax.Array]:
    (level,), aliases = cond.lanes, cond.aliases()
    outs = cond.starting_outputs(aliases, operands)
    for b, branch in enumerate(cond.branches):
        if not (task := passes.task(branch, level, aliases)).is_idle:
            live = cond.takes(index, b)
            on_all = functools.partial(task.on_all, live, operands)
            outs = control.when(exchanges.greatest(live.any(), axes), on_all, outs)
    return arrays.conform_all(outs, cond.result_avals())


def _emitter(cond: Conditional, target: Target) -> Emitter:
    if axes := target.placement.in_step:
        return shards.each(one_lane(axes), target.placement, diverges=False)
    return alone.emitter(cond, target)


LOWERING = dataclasses.replace(alone.LOWERING, emitter=_emitter)  # `cond`, on any mesh.
