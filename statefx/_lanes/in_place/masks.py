"""Runs a lane's code whether or not the lane is live, and keeps its results only if it is.

Choosing between two buffers rewrites all of one. So a partial write is masked where it happens:

    a = cache.at[i].set(row)             a = cache.at[where(live, i, len(cache))].set(row, mode="drop")
    b = a.at[j].add(row)          ->     b = a.at[where(live, j, len(cache))].add(row, mode="drop")
    return where(live, b, cache)         return b
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._hlo import read_order
from statefx._jaxpr import analysis, arrays, interpreter, table
from statefx._jaxpr.table import Kind
from statefx._lanes.in_place import buffers, write_order, writes
from statefx._mesh import casts


def if_live(jaxpr: Jaxpr, live: jax.Array, operands: Sequence[jax.Array], aliases: buffers.Aliases) -> list[jax.Array]:
    """One lane's outputs. If not `live`, an output with an alias is that operand, and the others mean nothing."""
    chained = buffers.write_chains(jaxpr, aliases)

    def rule(eqn: Eqn, values: list[jax.Array]) -> list[jax.Array] | None:
        needs_no_mask = table.kind(eqn) in (Kind.RETYPE, Kind.CROSS_LANE) or analysis.only_relabels(eqn)
        if needs_no_mask or not buffers.is_in_chain(eqn, chained):
            return None
        if table.kind(eqn) in table.WRITES:
            buffer, *rest = values
            return [writes.of(eqn, rest).only_if(live & read_order.once_read(buffer)).apply(buffer)]
        if table.kind(eqn) is Kind.LOOP:  # With its writes masked it might never end, so it makes no trip.
            going = jnp.asarray(values[0])
            return interpreter.bind(eqn, [choose(live, going, jnp.zeros_like(going)), *values[1:]])
        inner = buffers.inner_aliases(eqn, chained)
        return interpreter.reopen(eqn, values, lambda body: lambda *args: if_live(body, live, args, inner))

    outs = interpreter.run(write_order.reads_first(jaxpr, chained), operands, rule)
    for j, (stays, alias) in enumerate(zip(buffers.in_place(jaxpr, aliases), aliases)):
        if alias is not None and not stays:
            outs[j] = choose(live, arrays.conform(outs[j], jaxpr.out_avals[j]), operands[alias])
    return outs


def choose(live: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """`new if live else old`, in the type of `new`, which the equations after it count on."""
    if new is old:
        return new
    aval = jax.typeof(new)
    return arrays.where(casts.retype(live, aval), new, arrays.conform(casts.retype(old, aval), aval))
