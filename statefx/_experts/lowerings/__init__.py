"""The ways to turn a `dispatch` into code. To add one, write a file beside these and list its record."""

import dataclasses

from statefx._cond.lowerings import in_step
from statefx._experts.lowerings import exchange, gather, loop, select
from statefx._lanes.lowering import Lowering


def _unless_sharded(lowering: Lowering) -> Lowering:
    return dataclasses.replace(lowering, applies=lambda op: not op.own_axes and lowering.applies(op))


# In the order of preference.
_LOCAL: tuple[Lowering, ...] = in_step.LOWERING, select.LOWERING, gather.LOWERING, loop.LOWERING
LOWERINGS = (*map(_unless_sharded, _LOCAL), exchange.LOWERING)
