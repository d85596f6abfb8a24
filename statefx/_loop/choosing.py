"""Picks the lowering of a loop, and says why."""

from collections.abc import Callable

from statefx._cost import work
from statefx._cost.choice import Choice, Target, default_strategy
from statefx._jaxpr import analysis, arrays
from statefx._lanes import levels
from statefx._lanes.batch import Level
from statefx._loop import pricing, repeating
from statefx._loop.loop import Loop

_CANDIDATES = ("gather", "loop", "select")
_MARGIN = 2.0  # What one lane after another must gain even if all lanes are equally long.


def choose(loop: Loop, target: Target, planned: Callable[[tuple[str, ...]], str | None], *, is_cpu: bool) -> Choice:
    """`planned` is given the candidates, and returns a plan's choice among them if there is one."""
    if not loop.lanes:
        return Choice("loop", "it has one lane")
    if analysis.calls_out(loop.body):
        return Choice("loop", f"the body has {loop.hazard()}")
    if repeating.draws_by_batch(loop.body):
        return Choice("loop", "the body has keys whose numbers would depend on the batch")
    if not isinstance(loop.lane_count, int):
        return Choice("select", "the number of lanes is symbolic")
    strategy, origin = loop.site.strategy, "strategy"
    if strategy == "auto":
        strategy, origin = default_strategy(), "STATEFX_STRATEGY"
    if strategy != "auto":
        return Choice("gather" if strategy == "cond" else strategy, f"{origin}={strategy!r}")
    if lowering := planned(_CANDIDATES):
        return Choice(lowering, "the plan says so", _CANDIDATES)
    return Choice(*_automatic(loop, target, is_cpu), _CANDIDATES)


def _automatic(loop: Loop, target: Target, is_cpu: bool) -> tuple[str, str]:
    if target.hides_shardings or target.shards is None:
        return "select", "gathering lanes could move them between devices"
    if target.constants is None:
        return "select", "there is no device to measure"
    lanes = loop.lane_count // target.shards
    cost = pricing.prices(_flattened(loop, lanes), target.constants(), is_cpu=is_cpu)
    reason = (
        f"a trip is estimated at {cost.masked(lanes) * 1e6:.3g} us for all lanes, {cost.alone * 1e6:.3g} us for one"
    )
    if _MARGIN * lanes * (cost.alone + cost.visit / pricing.TRIPS) < cost.masked(lanes):
        return "loop", reason
    schedule = pricing.schedule(cost, lanes, target.constants())
    if schedule.few <= 1:
        return "select", reason
    # Levels that cannot be merged run one after another, and each then starts its own kernels.
    is_small = cost.masked(loop.lanes[-1].size) < 2 * cost.launches
    return "select" if is_small and not levels.can_merge_all(loop) else "gather", reason


def _flattened(loop: Loop, lanes: int) -> Loop:
    """With one level. Under nested vmaps, an ensemble's weights count as shared."""
    in_axes = tuple(
        0 if all(flags) or (any(flags) and arrays.nbytes(aval) <= work.SPREADABLE) else None
        for aval, *flags in zip(loop.in_avals, *(level.in_mapped for level in loop.lanes))
    )
    return loop.replace(lanes=(Level(lanes, in_axes, loop.lanes[0].out_axes),))
