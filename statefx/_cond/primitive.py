"""The primitive, its types, and the removal of what a conditional does not need."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from statefx._cond import lanewise
from statefx._cond.conditional import PRIMITIVE_NAME, Conditional, Lift
from statefx._jaxpr import arrays, compat, compat_rules
from statefx._jaxpr.compat import Aval, Eqn, Jaxpr

branch_p = Primitive(PRIMITIVE_NAME)
branch_p.multiple_results = True


def bind(cond: Conditional, index: Any, operands: Sequence[Any]) -> list[Any]:
    """Applies a conditional to those operands that some branch reads."""
    effects = compat.caller_effects(cond.branches)
    if not cond.out_avals and not any(map(compat.is_observable, effects)):
        return []
    cond, used = prune(cond, [True] * len(cond.out_avals))
    return branch_p.bind(index, *arrays.pick(operands, used), **vars(cond))


def prune(cond: Conditional, wanted: Sequence[bool]) -> tuple[Conditional, list[bool]]:
    """The conditional with only the wanted outputs, and which operands that needs."""
    used = [any(flags) for flags in zip(*(compat.dce(branch, wanted, keep=False)[1] for branch in cond.branches))]
    if all(used) and all(wanted):
        return cond, used
    lanes = tuple(
        level._replace(
            in_axes=tuple(arrays.pick(level.in_axes, used)), out_axes=tuple(arrays.pick(level.out_axes, wanted))
        )
        for level in cond.lanes
    )
    branches = tuple(compat.dce(branch, wanted, keep=used)[0] for branch in cond.branches)
    lifts = tuple(lift and _pruned_lift(branch, lift, used, wanted) for branch, lift in zip(cond.branches, cond.lifts))
    return cond.replace(branches=branches, lifts=lifts, lanes=lanes), used


def widen(out_mapped: Sequence[bool], wanted: Sequence[bool], branch: Jaxpr) -> list[bool]:
    """Says how to treat all of a branch's outputs. Summing the unwanted ones keeps weights shared."""
    return arrays.place(out_mapped, wanted, [not arrays.is_inexact(aval) for aval in branch.out_avals])


def _pruned_lift(branch: Jaxpr, lift: Lift, used: Sequence[bool], wanted: Sequence[bool]) -> Lift:
    def build(in_mapped: Sequence[bool], out_mapped: Sequence[bool]) -> Callable[..., list[Any]]:
        all_in = arrays.place(in_mapped, used, [False] * len(used))
        whole = lanewise.over_lanes(branch, lift, all_in, widen(out_mapped, wanted, branch))

        def fun(live: jax.Array, *operands: Any) -> list[Any]:
            unused = [None if needed else arrays.zeros(aval) for needed, aval in zip(used, branch.in_avals)]
            return arrays.pick(whole(live, *arrays.place(operands, used, unused)), wanted)

        return fun

    return Lift(build)


def _types(*_: Aval, **params: Any) -> tuple[list[Aval], set[Any]]:
    cond = Conditional(**params)
    return cond.result_avals(), compat.caller_effects(cond.branches)


def _dce(wanted: list[bool], eqn: Eqn) -> tuple[list[bool], Eqn | None]:
    if not any(wanted) and not any(map(compat.is_observable, eqn.effects)):
        return [False] * len(eqn.invars), None
    if any(map(compat.is_ref_effect, eqn.effects)):
        return [True] * len(eqn.invars), eqn  # Its effects name its operands, so all of them stay.
    cond, used = prune(Conditional(**eqn.params), wanted)
    used = [True, *used]
    return used, eqn.replace(
        invars=arrays.pick(eqn.invars, used),
        outvars=arrays.pick(eqn.outvars, wanted),
        params=dict(vars(cond)),
        effects=compat.caller_effects(cond.branches),
    )


branch_p.def_effectful_abstract_eval(_types)
compat_rules.register_dce(branch_p, _dce)
