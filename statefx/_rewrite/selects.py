"""Makes the selects on one scalar predicate into a conditional over the work that only one side needs.

    stepped = step(state)                       stepped = step(state)
    fresh = reset(key)                  ->      x, t = if done: fresh = reset(key); fresh.x, 0
    x = where(done, fresh.x, stepped.x)                else:    stepped.x, stepped.t
    t = where(done, 0, stepped.t)

`step` stays outside, because `done` comes from it. This finds the outermost conditionals; those nested
in them are found when their branches are rewritten in turn.
"""

import collections
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Primitive, Var

from statefx._compat import jax_binding
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._cost.work import Work
from statefx._jaxpr import fragments, jaxprs
from statefx._rewrite import calls, needs, predicates, products, select_groups
from statefx._rewrite.select_groups import Group
from statefx._rewrite.survey import Survey, is_worth_skipping

# Takes the predicate and then the operands of `branches`, as `lax.cond` does. It is never bound.
selected_p = Primitive("statefx_selected")
selected_p.multiple_results = True

# The position of a group in the order and a value of its predicate, or None for outside every branch.
_Owner = tuple[int, int] | None


def as_conditionals(jaxpr: Jaxpr, survey: Survey) -> Jaxpr:
    """The jaxpr with a `selected_p` for each group of selects that is worth it. Itself if none is."""
    may_open = calls.opener(jaxpr, all_helpers=True)
    flat = products.with_selects(fragments.spliced(jaxpr, lambda eqn: may_open(eqn) and survey.should_inline(eqn)))
    selects = predicates.scalar_selects(flat)
    if not selects:
        return jaxpr
    skippable = needs.one_sided_work(flat, selects, survey.can_skip, survey.cost)
    worthy = {side.predicate for side, work in skippable.items() if is_worth_skipping(work)}
    if not worthy:
        return jaxpr
    order = select_groups.grouped(
        flat.eqns, {var: select for var, select in selects.items() if select.predicate in worthy}
    )
    eqns = _assembled(order, _owners(order, flat.jaxpr.outvars, survey), survey)
    if not any(eqn.primitive is selected_p for eqn in eqns):
        return jaxpr
    return products.with_eqns(flat, eqns)


def _owners(order: Sequence[Eqn | Group], outvars: Sequence[Any], survey: Survey) -> dict[int, _Owner]:
    """The branch that each step belongs in, by its position. Steps that nothing needs are left out."""
    users: dict[Var, set[_Owner]] = collections.defaultdict(set)
    owners: dict[int, _Owner] = {}

    def use(atoms: Sequence[Any], owner: _Owner) -> None:
        for var in jaxprs.variables(atoms):
            users[var].add(owner)

    use(outvars, None)
    for position, step in reversed(list(enumerate(order))):
        places = set().union(*(users[var] for var in step.outvars))
        if not places and (isinstance(step, Group) or not jaxprs.must_keep_order(step)):
            continue
        can_move = len(places) == 1 and (isinstance(step, Group) or survey.can_skip(step))
        owners[position] = owner = places.pop() if can_move else None
        if isinstance(step, Group):
            use([step.predicate, *(eqn.invars[0] for eqn in step.eqns)], owner)
            for value, results in enumerate(step.cases):
                use(results, owner or (position, value))
        else:
            use(step.invars, owner)
    return owners


def _assembled(order: Sequence[Eqn | Group], owners: dict[int, _Owner], survey: Survey) -> list[Eqn]:
    bodies: dict[_Owner, list[Eqn]] = collections.defaultdict(list)
    for position, step in enumerate(order):
        if position not in owners:
            continue
        body = bodies[owners[position]]
        if not isinstance(step, Group):
            body.append(step)
            continue
        sides = [bodies.pop((position, value), []) for value in range(len(step.cases))]
        if any(is_worth_skipping(sum(map(survey.cost, side), Work())) for side in sides):
            body.append(_conditional(step, sides))
        else:
            body += [eqn for side in sides for eqn in side] + step.eqns
    return bodies[None]


def _conditional(group: Group, sides: Sequence[list[Eqn]]) -> Eqn:
    inside = [eqn for side in sides for eqn in side]
    made = {var for eqn in inside for var in eqn.outvars}
    read = [*(atom for eqn in inside for atom in eqn.invars), *(atom for case in group.cases for atom in case)]
    operands = list(dict.fromkeys(var for var in jaxprs.variables(read) if var not in made))
    branches = tuple(jax_binding.assemble(operands, side, results, {}) for side, results in zip(sides, group.cases))
    return predicates.largest(group.eqns).replace(
        primitive=selected_p, invars=[group.predicate, *operands], outvars=group.outvars, params={"branches": branches}
    )
