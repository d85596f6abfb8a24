"""What a branch passes through, updates in place, fills with a constant, or must not run unasked."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Literal, Var

from statefx._compat import jax_core
from statefx._compat.jax_core import Atom, Eqn, Jaxpr
from statefx._jaxpr import arrays, dataflow, interpreter, jaxprs, table
from statefx._jaxpr.table import Kind


def sources(jaxpr: Jaxpr, *, updated: bool = False) -> list[int | None]:
    """For each output, the input that it is; with `updated`, also the one that it is a partial write to."""
    origin = {var: i for i, var in enumerate(jaxpr.jaxpr.invars)}

    def find(atom: Atom) -> int | None:
        return None if isinstance(atom, Literal) else origin.get(atom)

    for eqn in jaxpr.eqns:
        if all(find(atom) is None for atom in eqn.invars):
            continue
        for var, i in zip(eqn.outvars, handed_on(eqn, updated=updated)):
            if i is not None and (found := find(eqn.invars[i])) is not None:
                origin[var] = found
    return [find(atom) for atom in jaxpr.jaxpr.outvars]


def handed_on(eqn: Eqn, *, updated: bool) -> list[int | None]:
    """`sources`, for one equation."""
    kind = table.kind(eqn)
    nothing: list[int | None] = [None] * len(eqn.outvars)
    if kind is Kind.RETYPE or (updated and (kind in table.WRITES or only_relabels(eqn))):
        return [0]
    if kind in table.CALLS:
        return sources(jaxprs.children(eqn)[0], updated=updated)
    if updated and kind is Kind.CROSS_LANE:
        return list(eqn.params["kept"])
    if updated and kind is Kind.SCAN:
        fixed, carried = jax_core.scan_counts(eqn)
        inner = sources(jaxprs.children(eqn)[0], updated=True)
        # A row that comes out written to in part is, stacked, the array that was scanned over.
        is_row = lambda j, i: j >= carried and i >= fixed + carried and eqn.invars[i].aval == eqn.outvars[j].aval
        return [
            i if i is not None and (is_row(j, i) or (j < carried and i == fixed + j)) else None
            for j, i in enumerate(inner)
        ]
    if updated and kind is Kind.LOOP and is_plain_control_flow(eqn):
        fixed = len(eqn.invars) - 1 - len(eqn.outvars)
        _, *inner = sources(jaxprs.children(eqn)[0], updated=True)  # The flag comes first, here and in the operands.
        return [1 + fixed + j if i == fixed + j else None for j, i in enumerate(inner)]
    if updated and is_plain_control_flow(eqn):
        per_branch = [sources(branch, updated=True) for branch in jaxprs.children(eqn)]
        firsts = [next((i for i in options if i is not None), None) for options in zip(*per_branch)]
        operands = [None if i is None else 1 + i for i in firsts]  # The index comes first.
        fits = lambda i, var: i is not None and jax_core.aval_of(eqn.invars[i]).shape == var.aval.shape
        return [i if fits(i, var) else None for i, var in zip(operands, eqn.outvars)]
    return nothing


def is_plain_control_flow(eqn: Eqn) -> bool:
    """Whether this is a conditional or a statefx loop with no lanes. Its bodies take all operands but the first."""
    is_steered = table.kind(eqn) in table.CONDITIONALS | {Kind.LOOP}
    return is_steered and not eqn.params.get("lanes") and interpreter.can_open(eqn)


def only_relabels(eqn: Eqn) -> bool:
    """Whether an equation only adds, drops or moves axes of size 1, and so leaves each element where it lies."""
    name = eqn.primitive.name
    if name not in table.RELABELS or (name == table.RESHAPE and eqn.params["dimensions"] is not None):
        return False
    before, after = (jax_core.aval_of(atom).shape for atom in (eqn.invars[0], eqn.outvars[0]))
    order = [d for d in eqn.params.get("permutation", ()) if before[d] != 1]
    return order == sorted(order) and [n for n in before if n != 1] == [n for n in after if n != 1]


def dependents(jaxpr: Jaxpr, flags: Sequence[bool]) -> set[Var]:
    """The values that the flagged inputs can reach. Under a `vmap` of those inputs, no other value is batched."""
    return {var for var, is_reached in _Reached().facts(jaxpr, flags).items() if is_reached}


def per_lane(jaxpr: Jaxpr, mapped: Sequence[bool]) -> set[Var]:
    """The `dependents` of the mapped inputs, less those that a reduction over all lanes makes shared again."""
    cut = lambda eqn: [eqn.replace(invars=[]) if table.kind(eqn) is Kind.ALL_LANES else eqn]
    return dependents(interpreter.edit(jaxpr, cut), mapped)


def scan_dependents(eqn: Eqn, flags: Sequence[bool]) -> list[bool]:
    """The inputs of a scan's body that its flagged operands reach, in any number of steps."""
    return _Reached().on_any_trip(eqn, flags)


class _Reached(dataflow.Analysis[bool]):
    nothing = False

    def transfer(self, eqn: Eqn, operands: list[bool]) -> Sequence[bool]:
        if not any(operands):
            return []
        kind, changed = table.kind(eqn), len(jaxprs.changed_by(eqn))
        everything = [True] * changed
        if changed > len(eqn.outvars):  # Any operand may be written to a Ref, and read from it again.
            return everything
        if kind is Kind.BARRIER:
            return operands
        if kind is Kind.SCAN or (kind in table.CALLS and not all(operands)):
            return self.through_bodies(eqn, operands) or []
        return everything


def zero_values(jaxpr: Jaxpr) -> set[Var]:
    """The values that are plainly zero."""
    zeros: set[Var] = set()
    for eqn in jaxpr.eqns:
        if table.kind(eqn) in table.REARRANGES and is_zero(eqn.invars[0], zeros):
            zeros.add(eqn.outvars[0])
    return zeros


def is_zero(atom: jax_core.Atom, zeros: set[Var]) -> bool:
    return not np.any(atom.val) if isinstance(atom, Literal) else atom in zeros


def zero_outputs(jaxpr: Jaxpr) -> list[bool]:
    zeros = zero_values(jaxpr)
    return [is_zero(atom, zeros) for atom in jaxpr.jaxpr.outvars]


def only_routes(jaxpr: Jaxpr) -> bool:
    """Whether each output is an input or zero, as in a reset and in its gradient."""
    return all(i is not None or zero for i, zero in zip(sources(jaxpr), zero_outputs(jaxpr)))


def is_uniform(jaxpr: Jaxpr) -> bool:
    """Whether inputs that are filled with one value give outputs that are."""
    eqns = list(jaxprs.walk(jaxpr))
    bodies = [child for eqn in eqns for child in jaxprs.children(eqn)]
    # With `jax_use_simplified_jaxpr_constants`, a whole table is a literal and not a constant.
    atoms = [*(x for eqn in eqns for x in eqn.invars), *(x for body in (jaxpr, *bodies) for x in body.jaxpr.outvars)]
    has_table = any(body.consts for body in bodies) or any(isinstance(x, Literal) and np.ndim(x.val) for x in atoms)
    return not has_table and all(table.kind(eqn) in table.REARRANGES | table.ARITHMETIC | table.CALLS for eqn in eqns)


def uniform_values(jaxpr: Jaxpr, *scalars: Any) -> list[Any]:
    """The one value in each output of a jaxpr that `is_uniform`, found without building the arrays."""
    values = dict(zip(jaxpr.jaxpr.invars, scalars))

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        kind, args = table.kind(eqn), list(map(read, eqn.invars))
        if kind in table.CALLS:
            outs = uniform_values(jaxprs.children(eqn)[0], *args)
        elif kind in table.REARRANGES:
            outs = [lax.convert_element_type(args[0], jax_core.aval_of(eqn.outvars[0]).dtype)]
        else:
            outs = [eqn.primitive.bind(*args, **eqn.params)]
        values.update(zip(eqn.outvars, outs))
    return list(map(read, jaxpr.jaxpr.outvars))


def has_effects(jaxpr: Jaxpr) -> bool:
    return any(map(jax_core.is_observable, jaxpr.effects))


def calls_out(jaxpr: Jaxpr) -> bool:
    """Whether the world can tell how often the jaxpr ran."""
    return has_effects(jaxpr) or any(table.of(eqn).calls_out for eqn in jaxprs.distinct_eqns(jaxpr))


def contains(jaxpr: Jaxpr, kinds: Collection[Kind]) -> bool:
    return any(table.kind(eqn) in kinds for eqn in jaxprs.distinct_eqns(jaxpr))


def has_64_bits(jaxpr: Jaxpr) -> bool:
    avals = [*jaxpr.in_avals, *(var.aval for eqn in jaxprs.distinct_eqns(jaxpr) for var in eqn.outvars)]
    dtypes = {getattr(aval, "dtype", None) for aval in avals}
    return not {"float64", "int64", "uint64", "complex128"}.isdisjoint(map(str, dtypes))


def hazard(jaxpr: Jaxpr) -> str | None:
    """Why the jaxpr must not run on inputs that it was not meant for. None only if the table proves it safe."""
    if calls_out(jaxpr):
        return "effects (a callback, print, check or Ref)"
    for eqn in jaxprs.distinct_eqns(jaxpr):
        row = table.of(eqn)
        if row.hazard is not None:
            return row.hazard if row.kind in table.LOOPS else f"{row.hazard} ({eqn.primitive.name})"
    return None


def visible_hazard(jaxpr: Jaxpr) -> str | None:
    """The `hazard`, if it is an effect or a loop that stands in the user's own code and not inside a solver."""
    if calls_out(jaxpr):
        return hazard(jaxpr)
    for eqn in jaxpr.eqns:
        kind = table.kind(eqn)
        if kind in table.LOOPS:
            return table.of(eqn).hazard
        if kind in (Kind.OTHER, Kind.UNKNOWN):  # A solver's internals, which the user cannot change.
            continue
        if found := next(filter(None, map(visible_hazard, jaxprs.children(eqn))), None):
            return found
    return None


def is_repeatable(eqn: Eqn) -> bool:
    """Whether an equation may be run again, in another batch, in place of saving its results."""
    if any(map(jax_core.is_observable, eqn.effects)):
        return False
    return all(table.of(each).repeatable and not draws_by_batch(each) for each in jaxprs.with_inner(eqn))


def draws_by_batch(eqn: Eqn) -> bool:
    """Under vmap, JAX's rbg keys draw for all lanes from the first lane's key. Only threefry is known not to."""
    if table.kind(eqn) is not Kind.RANDOM:
        return table.kind(eqn) is Kind.BATCH_RANDOM
    keys = filter(arrays.is_key, map(jax_core.aval_of, [*eqn.invars, *eqn.outvars]))
    return any(str(key.dtype) != "key<fry>" for key in keys)
