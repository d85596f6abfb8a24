"""Puts the writes to a buffer after the reads of it. If an old value were read later, XLA would copy the buffer.

A transposed write is the usual case:

    rest = dynamic_update_slice(g, zeros, i)           row = dynamic_slice(g, i)
    row = dynamic_slice(g, i)                    ->    rest = dynamic_update_slice(g, zeros, i)

XLA does not keep this order by itself. `_hlo/read_order.py` makes a write wait for the reads that stand before it.
"""

import bisect
import collections

from jax.extend.core import Var

from statefx._compat import jax_core
from statefx._compat.jax_core import Jaxpr
from statefx._jaxpr import jaxprs
from statefx._lanes import buffers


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
