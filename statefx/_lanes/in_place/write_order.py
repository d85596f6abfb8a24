"""Puts the writes to a buffer after the reads of it. If an old value were read later, XLA would copy the buffer.

A transposed write is the usual case:

    rest = dynamic_update_slice(g, zeros, i)           row = dynamic_slice(g, i)
    row = dynamic_slice(g, i)                    ->    rest = dynamic_update_slice(g, zeros, i)

XLA does not keep this order by itself. `_hlo/read_order.py` makes a write wait for the reads that stand before it,
through its index.
"""

import bisect
import collections
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from statefx._compat import jax_core
from statefx._compat.jax_core import Atom, Eqn, Jaxpr
from statefx._cost import work
from statefx._hlo import read_order
from statefx._jaxpr import arrays, fragments, interpreter, jaxprs, table
from statefx._jaxpr.table import Kind
from statefx._lanes.in_place import buffers
from statefx._mesh import casts


def reads_first(jaxpr: Jaxpr, chained: set[Var]) -> Jaxpr:
    """The jaxpr with each write in the `chained` values after all that can do without it."""
    if not chained:
        return jaxpr
    eqns = jaxpr.eqns
    versions = [chained.intersection(jaxprs.variables(eqn.invars)) for eqn in eqns]
    users_left = collections.Counter(var for used in versions for var in used)
    graph = jaxprs.sorter(eqns)
    # Positions of the equations that could come next.
    writes: list[int] = []
    others: list[int] = []
    order = []
    while graph.is_active():
        for i in graph.get_ready():
            bisect.insort(writes if buffers.is_in_chain(eqns[i], chained) else others, i)
        if others:
            i = others.pop(0)
        else:
            # A read of one buffer may be waiting for the write to another.
            last_users = (i for i in writes if all(users_left[var] == 1 for var in versions[i]))
            i = next(last_users, writes[0])
            writes.remove(i)
        users_left.subtract(versions[i])
        graph.done(i)
        order.append(eqns[i])
    return jax_core.with_body(jaxpr, eqns=order)


def with_reads_first(jaxpr: Jaxpr, aliases: buffers.Aliases) -> Jaxpr:
    """Moves each write to large state behind the other uses of that buffer."""
    if not any(_is_large(jaxpr.jaxpr.invars[i]) for i in aliases if i is not None):
        return jaxpr
    jaxpr = fragments.inlined(jaxpr, lambda eqn: any(map(_is_large, eqn.invars)))
    return reads_first(jaxpr, set(filter(_is_large, buffers.write_chains(jaxpr, aliases))))


def run(jaxpr: Jaxpr, operands: Sequence[jax.Array], aliases: buffers.Aliases) -> list[jax.Array]:
    """Evaluates a jaxpr, with the index of a write made to wait for the reads that XLA could otherwise put off."""
    chained = set(filter(_is_large, buffers.write_chains(jaxpr, aliases)))
    writes = (eqn for eqn in jaxpr.eqns if table.kind(eqn) in table.WRITES and buffers.is_in_chain(eqn, chained))
    waiting = {write.outvars[0] for write in writes if _has_loose_read(jaxpr, write)}

    def rule(eqn: Eqn, values: list[jax.Array]) -> list[jax.Array] | None:
        if waiting.isdisjoint(eqn.outvars):
            return None
        at = 2 if table.kind(eqn) is Kind.UPDATE_SLICE else 1
        index = jnp.asarray(values[at])
        always = casts.retype(read_order.once_read(values[0]), jax_core.aval_of(eqn.invars[at]))
        values[at] = arrays.where(always, index, ~index)  # Never equal, or XLA would drop the choice.
        return interpreter.bind(eqn, values)

    return interpreter.run(jaxpr, operands, rule)


def _is_large(atom: Atom) -> bool:
    return work.is_worth_keeping_in_place(jax_core.aval_of(atom))


def _uses(eqn: Eqn, variables: set[Var]) -> bool:
    return not variables.isdisjoint(jaxprs.variables(eqn.invars))


def _has_loose_read(body: Jaxpr, write: Eqn) -> bool:
    """Whether something read from the buffer reaches an output by a way that does not pass through the write."""
    loose: set[Var] = set(jaxprs.variables(write.invars[:1]))
    for eqn in body.eqns:
        if eqn is not write and _uses(eqn, loose):
            loose.update(eqn.outvars)
    return not loose.isdisjoint(jaxprs.variables(body.jaxpr.outvars))
