"""Restates two ways of applying a mask in the forms that the rest of `rewrite` looks for."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Var

from statefx._compat import jax_binding, jax_core
from statefx._compat.jax_core import Atom, Eqn, Jaxpr, aval_of
from statefx._jaxpr import arrays, jaxprs, table
from statefx._jaxpr.table import Kind
from statefx._rewrite.masks import Masks
from statefx._rows import layouts
from statefx._rows.layouts import Layout


def with_selects(jaxpr: Jaxpr) -> Jaxpr:
    """Puts `where(flag, product, 0)` after each product with a scalar flag, such as those of `optax.MultiSteps`."""
    if not _may_multiply_by_flag(jaxpr):
        return jaxpr
    masks, eqns = Masks(jaxpr), []
    for eqn in jaxpr.eqns:
        factors = (x for x in eqn.invars if table.kind(eqn) is Kind.MULTIPLY and arrays.size(x.aval) == 1)
        mask = next((mask for x in factors for mask in masks.zero_outside(x) if aval_of(mask.var).dtype == bool), None)
        if mask is None or arrays.size(eqn.outvars[0].aval) == 1:
            eqns.append(eqn)
            continue
        product = Var(eqn.outvars[0].aval)
        eqns.append(eqn.replace(outvars=[product]))
        eqns += traced(functools.partial(_or_zeros, mask.negated), eqn, mask.var, product)
    return jaxpr if len(eqns) == len(jaxpr.eqns) else with_eqns(jaxpr, eqns)


def _may_multiply_by_flag(jaxpr: Jaxpr) -> bool:
    """A quick test, which spares most models the search for masks."""
    scalars = set[Var]()
    for eqn in jaxpr.eqns:
        if any(var in scalars or aval_of(var).dtype == bool for var in jaxprs.variables(eqn.invars) if _is_scalar(var)):
            if table.kind(eqn) is Kind.MULTIPLY and not _is_scalar(eqn.outvars[0]):
                return True
            scalars.update(eqn.outvars)
    return False


def _is_scalar(var: Var) -> bool:
    return isinstance(var.aval, jax.core.ShapedArray) and arrays.size(var.aval) == 1


def _or_zeros(negated: bool, flag: jax.Array, product: jax.Array) -> jax.Array:
    cases = [arrays.zeros(jax.typeof(product)), product]
    flag = arrays.vary(lax.squeeze(flag, range(flag.ndim)), jax_core.varying(jax.typeof(product)))
    return lax.select_n(flag, *cases[:: -1 if negated else 1])


def with_sums_by_lane(jaxpr: Jaxpr, zero: dict[Var, Layout]) -> Jaxpr:
    """Splits each sum over all of a masked array in two, so that a lane hands out its total and not all its terms.

    `zero` gains those totals.
    """
    eqns = []
    for eqn in jaxpr.eqns:
        layout = (
            zero.get(eqn.invars[0]) if eqn.primitive is lax.reduce_sum_p and isinstance(eqn.invars[0], Var) else None
        )
        dims = {place.dim for place in layouts.places(layout or ())}
        inner = [d for d in eqn.params["axes"] if d not in dims] if layout else []
        if layout is None or not inner or len(inner) == len(eqn.params["axes"]):
            eqns.append(eqn)
            continue
        outer = [d - sum(each < d for each in inner) for d in eqn.params["axes"] if d in dims]
        first, *rest = traced(functools.partial(_in_two_sums, inner, outer), eqn, eqn.invars[0])
        zero[first.outvars[0]] = layouts.without_dims(layout, inner)
        eqns += [first, *rest]
    return with_eqns(jaxpr, eqns)


def _in_two_sums(inner: list[int], outer: list[int], x: jax.Array) -> jax.Array:
    return lax.reduce_sum(lax.reduce_sum(x, inner), outer)


def traced(fun: Callable[..., jax.Array], old: Eqn, *operands: Atom) -> list[Eqn]:
    """The equations of `fun(*operands)`, which stand at the line of `old`, and give its result if it has one."""
    conformed = lambda x: arrays.conform(x, aval_of(old.outvars[0])) if old.outvars else x
    with jax_binding.as_if_at(old), jax_core.surroundings(old):
        body = jax_core.trace(lambda *xs: [conformed(fun(*xs))], list(map(aval_of, operands)))
    names: dict[int, Any] = dict(zip(map(id, [*body.jaxpr.invars, *body.jaxpr.outvars]), [*operands, *old.outvars]))
    renamed = lambda atoms: [names.get(id(atom), atom) for atom in atoms]
    return [
        eqn.replace(invars=renamed(eqn.invars), outvars=renamed(eqn.outvars), source_info=old.source_info)
        for eqn in body.eqns
    ]


def with_eqns(jaxpr: Jaxpr, eqns: Sequence[Eqn], outvars: Sequence[Atom] | None = None) -> Jaxpr:
    consts = dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts))
    return jax_binding.assemble(jaxpr.jaxpr.invars, eqns, jaxpr.jaxpr.outvars if outvars is None else outvars, consts)
