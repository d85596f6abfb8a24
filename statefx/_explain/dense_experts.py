"""Finds a mixture of experts in which every expert runs on every token, and gates then pick a few.

gates = (one_hot(top_k(router(x))) * scores).sum(-2)       [tokens, experts], and mostly zero
y = (gates[..., None] * every_expert(x)).sum(-2)
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jax import lax
from jax.extend.core import Var

from statefx._compat.jax_core import Eqn, Jaxpr, aval_of
from statefx._jaxpr import arrays, jaxprs, table
from statefx._jaxpr.table import Kind


class DenseExperts(NamedTuple):
    gated_by: Eqn
    tokens: int
    unused_share: float  # Of the experts, for each token.
    products: list[Eqn]


def search(flat: Jaxpr) -> Iterator[DenseExperts]:
    for position, eqn in enumerate(flat.eqns):
        if eqn.primitive in (lax.top_k_p, lax.argmax_p) and (found := _after(flat, position)) is not None:
            yield found


def _after(flat: Jaxpr, position: int) -> DenseExperts | None:
    """Follows a router's choices forward until, spread out over all experts, they multiply the experts' results."""
    router = flat.eqns[position]
    scores, choices = aval_of(router.invars[0]), router.outvars[-1]
    experts = scores.shape[router.params["axes"][0] if "axes" in router.params else router.params.get("axis", -1)]
    tokens = arrays.size(scores) // max(experts, 1)
    chosen, gates = {choices}, set[Var]()
    products: dict[Var, frozenset[Eqn]] = {}  # Those since the router that a value comes from.
    gated: list[tuple[Eqn, frozenset[Eqn]]] = []
    for eqn in flat.eqns[position + 1 :]:
        if eqn.primitive is router.primitive:
            break
        kind, operands = table.kind(eqn), jaxprs.variables(eqn.invars)
        earlier = frozenset[Eqn]().union(*(products.get(var, ()) for var in operands))
        if not gates.isdisjoint(operands) and earlier and kind in (Kind.MULTIPLY, Kind.DOT, Kind.SELECT):
            gated.append((eqn, earlier))
        elif kind is Kind.DOT and gates.isdisjoint(operands) and chosen.isdisjoint(operands):
            products[eqn.outvars[0]] = earlier | {eqn} if _is_on_each_token(eqn, tokens) else frozenset()
        elif earlier:
            products.update(dict.fromkeys(eqn.outvars, earlier))
        elif not gates.isdisjoint(operands):
            gates.update(eqn.outvars if kind is not Kind.DOT else ())
        elif not chosen.isdisjoint(operands):
            is_spread = eqn.primitive is lax.eq_p or kind in (Kind.SCATTER, Kind.SCATTER_ADD)
            (gates if is_spread else chosen).update(eqn.outvars)
    found = frozenset[Eqn]().union(*(own for _, own in gated))
    copies = sum(arrays.size(eqn.outvars[0].aval) // aval_of(eqn.outvars[0]).shape[-1] for eqn in found)
    picked = arrays.size(choices.aval) // max(tokens, 1)
    if picked >= experts or copies < tokens * experts:
        return None
    return DenseExperts(gated[0][0], tokens, 1 - picked / experts, list(found))


def _is_on_each_token(product: Eqn, tokens: int) -> bool:
    """Dispatch with a capacity also multiplies by the gates, but its experts have fewer rows, or as many by chance."""
    shape = aval_of(product.outvars[0]).shape
    return any(math.prod(shape[i:j]) == tokens for i in range(len(shape)) for j in range(i + 1, len(shape) + 1))
