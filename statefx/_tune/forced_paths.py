"""Which branches tuning makes a step take. One set of arguments would show only one path through it."""

from collections.abc import Sequence
from typing import NamedTuple

from statefx._compat.jax_core import Jaxpr
from statefx._cond.conditional import Conditional
from statefx._cost.call_sites import CallSite, Occurrence, site_of
from statefx._jaxpr import jaxprs
from statefx._tune.stand_ins import needs_real_inputs

_MOST_SCENARIOS = 4


class Scenario(NamedTuple):
    weight: float  # The share of steps that it stands for.
    forced: tuple[tuple[str, int], ...]  # The keys of calls, each with the branch to take.


def forcible_calls(jaxpr: Jaxpr, occurrences: Sequence[Occurrence]) -> set[str]:
    """The calls with one predicate whose branches are safe to run on any arguments, in all their derivatives too."""
    feeding_hazards = _feeding_hazards(jaxpr)

    def is_forcible(occurrence: Occurrence) -> bool:
        op = occurrence.op
        is_scalar = isinstance(op, Conditional) and not op.lanes and not op.is_nested
        return is_scalar and op.site not in feeding_hazards and not op.hazard()

    refused = {occurrence.call for occurrence in occurrences if not is_forcible(occurrence)}
    return {occurrence.call for occurrence in occurrences} - refused


def scenarios(occurrences: Sequence[Occurrence]) -> list[Scenario]:
    """Every call at its likeliest branch, then at its second likeliest, and so on."""
    rates = {occurrence.call: occurrence.op.site.rates for occurrence in occurrences}
    likeliest = {call: sorted(range(len(own)), key=own.__getitem__)[::-1] for call, own in rates.items()}
    found = []
    for rank in range(_MOST_SCENARIOS):
        # A call with no more branches stays at its likeliest, and adds no weight.
        moved = {call: branches[rank] for call, branches in likeliest.items() if rank < len(branches)}
        forced = tuple((call, moved.get(call, branches[0])) for call, branches in likeliest.items())
        if weight := sum(rates[call][branch] for call, branch in moved.items()):
            found.append(Scenario(weight, forced))
    total = sum(scenario.weight for scenario in found)
    return [scenario._replace(weight=scenario.weight / total) for scenario in found] or [Scenario(1.0, ())]


def _feeding_hazards(jaxpr: Jaxpr) -> set[CallSite]:
    """The conditionals on which a loop, a solver or a `pure_callback` may depend. Forcing one might hang it."""
    eqns = jaxprs.needed_eqns(jaxpr, [], also=lambda eqn: any(map(needs_real_inputs, jaxprs.with_inner(eqn))))
    return {site for eqn in eqns for site in map(site_of, jaxprs.with_inner(eqn)) if site}
