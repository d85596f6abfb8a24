"""What the prices of a conditional's lowerings have in common."""

import statistics
from collections.abc import Callable, Sequence

from statefx._compat.jax_core import Jaxpr
from statefx._cond.conditional import Conditional
from statefx._cost import schedule, work
from statefx._cost.choice import Price
from statefx._cost.platforms import Platform
from statefx._cost.schedule import Profile
from statefx._jaxpr import jaxprs
from statefx._lanes import levels, profiles
from statefx._lanes.lowering import MOVES_LANES, Target


def of_one_branch(cond: Conditional, target: Target) -> Price:
    """The price of running, for one lane, just the branch that it takes."""
    seconds = [work.of_jaxpr(branch).seconds(target.platform) for branch in cond.branches]
    usual = target.platform.branch_seconds + sum(rate * each for rate, each in zip(cond.rates, seconds))
    return Price(usual, usual)


def profiles_of(cond: Conditional, target: Target) -> list[Profile]:
    """What a pass of each branch costs, with the lanes of all levels taken for one batch."""
    level, aliases = levels.flattened(cond, target.lanes(cond)), cond.aliases()
    return [profiles.of(branch, level, aliases, target.platform) for branch in cond.branches]


def of_skipping(cond: Conditional, target: Target, seconds_at: Callable[[Sequence[float]], float]) -> Price:
    """The price of a lowering that takes `seconds_at(shares)` when those shares of the lanes take each branch."""
    lanes, moves = target.lanes(cond), drawback(target)
    if lanes <= 1:
        return of_one_branch(cond, target)._replace(drawback=moves)
    costs, level = profiles_of(cond, target), levels.flattened(cond, lanes)
    heaviest = max(range(len(costs)), key=lambda b: costs[b].over_all(lanes))
    # A select fuses with the code around it. Anything else stores its operands and results, each in a kernel.
    kernels = target.platform.gather_branches + sum(level.in_mapped) + sum(level.out_mapped)
    unfused = lanes * costs[heaviest].fetching / 4 + kernels * target.platform.branch_seconds

    def with_share(share: float) -> float:
        return unfused + seconds_at([share if b == heaviest else 1 - share for b in range(len(costs))])

    if cond.has_uneven_rates:  # The user has said what to expect.
        usual = unfused + seconds_at(cond.rates)
        return Price(usual, usual, moves)
    worst = unfused + seconds_at([float(b == heaviest) for b in range(len(costs))])
    if len(costs) > 2:
        return Price(unfused + seconds_at(cond.rates), worst, moves)
    return Price(statistics.geometric_mean(map(with_share, schedule.SHARES)), worst, moves)


def drawback(target: Target) -> str | None:
    return None if target.placement.keeps_lanes_local else MOVES_LANES


def visit_seconds(branch: Jaxpr, cost: Profile, platform: Platform) -> float:
    """One lane with no others: each operation is a kernel of its own, and the weights are read for it alone."""
    visit = platform.visit_branches * platform.branch_seconds + cost.fetching
    if not branch.eqns:
        return visit
    kernels = sum(1 for _ in jaxprs.walk(branch))
    return visit + cost.fixed + cost.per_lane + kernels * platform.branch_seconds / 2
