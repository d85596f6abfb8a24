"""Finds the one scalar that decides a select.

`jnp.where(~done, a, b)` negates `done`, broadcasts it and selects. Each leaf of a `tree.map` does so anew, and may
even compute `done` anew. All of them come out here as selects on the same variable.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal, Var

from statefx._compat.jax_core import Eqn, Jaxpr, aval_of
from statefx._jaxpr import arrays, jaxprs, table
from statefx._jaxpr.table import Kind


class ScalarSelect(NamedTuple):
    predicate: Var
    cases: list[Any]  # The result, for each value of the predicate.


def scalar_selects(jaxpr: Jaxpr) -> dict[Var, ScalarSelect]:
    """The selects whose predicate has one element, by the variable that each one makes."""
    return selects(jaxpr, lambda predicate, _: arrays.size(aval_of(predicate)) == 1 and _is_static(predicate))


def selects(jaxpr: Jaxpr, accept: Callable[[Var, Eqn], bool]) -> dict[Var, ScalarSelect]:
    """The selects for which `accept(predicate, eqn)`."""
    origins = _origins(jaxpr)
    found = {}
    for eqn in jaxpr.eqns:
        if table.kind(eqn) is not table.Kind.SELECT:
            continue
        which, *cases = eqn.invars
        origin = None if isinstance(which, Literal) else origins.get(which, _Origin(which))
        if origin is not None and accept(origin.var, eqn):
            found[eqn.outvars[0]] = ScalarSelect(origin.var, cases[::-1] if origin.negated else cases)
    return found


def largest(eqns: Sequence[Eqn]) -> Eqn:
    """The select that stands for its group in names and reports."""
    return max(eqns, key=lambda eqn: arrays.nbytes(aval_of(eqn.outvars[0])))


class _Origin(NamedTuple):
    var: Var
    negated: bool = False


def _origins(jaxpr: Jaxpr) -> dict[Var, _Origin | None]:
    """For each variable that repeats an earlier one, the earliest. None stands for a constant."""
    origins: dict[Var, _Origin | None] = {}
    computed: dict[Hashable, Var] = {}

    def origin(atom: Any) -> _Origin | None:
        return None if isinstance(atom, Literal) else origins.get(atom, _Origin(atom))

    def identity(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, origin(atom) or atom

    for eqn in jaxpr.eqns:
        if len(eqn.outvars) != 1 or not eqn.invars or jaxprs.must_keep_order(eqn):
            continue
        first, (out,) = eqn.invars[0], eqn.outvars
        if _spreads(eqn):
            origins[out] = origin(first)
        elif table.kind(eqn) is Kind.NOT and aval_of(out).dtype == bool:
            inner = origin(first)
            origins[out] = inner and _Origin(inner.var, not inner.negated)
        elif table.of(eqn).repeatable and not jaxprs.children(eqn):
            key = eqn.primitive, tuple(eqn.params.items()), *map(identity, eqn.invars)
            origins[out] = _Origin(computed.setdefault(key, out)) if any(map(origin, eqn.invars)) else None
    return origins


def _is_static(var: Var) -> bool:
    return all(isinstance(size, int) for size in aval_of(var).shape)


def _spreads(eqn: Eqn) -> bool:
    """Whether the result holds the elements of the first operand, in that order along its leading axes."""
    if table.kind(eqn) not in table.REARRANGES:
        return False
    before, after = aval_of(eqn.invars[0]), aval_of(eqn.outvars[0])
    if before.dtype != after.dtype:
        return False
    if arrays.size(before) == 1:
        return True
    leading = tuple(range(before.ndim))
    return tuple(eqn.params.get("broadcast_dimensions", ())) == leading
