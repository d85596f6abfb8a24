"""Finds the stacked weights of a `dispatch` and their gradients, so that it can be run on fewer experts.

Its code takes whole stacks, and an operand that is the index. Derivatives keep that form:

    w = dynamic_slice(stack, index)                       `stack` is a stacked operand
    ...
    gradient = dynamic_update_slice(zeros, dw, index)     `gradient` is a stacked result
"""

from typing import NamedTuple

import jax
from jax import lax
from jax.extend.core import Literal, Var

from statefx._compat import jax_core
from statefx._compat.jax_core import Atom, Aval, Eqn, Jaxpr, aval_of
from statefx._experts.dispatch import Dispatch
from statefx._jaxpr import analysis, jaxprs, table
from statefx._jaxpr.table import Kind


class Stacks(NamedTuple):
    """For each operand and result of one lane, the axis of the experts, or None."""

    in_axes: list[int | None]
    out_axes: list[int | None]
    one_expert: Jaxpr  # The code, on stacks of one expert. It gives them in the dtype in which it computes them.


def of(op: Dispatch) -> Stacks | None:
    """None if the code uses its index in another way."""
    if op.index_operand is None:
        return None
    code = op.branches[0]
    indices, zeros = _copies_of(code, code.jaxpr.invars[op.index_operand]), analysis.zero_values(code)
    axes: dict[Var, int] = {}
    origins: dict[Atom, Atom] = {var: var for var in code.jaxpr.invars}  # Through the casts of `shard_map`.
    eqns: list[Eqn] = []
    narrow: dict[Atom, Atom] = {}  # What each stacked result was, before a cast for its sum.
    for eqn in code.eqns:
        kind, variables = table.kind(eqn), set(jaxprs.variables(eqn.invars))
        first = eqn.invars[0] if eqn.invars and not isinstance(eqn.invars[0], Literal) else None
        starts = eqn.invars[1:] if kind is Kind.DYNAMIC_SLICE else eqn.invars[2:] if kind is Kind.UPDATE_SLICE else ()
        axis = next((d for d, start in enumerate(starts) if not isinstance(start, Literal) and start in indices), None)
        if kind in (Kind.RETYPE, Kind.VARY) and first in origins:
            origins[eqn.outvars[0]] = origins[first]
        if axis is not None and kind is Kind.DYNAMIC_SLICE and first in origins:
            axes.update({var: axis for var, origin in origins.items() if origin is origins[first]})
        elif axis is not None and kind is Kind.UPDATE_SLICE and analysis.is_zero(eqn.invars[0], zeros):
            axes[eqn.outvars[0]] = axis
        elif kind in (Kind.ADD, Kind.CONVERT, Kind.RETYPE) and variables and variables <= axes.keys():
            axes[eqn.outvars[0]] = axes[next(iter(variables))]
            if kind is Kind.CONVERT:
                narrow[eqn.outvars[0]] = eqn.invars[0]
        eqns.append(eqn)
    if not all(_is_understood(eqn, axes, indices) for eqn in eqns):
        return None
    in_axes, out_axes = (
        [None if isinstance(atom, Literal) else axes.get(atom) for atom in atoms]
        for atoms in (code.jaxpr.invars, code.jaxpr.outvars)
    )
    outputs = [atom if isinstance(atom, Literal) else narrow.get(atom, atom) for atom in code.jaxpr.outvars]
    return Stacks(in_axes, out_axes, _on_one_expert(jax_core.with_signature(code, code.jaxpr.invars, outputs), axes))


def _copies_of(code: Jaxpr, index: Var) -> set[Var]:
    found = {index}
    for eqn in code.eqns:
        if table.kind(eqn) in (Kind.RETYPE, Kind.VARY) and not found.isdisjoint(jaxprs.variables(eqn.invars)):
            found.add(eqn.outvars[0])
    return found


def _is_understood(eqn: Eqn, axes: dict[Var, int], indices: set[Var]) -> bool:
    """Whether an equation uses the stacks and the index only to take or give the chosen expert."""
    kind, variables = table.kind(eqn), set(jaxprs.variables(eqn.invars))
    if variables.isdisjoint(axes) and variables.isdisjoint(indices):
        return True
    if kind is Kind.DYNAMIC_SLICE:
        return not variables.isdisjoint(indices) and eqn.invars[0] in axes
    return eqn.outvars[0] in axes or eqn.outvars[0] in indices


def resized(aval: Aval, axis: int | None, experts: int) -> Aval:
    """The type of a stack with another number of experts."""
    return aval if axis is None else aval.update(shape=(*aval.shape[:axis], experts, *aval.shape[axis + 1 :]))


def _on_one_expert(code: Jaxpr, axes: dict[Var, int]) -> Jaxpr:
    """With one expert in each stack, taking it and giving it are the identity."""
    replaced: dict[Var, Atom] = {var: Var(resized(aval_of(var), axis, 1)) for var, axis in axes.items()}
    read = lambda atom: atom if isinstance(atom, Literal) else replaced.get(atom, atom)
    eqns = []
    for eqn in code.eqns:
        kind = table.kind(eqn)
        if kind is Kind.DYNAMIC_SLICE and not isinstance(eqn.invars[0], Literal) and eqn.invars[0] in axes:
            replaced[eqn.outvars[0]] = read(eqn.invars[0])
        elif kind is Kind.UPDATE_SLICE and eqn.outvars[0] in axes:
            replaced[eqn.outvars[0]] = read(eqn.invars[1])
        else:
            eqns.append(eqn.replace(invars=list(map(read, eqn.invars)), outvars=list(map(read, eqn.outvars))))
    inputs, outputs = list(map(read, code.jaxpr.invars)), list(map(read, code.jaxpr.outvars))
    jaxpr = jax_core.with_signature(jax_core.with_body(code, eqns=eqns), inputs, outputs)
    return jax_core.dce(jaxpr, [True] * len(outputs), keep=True)[0]


def take(stack: jax.Array, expert: jax.Array, axis: int | None) -> jax.Array:
    return stack if axis is None else lax.dynamic_slice_in_dim(stack, expert, 1, axis, allow_negative_indices=False)


def put(stack: jax.Array, one: jax.Array, expert: jax.Array, axis: int) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(stack, one.astype(stack.dtype), expert, axis, allow_negative_indices=False)
