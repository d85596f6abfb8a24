"""What a branch passes through, updates in place, fills with a constant, or must not run unasked."""

from collections.abc import Collection
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Literal

from statefx._jaxpr import compat, jaxprs
from statefx._jaxpr.compat import Eqn, Jaxpr

UPDATES = frozenset(
    {"dynamic_update_slice", "scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
)
# These move or retype elements, so an array of one value stays so.
REARRANGES = frozenset(
    {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose", "copy"}
    | {"pvary", "reshard", "sharding_constraint", "statefx_retype"}
)
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "exp", "log", "sqrt", "pow", "integer_pow"})


def sources(jaxpr: Jaxpr, *, updated: bool = False) -> list[int | None]:
    """For each output, the input that it is; with `updated`, also the one that it is a partial write to."""
    origin = {var: i for i, var in enumerate(jaxpr.jaxpr.invars)}

    def find(atom: Any) -> int | None:
        return None if isinstance(atom, Literal) else origin.get(atom)

    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name == "statefx_retype" or (updated and name in UPDATES):
            inner: list[int | None] = [0]
        elif name in jaxprs.CALLS and any(find(atom) is not None for atom in eqn.invars):
            inner = sources(jaxprs.children(eqn)[0], updated=updated)
        else:
            continue
        for var, i in zip(eqn.outvars, inner):
            if i is not None and (found := find(eqn.invars[i])) is not None:
                origin[var] = found
    return [find(atom) for atom in jaxpr.jaxpr.outvars]


def zero_outputs(jaxpr: Jaxpr) -> list[bool]:
    """Which outputs are plainly zero."""
    zeros = set()

    def is_zero(atom: Any) -> bool:
        return not np.any(atom.val) if isinstance(atom, Literal) else atom in zeros

    for eqn in jaxpr.eqns:
        if eqn.primitive.name in REARRANGES and is_zero(eqn.invars[0]):
            zeros.add(eqn.outvars[0])
    return [is_zero(atom) for atom in jaxpr.jaxpr.outvars]


def only_routes(jaxpr: Jaxpr) -> bool:
    """Whether each output is an input or zero, as in a reset and in its gradient."""
    return all(i is not None or is_zero for i, is_zero in zip(sources(jaxpr), zero_outputs(jaxpr)))


def is_uniform(jaxpr: Jaxpr) -> bool:
    """Whether the equations keep arrays of one value so."""
    return all(
        eqn.primitive.name in REARRANGES | _ARITHMETIC | jaxprs.CALLS
        and not any(child.consts for child in jaxprs.children(eqn))
        for eqn in jaxprs.walk(jaxpr)
    )


def uniform_values(jaxpr: Jaxpr, *scalars: Any) -> list[Any]:
    """The one value in each output of a jaxpr that `is_uniform`, found without building the arrays."""
    values = dict(zip(jaxpr.jaxpr.invars, scalars))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        name, args = eqn.primitive.name, list(map(read, eqn.invars))
        if name in jaxprs.CALLS:
            outs = uniform_values(jaxprs.children(eqn)[0], *args)
        elif name in REARRANGES:
            outs = [lax.convert_element_type(args[0], eqn.outvars[0].aval.dtype)]
        else:
            outs = [eqn.primitive.bind(*args, **eqn.params)]
        values.update(zip(eqn.outvars, outs))
    return list(map(read, jaxpr.jaxpr.outvars))


def has_effects(jaxpr: Jaxpr) -> bool:
    return any(map(compat.is_observable, jaxpr.effects))


def calls_out(jaxpr: Jaxpr) -> bool:
    """Whether the world can tell how often the jaxpr ran."""
    return has_effects(jaxpr) or contains(jaxpr, "pure_callback")


def contains(jaxpr: Jaxpr, primitive: str) -> bool:
    return any(eqn.primitive.name == primitive for eqn in jaxprs.walk(jaxpr))


def hazard(jaxpr: Jaxpr) -> str | None:
    """Why the jaxpr must not run on inputs that it was not meant for, if there is a reason."""
    if calls_out(jaxpr):
        return "effects (a callback, print, check or Ref)"
    return "a while loop" if contains(jaxpr, "while") else None


def uses_of_axes(jaxpr: Jaxpr, axes: Collection[Any]) -> list[Eqn]:
    """The collectives, and `axis_index`, over any of these named axes."""
    if compat.named_axes(jaxpr.effects).isdisjoint(axes):
        return []
    leaves = (eqn for eqn in jaxprs.walk(jaxpr) if not jaxprs.children(eqn))
    return [eqn for eqn in leaves if not compat.named_axes(eqn.effects).isdisjoint(axes)]
