"""Picks the lowering of a conditional, and says why."""

from statefx._cond import pricing
from statefx._cond.conditional import Conditional
from statefx._cost import choice
from statefx._cost.choice import Choice, Planned, Target
from statefx._jaxpr import analysis

_MARGIN = 1.2  # What a lowering must gain over the one that would otherwise be taken.
_WORST_CASE = 1.12  # What skipping may cost, over select, if no lane can be skipped after all.


def choose(cond: Conditional, target: Target, planned: Planned, *, nested: bool) -> Choice:
    strategy, origin = choice.strategy_in_force(cond.site.strategy)
    if strategy != "auto":
        return _as_asked(cond, strategy, asked=f"{origin}={strategy!r}")
    skipping, hazard = _skipping(cond), cond.hazard()
    candidates = skipping if hazard else (*skipping, "select")
    if lowering := planned(candidates):
        return Choice(lowering, "the plan says so", candidates)
    if len(candidates) == 1:
        return Choice(candidates[0], f"a branch has {hazard}", candidates)  # Or select would be a candidate too.
    lowering, reason = _by_price(cond, target, candidates, nested)
    return Choice(lowering, reason + (f"; a branch has {hazard}" if hazard else ""), candidates)


def _as_asked(cond: Conditional, strategy: str, asked: str) -> Choice:
    """The lowering that the user named or, where that is unsafe or means nothing, the first that skips."""
    skipping, hazard = _skipping(cond), cond.hazard()
    if strategy in skipping or (strategy == "select" and not hazard):
        return Choice(strategy, asked)
    if strategy == "gather" and not isinstance(cond.lane_count, int):
        return Choice(skipping[0], f"{asked} is set aside, because the number of lanes is symbolic")
    if strategy == "select" or (strategy == "gather" and cond.lanes):
        return Choice(skipping[0], f"{asked} is set aside, because a branch has {hazard}")
    return Choice(skipping[0], asked)


def _skipping(cond: Conditional) -> tuple[str, ...]:
    """The lowerings that run no branch on a lane that does not take it."""
    if not cond.lanes:
        return ("cond",)
    if any(map(analysis.calls_out, cond.branches)) or not isinstance(cond.lane_count, int):
        return ("loop",)
    return ("gather", "loop")


def _by_price(cond: Conditional, target: Target, candidates: tuple[str, ...], nested: bool) -> tuple[str, str]:
    may_select = "select" in candidates
    if cond.lanes and may_select and (target.hides_shardings or target.shards is None):
        return "select", "gathering lanes could move them between devices"
    if target.constants is None or not isinstance(cond.lane_count, int):
        return candidates[0], "there is no device to measure"
    if target.fuses and may_select:
        return "select", "it fuses with the reads around it, so the dense gradient is never built"
    if not cond.lanes:
        prices = pricing.scalar_prices(cond, target.constants())
        return _cheapest(prices, candidates, favoured="cond"), _estimates(prices, candidates)
    lanes = cond.lane_count // (target.shards or 1)
    if lanes <= 1:
        return candidates[0], "there is one lane at most"
    if may_select and not cond.has_uneven_rates and pricing.is_one_kernel(cond):
        return "select", "the branches are pointwise, so they fuse with the choice into one kernel"
    usual, worst = pricing.lane_prices(cond, lanes, target.constants(), nested=nested)
    best = _cheapest(usual, [name for name in candidates if name != "select"], favoured="gather")
    reason = _estimates(usual, candidates)
    if not may_select:
        return best, reason
    # Under vmap the user had a select. Without a rate, all lanes may take the dear branch, and that must not lose.
    if _cheapest(usual, [best, "select"], favoured="select") == "select":
        return "select", reason
    for name in dict.fromkeys([best, "gather"]):
        if cond.has_uneven_rates or worst[name] <= _WORST_CASE * worst["select"]:
            return name, reason
    return "select", f"{reason}; but skipping would lose if most lanes took one branch, and no rate says that few do"


def _cheapest(prices: dict[str, float], names: tuple[str, ...] | list[str], favoured: str) -> str:
    return min(names, key=lambda name: prices[name] * (1 if name == favoured else _MARGIN))


def _estimates(prices: dict[str, float], names: tuple[str, ...]) -> str:
    return "estimated " + ", ".join(f"{name} {prices[name] * 1e6:.3g} us" for name in names)
