"""`loop`: run one lane after another, as for a conditional. Each lane reads its expert's weights for itself."""

import dataclasses

from statefx._cond import prices
from statefx._cond.lowerings import loop
from statefx._cost.choice import Price
from statefx._experts import groups
from statefx._experts.dispatch import Dispatch
from statefx._lanes.lowering import Target
from statefx._lanes.running import levels


def price(op: Dispatch, target: Target) -> Price:
    lanes = target.lanes(op)
    cost = groups.profile(op, levels.flattened(op, lanes), target.platform)
    seconds = lanes * prices.visit_seconds(op.branches[0], cost, target.platform)
    return Price(seconds, seconds, loop.drawback(op, target))


LOWERING = dataclasses.replace(loop.LOWERING, price=price)  # type: ignore[arg-type]
