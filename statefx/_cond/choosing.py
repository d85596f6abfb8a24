"""Picks the lowering of a conditional, and says why."""

from collections.abc import Callable

from statefx._cond import pricing
from statefx._cond.conditional import Conditional
from statefx._cost.choice import Choice, Target, default_strategy
from statefx._jaxpr import analysis

_MARGIN = 1.25  # What a lowering must gain over the one that skips work.


def choose(cond: Conditional, target: Target, planned: Callable[[tuple[str, ...]], str | None]) -> Choice:
    """`planned` is given the candidates, and returns a plan's choice among them if there is one."""
    skipping = _skipping(cond)
    hazard = cond.hazard()
    strategy, origin = cond.site.strategy, "strategy"
    if strategy == "auto":
        strategy, origin = default_strategy(), "STATEFX_STRATEGY"
    if strategy == "select" and not hazard:
        return Choice("select", f"{origin}='select'")
    if strategy != "auto":
        return Choice(skipping[0], f"a branch has {hazard}" if strategy == "select" else f"{origin}='cond'")
    candidates = skipping if hazard else (*skipping, "select")
    if lowering := planned(candidates):
        return Choice(lowering, "the plan says so", candidates)
    return Choice(*_automatic(cond, target, candidates, hazard), candidates)


def _skipping(cond: Conditional) -> tuple[str, ...]:
    if not cond.lanes:
        return ("cond",)
    if any(map(analysis.calls_out, cond.branches)) or not isinstance(cond.lane_count, int):
        return ("loop",)
    # Gathering sorts the lanes by keys of 32 bits.
    return ("gather", "loop") if cond.lane_count * (len(cond.branches) + 1) < 2**29 else ("loop",)


def _automatic(cond: Conditional, target: Target, candidates: tuple[str, ...], hazard: str | None) -> tuple[str, str]:
    if len(candidates) == 1:
        return candidates[0], f"a branch has {hazard}"  # Without one, select would be a candidate too.
    if cond.lanes and not hazard and (target.hides_shardings or target.shards is None):
        return "select", "gathering lanes could move them between devices"
    if target.constants is None:
        return candidates[0], "there is no device to measure"
    if target.fuses and not hazard:
        return "select", "it fuses with the reads around it, so the dense gradient is never built"
    if cond.lanes:
        prices = pricing.lane_prices(cond, cond.lane_count // (target.shards or 1), target.constants())
    else:
        prices = pricing.scalar_prices(cond, target.constants())
    best = min(candidates, key=lambda name: prices[name] * (1 if name == candidates[0] else _MARGIN))
    reason = "estimated " + ", ".join(f"{name} {prices[name] * 1e6:.3g} us" for name in candidates)
    return best, reason + (f"; a branch has {hazard}" if hazard else "")
