"""`loop`: run one lane after another, in order. Its effects, loops and conditionals are then as they were written."""

import functools
import math
from collections.abc import Sequence

import jax

from statefx._cond import prices, unit_axes
from statefx._cond.conditional import Conditional
from statefx._cond.lowerings import cond as one_lane
from statefx._cost import kernels
from statefx._cost.choice import Price
from statefx._cost.platforms import Platform
from statefx._cost.schedule import Profile
from statefx._jaxpr import arrays
from statefx._lanes import shards
from statefx._lanes.lowering import NO_DEVICE, Lowering, Target
from statefx._lanes.running import control, levels, passes


def price(cond: Conditional, target: Target) -> Price:
    costs, lanes = prices.profiles_of(cond, target), target.lanes(cond)
    visits = _visits(cond, costs, target.platform)
    seconds_at = lambda shares: sum(math.ceil(share * lanes) * visit for share, visit in zip(shares, visits))
    waits = 0 if all(cost.fits_in_graph for cost in costs) else lanes
    copies = "a lane that runs alone would copy its large buffer" if any(cost.is_unrolled for cost in costs) else None
    price = prices.of_skipping(cond, target, seconds_at)
    return price._replace(drawback=drawback(cond, target) or copies, waits=waits, is_frugal=True)


def _visits(cond: Conditional, costs: Sequence[Profile], platform: Platform) -> list[float]:
    """The seconds for a lane that takes each branch. With only two, passes or a select are about as quick."""
    others = max(len(costs) - 2, 0)  # Each has a conditional of its own, which every lane tests.
    if others and all(kernels.fit_in_one(branch, platform) for branch in cond.branches):
        return [prices.fused_visit_seconds(cost, platform) for cost in costs]
    tests = others * platform.branch_seconds
    return [tests + prices.visit_seconds(branch, cost, platform) for branch, cost in zip(cond.branches, costs)]


def drawback(cond: Conditional, target: Target) -> str | None:
    """A device that is not known may be an accelerator, on which this is very slow."""
    can_gather = not cond.has_symbolic_lanes
    return target.placement.obstacle or (NO_DEVICE if target.is_vague and can_gather else None)


def emit(cond: Conditional, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
    (level,), aliases = cond.lanes, cond.aliases()
    tasks = [passes.task(branch, level, aliases) for branch in cond.branches]

    def step(lane: jax.Array, outs: list[jax.Array]) -> list[jax.Array]:
        own = arrays.row(index, lane)
        for b, task in enumerate(tasks):
            if not task.is_idle:
                outs = control.when(cond.takes(own, b), functools.partial(task.on_one, lane, operands), outs)
        return outs

    outs = control.repeat(level.size, step, cond.starting_outputs(aliases, operands))
    return arrays.conform_all(outs, cond.result_avals())


LOWERING = Lowering[Conditional](
    name="loop",
    applies=lambda cond: bool(cond.lanes),
    price=price,
    emitter=lambda _, target: shards.each(levels.nested(unit_axes.outside(emit), one_lane.emit), target.placement),
    vectorises=False,
)
