"""Picks the lowering of a loop, and says why."""

import contextvars

from statefx._cost.choice import Choice, Planned, Target, strategy_in_force
from statefx._cost.steering import Occurrence
from statefx._jaxpr import analysis
from statefx._lanes import draws, levels
from statefx._loop import pricing

_CANDIDATES = ("gather", "loop", "select")
_MOSTLY = 0.85
_WORTH_COPIES = 2000  # Times the cost of a branch, for a trip of all lanes.

# Whether all that lies around what is being lowered is loops with one copy of their body.
is_only_copy = contextvars.ContextVar("is_only_copy", default=False)


def choose(occurrence: Occurrence, target: Target, planned: Planned) -> Choice:
    loop = occurrence.op
    if not loop.lanes:
        return Choice("loop", "it has one lane" if loop.role == "forward" else "any lanes are in each of its trips")
    if analysis.calls_out(loop.body):
        return Choice("loop", f"the body has {loop.hazard()}")
    if draws.depend_on_batch(loop.body):
        return Choice("loop", "the body has keys whose numbers would depend on the batch")
    if not isinstance(loop.lane_count, int):
        # A conditional takes `loop` here, but a masked loop is safe for any body and is what `vmap` would give.
        return Choice("select", "the number of lanes is symbolic")
    strategy, origin = strategy_in_force(loop.site.strategy)
    if strategy != "auto":
        return Choice("gather" if strategy == "cond" else strategy, f"{origin}={strategy!r}")
    if lowering := planned(_CANDIDATES):
        return Choice(lowering, "the plan says so", _CANDIDATES)
    return Choice(*_automatic(occurrence, target), _CANDIDATES)


def on_cpu(occurrence: Occurrence) -> bool:
    return (occurrence.device or "").startswith("cpu/")


def is_copied(occurrence: Occurrence) -> bool:
    """Whether an outer conditional or loop may emit this one several times."""
    return occurrence.nested and not is_only_copy.get()


def _automatic(occurrence: Occurrence, target: Target) -> tuple[str, str]:
    loop = occurrence.op
    if target.hides_shardings or target.shards is None:
        return "select", "gathering lanes could move them between devices"
    if target.constants is None:
        return "select", "there is no device to measure"
    lanes = loop.lane_count // target.shards
    flat = loop.replace(lanes=(levels.flattened(loop, lanes),))
    if pricing.resting_share(flat, target.constants()) > _MOSTLY:
        return "select", "its work is in inner loops, which skip the finished lanes"
    cost = pricing.prices(flat, target.constants(), is_cpu=on_cpu(occurrence))
    reason = (
        f"a trip is estimated at {cost.masked(lanes) * 1e6:.3g} us for all lanes, {cost.alone * 1e6:.3g} us for one"
    )
    if pricing.needs_no_batch(flat, cost):
        return "loop", reason
    if is_copied(occurrence) and cost.masked(lanes) < _WORTH_COPIES * target.constants().branch_seconds:
        return "select", f"{reason}, too little to multiply the copies that the code around it makes"
    stages = pricing.stages(cost, lanes, target.constants())
    if stages.few <= 1:
        return "select", reason
    # Levels that cannot be merged run one after another, and each then starts its own kernels.
    is_small = cost.masked(loop.lanes[-1].size) < 2 * cost.launches
    return "select" if is_small and not levels.can_merge_all(loop) else "gather", reason
