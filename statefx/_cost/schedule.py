"""A schedule says in which passes to run any number of live lanes.

Each size of pass is another copy of the code to compile, so there are few. With light shared weights, one
size serves, repeated as needed. With heavy ones, every pass pays for reading them: then there is a ladder
of sizes, and a call makes a single pass, the smallest that holds its lanes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from statefx._cost.platforms import Platform

SHARES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)  # Of live lanes, when nothing is known about them.


class Profile(NamedTuple):
    """Seconds for the parts of a pass. All but `fixed` are for one lane."""

    fixed: float  # Mostly the reading of shared weights.
    per_lane: float
    fetching: float = 0.0  # To fetch a lane and put it back, in a pass over some lanes.
    merging: float = 0.0  # To choose between a lane's new and old outputs, in a pass over all.
    has_shared_work: bool = False  # Whether work on shared values is worth doing once, before the passes.

    def over_all(self, lanes: int) -> float:
        return self.fixed + lanes * self.per_lane

    def over_some(self, lanes: int, platform: Platform) -> float:
        each = self.per_lane + self.fetching + platform.fetch_seconds
        return self.fixed + platform.pass_branches * platform.branch_seconds + lanes * each


class Pass(NamedTuple):
    size: int
    above: int  # It repeats while more lanes than this are waiting.


class Schedule(NamedTuple):
    passes: tuple[Pass, ...]  # The largest first.
    whole_above: int | None = None  # With more live lanes than this, one pass runs over the whole batch instead.

    def is_crowded(self, live: float) -> bool:
        return self.whole_above is not None and live > self.whole_above

    def seconds(self, live: float, lanes: int, cost: Profile, platform: Platform) -> float:
        if self.is_crowded(live):
            return cost.over_all(lanes) + 2 * lanes * cost.merging
        total = lanes * platform.sort_seconds
        for size, above in self.passes:
            count = max(math.ceil((live - above) / size), 0)
            total += count * cost.over_some(size, platform)
            live -= count * size
        return total


def for_branch(cost: Profile, lanes: int, platform: Platform, *, share: float | None, one_size: bool) -> Schedule:
    """`share` is how many of the lanes are live as a rule, if that is known."""
    whole = cost.over_all(lanes) + lanes * cost.merging
    is_long = whole >= platform.ladder_branches * platform.branch_seconds
    if not one_size and is_long and cost.fixed >= platform.ladder_fixed_share * whole:
        halves = [-(-lanes // 2**k) for k in range(1, platform.ladder_rungs + 1)]
        gaining = {size for size in halves if cost.over_some(size, platform) * platform.rung_gain < whole}
        if sizes := sorted(gaining, reverse=True):
            return Schedule(tuple(map(Pass, sizes, [*sizes[1:], 0])), whole_above=sizes[0])
    shares = SHARES if share is None else (share / 2, share, min(2 * share, 1))

    def mean_log_seconds(size: int) -> float:
        # Half a pass of padding on average, so that no size wins by dividing these very counts.
        times = (max(lanes * each / size + 0.5, 1) * cost.over_some(size, platform) for each in shares)
        limit = math.inf if one_size else whole / platform.short_pass_gain
        return sum(math.log(min(time, limit) + 1e-15) for time in times)  # A branch may be free.

    size = min(_sizes(lanes), key=mean_log_seconds)
    if one_size:
        return Schedule((Pass(size, 0),))
    each = cost.over_some(size, platform)
    is_short = each < platform.short_pass_branches * platform.branch_seconds
    worthwhile = int(whole / (each * (platform.short_pass_gain if is_short else platform.pass_gain)))
    return Schedule((Pass(size, 0),), whole_above=min(worthwhile * size, lanes * 3 // 4))


def for_groups(cost: Profile, lanes: int, groups: int, platform: Platform, largest_share: float | None) -> Schedule:
    """For many groups with weights of their own. A small pass holds a usual group; a large one, a crowded one."""
    # A pass of this many lanes takes twice as long as an empty one.
    balanced = cost.over_some(0, platform) / max(cost.per_lane + cost.fetching, 1e-12)
    usual = lanes / groups
    small = _nearest(min(max(platform.group_headroom * usual, balanced / 8), balanced), lanes)
    crowded = lanes if largest_share is None else platform.group_headroom * largest_share * lanes
    large = _nearest(min(max(4 * small, 2 * balanced), crowded), lanes)
    if large < 2 * small:
        return Schedule((Pass(small, 0),))
    instead = int(cost.over_some(large, platform) / cost.over_some(small, platform))
    return Schedule((Pass(large, min(instead * small, large - 1)), Pass(small, 0)))


def _sizes(lanes: int) -> Sequence[int]:
    """Round sizes, which suit matrix units, and which noise in the constants seldom moves between."""
    steps = {base << k for base in (1, 3) for k in range(lanes.bit_length())}
    return sorted({size for size in steps if size < lanes and (size % 3 or size > 16)} | {lanes})


def _nearest(wanted: float, lanes: int) -> int:
    return min(_sizes(lanes), key=lambda size: abs(math.log(size / max(wanted, 1))))
