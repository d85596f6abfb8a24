"""How much work is needed by only one side of the selects on a predicate.

    fresh = reset(key)                  needed if done
    frame = render(fresh)               needed if done and shown
    state = where(done, fresh, state)
    image = where(shown, where(done, frame, image), 0)

Going backwards from the outputs, each value gets the set of sides that must all be taken for it to matter.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._cost.work import Work
from statefx._jaxpr import jaxprs
from statefx._rewrite.predicates import ScalarSelect

# The outermost sides that a value remembers. Without a limit, a long chain of selects would take quadratic time.
_MOST_SIDES = 8


class Side(NamedTuple):
    predicate: Var
    value: int


def one_sided_work(
    jaxpr: Jaxpr, selects: Mapping[Var, ScalarSelect], can_skip: Callable[[Eqn], bool], cost: Callable[[Eqn], Work]
) -> dict[Side, Work]:
    always: frozenset[Side] = frozenset()
    needs: dict[Var, frozenset[Side]] = {}
    totals: dict[Side, Work] = collections.defaultdict(Work)

    def use(atoms: Sequence[Any], sides: frozenset[Side]) -> None:
        for var in jaxprs.variables(atoms):
            needs[var] = needs.get(var, sides) & sides

    use(jaxpr.jaxpr.outvars, always)
    for eqn in reversed(jaxpr.eqns):
        uses = [needs[var] for var in eqn.outvars if var in needs]
        if not uses and not jaxprs.must_keep_order(eqn):
            continue
        sides = frozenset.intersection(*uses) if uses else always
        if sides and not can_skip(eqn):
            sides = always
        if sides:
            work = cost(eqn)
            for side in sides:
                totals[side] += work
        if not eqn.outvars or (select := selects.get(eqn.outvars[0])) is None:
            use(eqn.invars, sides)
            continue
        use([select.predicate], sides)
        for value, case in enumerate(select.cases):
            use([case], sides | {Side(select.predicate, value)} if len(sides) < _MOST_SIDES else sides)
    return dict(totals)
