"""Seconds that each lowering of a conditional should take, and the passes that `gather` makes."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from statefx._compat.jax_core import Jaxpr
from statefx._cond import scalar
from statefx._cond.conditional import Conditional
from statefx._cost import schedule, work
from statefx._cost.calibration import Constants
from statefx._cost.schedule import Profile, Schedule
from statefx._cost.work import Work
from statefx._jaxpr import analysis, arrays, jaxprs, table
from statefx._lanes import buffers, levels, profiles
from statefx._lanes.operation import Level

_LIKELY = 0.2  # Under a rate lower than this, a pass over all lanes is not worth compiling.
_MANY = 8  # Of more branches than this, each is taken to be rare.
_MERGING_SHARE = 0.3  # Rewriting the outputs counts as cheap up to this share of a branch's work.
_GATHER_KERNELS = 12  # For counting, sorting and branching, beside one for each operand and result.
_VISIT_KERNELS = 4  # For one lane of a `loop`: its trip, its index, its branch and its result.
_REWRITABLE = 16 << 20  # Larger state stays in place.


class GatherLayout(NamedTuple):
    """How `gather` runs a conditional."""

    first: int | None  # A branch so cheap that it fills the outputs of all lanes, before the others write theirs.
    aliases: buffers.Aliases
    costs: list[Profile]
    schedules: dict[int, Schedule]  # For the other branches.
    # Whether a crowded call runs the select instead. That is faster then, but every call rewrites the outputs.
    falls_back: bool = False


def layout(cond: Conditional, level: Level, device: Constants, *, nested: bool) -> GatherLayout:
    """In the passes of an outer conditional, a `nested` one gets a single size, or the sizes would multiply."""
    aliases = cond.aliases()
    costs = [profiles.of(branch, level, aliases, device) for branch in cond.branches]
    first = _filling_branch(cond, level, costs, device)
    if first is not None:
        aliases = [i if is_kept else None for i, is_kept in zip(aliases, _kept_by(cond.branches[first], aliases))]
    schedules = {}
    for b, (cost, rate) in enumerate(zip(costs, cond.rates)):
        if b != first:
            is_rare = rate < _LIKELY and (cond.has_uneven_rates or len(costs) > _MANY)
            share = max(rate, 1 / level.size) if cond.has_uneven_rates or is_rare else None
            schedules[b] = schedule.for_branch(cost, level.size, device, share=share, one_size=nested or is_rare)
    if first is not None and len(schedules) == 1:
        ((b, own),) = schedules.items()
        if own.whole_above is not None and _may_rewrite(cond, level.size, costs[b]):
            return GatherLayout(first, [None] * len(aliases), costs, schedules, falls_back=True)
    return GatherLayout(first, aliases, costs, schedules)


def _filling_branch(cond: Conditional, level: Level, costs: Sequence[Profile], device: Constants) -> int | None:
    """The cheapest branch, if running it on all lanes is safe, and no dearer than gathering its own."""
    cheapest = min(range(len(costs)), key=lambda b: costs[b].over_all(level.size))
    branch, cost, aliases = cond.branches[cheapest], costs[cheapest], cond.aliases()
    replaced = (i for i, is_kept in zip(aliases, _kept_by(branch, aliases)) if i is not None and not is_kept)
    if any(buffers.is_buffer(cond.in_avals[i]) for i in replaced) or analysis.hazard(branch):
        return None
    gathering = level.size * (device.lane_seconds + 2 * cost.fetching) + schedule.PASS_KERNELS * device.branch_seconds
    return cheapest if cost.over_all(level.size) <= gathering else None


def _may_rewrite(cond: Conditional, lanes: int, cost: Profile) -> bool:
    """Whether the outputs are small, in themselves and beside the branch's work, and can all be masked."""
    kept = sum(arrays.nbytes(cond.in_avals[i]) for i in cond.aliases() if i is not None)
    is_small = lanes * kept <= _REWRITABLE and lanes * cost.merging <= _MERGING_SHARE * cost.over_all(lanes)
    return is_small and not cond.hazard() and all(i is None for i in scalar.written_aliases(cond))


def _kept_by(branch: Jaxpr, aliases: buffers.Aliases) -> list[bool]:
    unchanged = (i is not None and i == source for i, source in zip(aliases, analysis.sources(branch)))
    return [a or b for a, b in zip(unchanged, buffers.written(branch, aliases))]


def is_one_kernel(cond: Conditional) -> bool:
    """Whether a select of the branches fuses whole. On a CPU that kernel itself skips the work of most lanes."""
    if cond.experts or all(map(analysis.only_routes, cond.branches)):
        return False
    kinds = {table.kind(eqn) for branch in cond.branches for eqn in jaxprs.distinct_eqns(branch)}
    is_small = sum(map(arrays.local_nbytes, cond.result_avals())) <= _REWRITABLE
    return is_small and kinds <= table.FUSED | table.CUSTOM_RULES


def scalar_prices(cond: Conditional, device: Constants) -> dict[str, float]:
    seconds = [device.seconds(work.of_jaxpr(branch)) for branch in cond.branches]
    # Select reads every kept value and rewrites every output, except those of which it masks the writes.
    kept = {i for branch in cond.branches for i in analysis.sources(branch, updated=True) if i is not None}
    aliases = scalar.written_aliases(cond)
    for i, *flags in zip(aliases, *(_kept_by(branch, aliases) for branch in cond.branches)):
        if all(flags):
            kept.discard(i)
    rewriting = device.seconds(Work(bytes=2 * sum(arrays.local_nbytes(cond.in_avals[i]) for i in kept)))
    return {
        "cond": device.branch_seconds + sum(rate * s for rate, s in zip(cond.rates, seconds)),
        "select": sum(seconds) + rewriting,
    }


class LanePrices(NamedTuple):
    usual: dict[str, float]  # At the rates, or with none, the mean over the shares that the dearest branch may have.
    worst: dict[str, float]  # If every lane takes the dearest branch.


def lane_prices(cond: Conditional, lanes: int, device: Constants, *, nested: bool) -> LanePrices:
    """Prices for `lanes` lanes on one device."""
    level, slow = levels.flattened(cond, lanes), schedule.uncached(device)
    if cond.experts is not None:
        grouped = _expert_prices(cond, level, device)
        return LanePrices(grouped, grouped)
    first, _, costs, schedules, falls_back = layout(cond, level, device, nested=nested)
    dearest = max(range(len(costs)), key=lambda b: costs[b].over_all(lanes))
    select = _select_seconds(cond, level, costs)
    # A select fuses with the code around it. Anything else stores its operands and results, each in a kernel.
    kernels = _GATHER_KERNELS + sum(level.in_mapped) + sum(level.out_mapped)
    unfused = lanes * costs[dearest].fetching / 4 + kernels * device.branch_seconds
    alone = [_alone(branch, cost, slow) for branch, cost in zip(cond.branches, costs)]

    def gather(rates: Sequence[float]) -> float:
        total = 0.0 if first is None else costs[first].over_all(lanes)
        for b, own in schedules.items():
            if falls_back and own.is_crowded(rates[b] * lanes):
                return select
            total += own.seconds(rates[b] * lanes, lanes, costs[b], device) if rates[b] else device.branch_seconds
            total += lanes * costs[b].merging if falls_back else 0
        return total

    def prices(rates: Sequence[float]) -> dict[str, float]:
        loop = lanes * (_VISIT_KERNELS * device.branch_seconds + sum(rate * one for rate, one in zip(rates, alone)))
        return {"gather": unfused + gather(rates), "loop": unfused + loop, "select": select}

    worst = prices([float(b == dearest) for b in range(len(costs))])
    if cond.has_uneven_rates or len(costs) > 2:
        return LanePrices(prices(cond.rates), worst)
    each = [prices([share if b == dearest else 1 - share for b in range(len(costs))]) for share in schedule.SHARES]
    return LanePrices({name: statistics.geometric_mean(p[name] + 1e-15 for p in each) for name in worst}, worst)


def _select_seconds(cond: Conditional, level: Level, costs: Sequence[Profile]) -> float:
    """A branch that only routes costs nothing beside others, but then the choice itself must rewrite the outputs."""
    merging = max(cost.merging for cost in costs)
    routing = merging if any(map(analysis.only_routes, cond.branches)) else 0
    return max(sum(cost.over_all(level.size) for cost in costs), level.size * routing)


def _alone(branch: Jaxpr, cost: Profile, device: Constants) -> float:
    """One lane with no others: each operation is a kernel of its own, and the weights are read for it alone."""
    if not branch.eqns:
        return cost.fetching
    kernels = sum(1 for _ in jaxprs.walk(branch))
    return cost.fixed + cost.per_lane + cost.fetching + kernels * device.branch_seconds / 2


def within_expert(cond: Conditional, level: Level) -> Level:
    """The level of a pass whose lanes all have one expert."""
    position = cond.experts and cond.experts.operand
    return level._replace(in_axes=tuple(None if i == position else axis for i, axis in enumerate(level.in_axes)))


def has_tiny_experts(cond: Conditional) -> bool:
    return cond.experts is not None and cond.experts.bytes_each <= work.SPREADABLE


def expert_layout(cond: Conditional, level: Level, device: Constants) -> tuple[Profile, Schedule]:
    assert cond.experts is not None
    shared = within_expert(cond, level)
    cost = profiles.of(cond.branches[0], shared, [None] * len(cond.out_avals), device)
    return cost, schedule.for_groups(cost, level.size, cond.experts.number, device, cond.experts.largest_share)


def _expert_prices(cond: Conditional, level: Level, device: Constants) -> dict[str, float]:
    assert cond.experts is not None
    (branch, *_), count, lanes = cond.branches, cond.experts.number, level.size
    cost, own = expert_layout(cond, level, device)
    busy = min(count, lanes)
    select = count * (cost.over_all(lanes) + lanes * cost.merging)
    if has_tiny_experts(cond):
        select = profiles.of(branch, level, [None] * len(cond.out_avals), device).over_all(lanes)
    return {
        "gather": busy * own.seconds(math.ceil(lanes / busy), lanes // busy, cost, device),
        "loop": lanes * (_VISIT_KERNELS * device.branch_seconds + _alone(branch, cost, schedule.uncached(device))),
        "select": select,
    }
