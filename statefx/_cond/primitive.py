"""The primitive, its types, and the removal of what a conditional does not need."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, Var

from statefx._cond.conditional import Conditional
from statefx._jaxpr import arrays, compat, compat_rules
from statefx._jaxpr.compat import Atom, Aval, Eqn, Jaxpr
from statefx._lanes import batch

branch_p = Primitive("statefx_branch")
branch_p.multiple_results = True


def bind(cond: Conditional, index: Any, operands: Sequence[Any]) -> list[Any]:
    """Applies a conditional to those operands that some branch reads."""
    compat_rules.register_sparse(branch_p, _sparse)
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
    branches = [compat.dce(branch, wanted, keep=used)[0] for branch in cond.branches]
    return cond.rewired(branches, arrays.pick(cond.inputs, used), arrays.pick(cond.outputs, wanted)), used


def as_eqn(old: Eqn, cond: Conditional, args: Sequence[Atom], results: Sequence[Var]) -> Eqn:
    """An equation for `cond`, at the source line of `old`."""
    return compat_rules.new_eqn(old, args, results, dict(vars(cond)), compat.caller_effects(cond.branches))


def _sparse(sparsified: Callable[[Jaxpr], Callable[..., Any]], index: Any, *operands: Any, **params: Any) -> list[Any]:
    """Sparse operands are pytrees of arrays, which `lax.switch` takes. Lanes need them dense."""
    cond = Conditional(**params)
    if cond.lanes:
        return branch_p.bind(index, *(x.todense() if hasattr(x, "todense") else x for x in operands), **params)
    return lax.switch(jnp.asarray(cond.branch_of(index), jnp.int32), list(map(sparsified, cond.branches)), *operands)


def _types(*_: Aval, **params: Any) -> tuple[list[Aval], set[Any]]:
    cond = Conditional(**params)
    what = "A branch" if cond.role == "forward" else "The derivative of a branch"
    batch.refuse_collectives(cond.branches, cond.site, cond.lanes, f"{what} of the conditional", "the predicate")
    return cond.result_avals(), compat.caller_effects(cond.branches)


def _dce(wanted: list[bool], eqn: Eqn) -> tuple[list[bool], Eqn | None]:
    if not any(wanted) and not any(map(compat.is_observable, eqn.effects)):
        return [False] * len(eqn.invars), None
    if any(map(compat.is_ref_effect, eqn.effects)):
        return [True] * len(eqn.invars), eqn  # Its effects name its operands, so all of them stay.
    cond, used = prune(Conditional(**eqn.params), wanted)
    used = [True, *used]
    return used, as_eqn(eqn, cond, arrays.pick(eqn.invars, used), arrays.pick(eqn.outvars, wanted))


branch_p.def_effectful_abstract_eval(_types)
compat_rules.register_dce(branch_p, _dce)
compat_rules.borrow_cond_rules(branch_p)
