"""Adds a trip's gradients to running totals, touching only the rows that the trip read.

The gradient of `xs[i]` is an array of zeros with one row set. Adding that to a total on every trip would
make the backward pass quadratic in the length of `xs`. So

    g = dynamic_update_slice(zeros, row, i); total + g

is computed as `total.at[i].add(row)`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal

from statefx._jaxpr import analysis, compat, jaxprs, splitting, table
from statefx._jaxpr.compat import Atom, Jaxpr
from statefx._jaxpr.table import Kind
from statefx._lanes import buffers, writes


def run_adding(jaxpr: Jaxpr, args: Sequence[Any], totals: Sequence[Any]) -> list[Any]:
    """The outputs of the jaxpr, with the first ones added to `totals`."""
    jaxpr = splitting.inlined(jaxpr, lambda eqn: any(map(buffers.is_buffer, map(compat.aval_of, eqn.outvars))))
    producers = jaxprs.producers(jaxpr)
    # Run once for all variables. Dead code elimination then drops the dense arrays that nothing reads.
    variables = [*jaxpr.jaxpr.invars, *jaxpr.jaxpr.constvars, *producers]
    values = dict(zip(variables, jaxprs.run(compat.with_signature(jaxpr, jaxpr.jaxpr.invars, variables), *args)))
    zeros = analysis.zero_values(jaxpr)

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    def add(total: Any, atom: Atom) -> Any:
        eqn = None if isinstance(atom, Literal) else producers.get(atom)
        if eqn is None:
            return total + read(atom)
        kind = table.kind(eqn)
        if kind is Kind.ADD and all(compat.aval_of(x).shape == total.shape != () for x in eqn.invars):
            return add(add(total, eqn.invars[0]), eqn.invars[1])
        if kind in (Kind.SCATTER_ADD, Kind.UPDATE_SLICE) and analysis.is_zero(eqn.invars[0], zeros):
            write = writes.of(eqn, list(map(read, eqn.invars[1:])))
            return dataclasses.replace(write, adds=True).apply(total)
        return total + read(atom)

    outs = jaxpr.jaxpr.outvars
    return [*map(add, totals, outs), *map(read, outs[len(totals) :])]
