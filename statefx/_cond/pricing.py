"""Seconds that each lowering of a conditional should take, and how to cut lanes into chunks."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from statefx._cond import lanewise
from statefx._cond.conditional import Conditional
from statefx._cost import work
from statefx._cost.calibration import Constants
from statefx._cost.work import Work
from statefx._jaxpr import analysis, arrays

# Sizes chunks where there is no device to ask: in eager calls and exports. Never picks a lowering.
NOMINAL = Constants(branch_seconds=2e-6, lane_seconds=1e-7, bytes_per_second=3e10, flops_per_second=1e11)


class Profile(NamedTuple):
    """A pass of one branch over `n` lanes takes `fixed + n * per_lane` seconds."""

    fixed: float
    per_lane: float
    shared_flops: float = 0.0  # What the fixed part computes, and not only reads.


class Chunks(NamedTuple):
    size: int
    whole_above: int | None  # With more lanes than this, one pass over all of them is faster.


_traced_work: weakref.WeakKeyDictionary[Any, dict[Any, list[Work]]] = weakref.WeakKeyDictionary()


def profile(
    cond: Conditional, b: int, in_mapped: Sequence[bool], out_mapped: Sequence[bool], device: Constants
) -> Profile:
    """Traces the branch over two lanes and over four, so that `vmap` itself says what is shared."""
    branch = cond.branches[b]
    if analysis.only_routes(branch):
        filled = [mapped and i is None for mapped, i in zip(out_mapped, analysis.sources(branch))]
        return Profile(0.0, device.seconds(Work(bytes=sum(map(arrays.nbytes, arrays.pick(cond.out_avals, filled))))))
    known, key = _traced_work.setdefault(branch, {}), (*in_mapped, *out_mapped)
    if key not in known:
        known[key] = [work.of_jaxpr(lanewise.traced(branch, cond.lifts[b], in_mapped, out_mapped, n)) for n in (2, 4)]
    few, more = known[key]
    per_lane = max(device.seconds(more) - device.seconds(few), 0.0) / 2
    return Profile(max(device.seconds(few) - 2 * per_lane, 0.0), per_lane, 2 * few.flops - more.flops)


def largest_chunk(lanes: int) -> int:
    return -(-lanes // 16)


def chunks(cost: Profile, lanes: int, device: Constants) -> Chunks:
    """The smallest chunk that hides the fixed cost of a pass."""
    fixed = 4 * cost.fixed  # A product repacks its weights on each pass, which costs more than reading them.
    size, limit = 1, largest_chunk(lanes)
    while size < limit and size * cost.per_lane < 8 * fixed + 4 * device.branch_seconds:
        size *= 2
    if size < limit and fixed < 0.03 * size * cost.per_lane:
        return Chunks(size, None)
    size = min(size, limit)
    efficiency = size * cost.per_lane / (size * cost.per_lane + fixed + device.branch_seconds)
    # Eighths, so that noise in the constants rarely changes the program.
    return Chunks(size, lanes * min(int(8 * efficiency), 6) // 8)


def _select_seconds(cond: Conditional, device: Constants) -> float:
    """Select reads every kept value and rewrites every output."""
    kept = {i for branch in cond.branches for i in analysis.sources(branch, updated=True) if i is not None}
    return device.seconds(Work(bytes=2 * sum(arrays.local_nbytes(cond.in_avals[i]) for i in kept)))


def scalar_prices(cond: Conditional, device: Constants) -> dict[str, float]:
    seconds = [device.seconds(work.of_jaxpr(branch)) for branch in cond.branches]
    return {
        "cond": device.branch_seconds + sum(rate * s for rate, s in zip(cond.site.rates, seconds)),
        "select": sum(seconds) + _select_seconds(cond, device),
    }


def lane_prices(cond: Conditional, lanes: int, device: Constants) -> dict[str, float]:
    """Prices for `lanes` lanes on one device."""
    alone = [device.seconds(work.of_jaxpr(branch)) for branch in cond.branches]
    if sum(alone) < device.lane_seconds:
        # Too cheap to be worth tracing at two sizes.
        costs = [Profile(0.0, seconds) for seconds in alone]
        moved = sum(map(arrays.nbytes, cond.out_avals))
    else:
        in_mapped = _mapped(cond.in_avals, [level.in_mapped for level in cond.lanes])
        out_mapped = _mapped(cond.out_avals, [level.out_mapped for level in cond.lanes])
        costs = [profile(cond, b, in_mapped, out_mapped, device) for b in range(len(alone))]
        moved = sum(map(arrays.nbytes, arrays.pick(cond.out_avals, out_mapped)))
    move = device.seconds(Work(bytes=2 * moved))
    gather = lanes * device.lane_seconds
    loop = 2 * lanes * device.branch_seconds
    for branch, rate, cost, one in zip(cond.branches, cond.site.rates, costs, alone):
        loop += rate * lanes * (one + move)
        if branch.eqns:
            passes = rate * lanes / chunks(cost, lanes, device).size
            chunked = passes * (cost.fixed + device.branch_seconds) + rate * lanes * cost.per_lane
            gather += 2 * device.branch_seconds + min(chunked, cost.fixed + lanes * cost.per_lane)
            gather += rate * lanes * move
    select = sum(cost.fixed + lanes * cost.per_lane for cost in costs) + lanes * move
    return {"gather": gather, "loop": loop, "select": select}


def _mapped(avals: Sequence[object], levels: Sequence[Sequence[bool]]) -> list[bool]:
    """What counts as a lane's own under nested vmaps. An ensemble's weights do not."""
    return [
        all(flags) or (any(flags) and arrays.nbytes(aval) <= work.SPREADABLE) for aval, *flags in zip(avals, *levels)
    ]
