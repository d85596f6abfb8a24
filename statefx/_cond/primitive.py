"""The primitive, its types, and the removal of what a conditional does not need."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, Var

from statefx._compat import jax_core, jax_rules
from statefx._compat.jax_core import Atom, Aval, Eqn, Jaxpr
from statefx._cond.conditional import Conditional
from statefx._jaxpr import arrays
from statefx._lanes import operation

branch_p = Primitive("statefx_branch")
branch_p.multiple_results = True


def bind(cond: Conditional, index: Any, operands: Sequence[Any]) -> list[Any]:
    """Applies a conditional to those operands that some branch reads."""
    jax_rules.register_sparse(branch_p, _sparse)
    effects = jax_core.caller_effects(cond.branches)
    if not cond.out_avals and not any(map(jax_core.is_observable, effects)):
        return []
    cond, used = prune(cond, [True] * len(cond.out_avals))
    return branch_p.bind(index, *arrays.pick(operands, used), **vars(cond))


def prune(cond: Conditional, wanted: Sequence[bool]) -> tuple[Conditional, list[bool]]:
    """The conditional with only the wanted outputs, and which operands that needs."""
    used = [any(flags) for flags in zip(*(jax_core.dce(branch, wanted, keep=False)[1] for branch in cond.branches))]
    if all(used) and all(wanted):
        return cond, used
    branches = [jax_core.dce(branch, wanted, keep=used)[0] for branch in cond.branches]
    return cond.rewired(branches, arrays.pick(cond.inputs, used), arrays.pick(cond.outputs, wanted)), used


def as_eqn(old: Eqn, cond: Conditional, args: Sequence[Atom], results: Sequence[Var]) -> Eqn:
    """An equation for `cond`, at the source line of `old`."""
    return jax_rules.new_eqn(old, args, results, dict(vars(cond)), jax_core.caller_effects(cond.branches))


def _sparse(sparsified: Callable[[Jaxpr], Callable[..., Any]], index: Any, *operands: Any, **params: Any) -> list[Any]:
    """Sparse operands are pytrees of arrays, which `lax.switch` takes. Lanes need them dense."""
    cond = Conditional(**params)
    if cond.lanes:
        return branch_p.bind(index, *(x.todense() if hasattr(x, "todense") else x for x in operands), **params)
    return lax.switch(jnp.asarray(cond.branch_of(index), jnp.int32), list(map(sparsified, cond.branches)), *operands)


def _types(*_: Aval, **params: Any) -> tuple[list[Aval], set[Any]]:
    cond = Conditional(**params)
    what = "A branch" if cond.role == "forward" else "The derivative of a branch"
    operation.refuse_collectives(cond.branches, cond.site, cond.lanes, f"{what} of the conditional", "the predicate")
    return cond.result_avals(), jax_core.caller_effects(cond.branches)


def _dce(wanted: list[bool], eqn: Eqn) -> tuple[list[bool], Eqn | None]:
    if not any(wanted) and not any(map(jax_core.is_observable, eqn.effects)):
        return [False] * len(eqn.invars), None
    if any(map(jax_core.is_ref_effect, eqn.effects)):
        return [True] * len(eqn.invars), eqn  # Its effects name its operands, so all of them stay.
    cond, used = prune(Conditional(**eqn.params), wanted)
    used = [True, *used]
    return used, as_eqn(eqn, cond, arrays.pick(eqn.invars, used), arrays.pick(eqn.outvars, wanted))


branch_p.def_effectful_abstract_eval(_types)
jax_rules.register_dce(branch_p, _dce)
jax_rules.borrow_cond_rules(branch_p)
