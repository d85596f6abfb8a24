"""Keeps a buffer in place that a `scan` takes row by row and stacks again, as a stack of layers does with its cache.

A scan builds what it stacks in a new array. If each row is only written to in part, carrying the array spares that:

    def layer(x, keys):                       def layer((x, cache), i):
        keys = keys.at[t].set(x)       ->         cache = cache.at[i, t].set(x)
        return attend(keys, x), keys              return (attend(cache[i], x), cache), None
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn, Jaxpr, aval_of
from statefx._jaxpr import analysis, arrays, interpreter, jaxprs, table
from statefx._jaxpr.table import Kind
from statefx._lanes.in_place import buffers, lane_views
from statefx._lanes.in_place.lane_views import View


def carried(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with such buffers in the carries of their scans. It cannot be differentiated afterwards."""
    if not any(map(_rows, jaxprs.distinct_eqns(jaxpr))):
        return jaxpr

    def rule(eqn: Eqn, values: list[Any]) -> list[Any] | None:
        if _rows(eqn):
            return _carrying(interpreter.with_bodies(eqn, carried), values)
        return interpreter.bind(interpreter.with_bodies(eqn, carried), values)

    return jax_core.trace(
        lambda *args: arrays.conform_all(interpreter.run(jaxpr, args, rule), jaxpr.out_avals), jaxpr.in_avals
    )


def _rows(eqn: Eqn) -> dict[int, int]:
    """For each stacked result of a scan that is such a buffer, the operand that it replaces."""
    if table.kind(eqn) is not Kind.SCAN:
        return {}
    (body,), (_, count) = jaxprs.children(eqn), jax_core.scan_counts(eqn)
    sources = analysis.handed_on(eqn, updated=True)
    aliases = [i if j >= count and sources.index(i) == j else None for j, i in enumerate(sources)]
    stays = buffers.in_place(body, aliases)
    return {
        j: i for j, i in enumerate(aliases) if i is not None and stays[j] and buffers.is_buffer(aval_of(eqn.invars[i]))
    }


def _carrying(scan: Eqn, values: list[Any]) -> list[Any]:
    (body,), (fixed, count), rows = jaxprs.children(scan), jax_core.scan_counts(scan), _rows(scan)
    scanned = {i: x for i, x in enumerate(values) if i >= fixed + count and i not in rows.values()}
    aliases = [rows.get(j) for j in range(len(scan.outvars))]

    def step(state: tuple[list[Any], dict[int, Any]], at: tuple[jax.Array, dict[int, Any]]) -> Any:
        (carry, stacks), (row, own) = state, at
        own = own | {rows[j]: View(stack, 0, row, None) for j, stack in stacks.items()}
        outs = lane_views.run(body, [*values[:fixed], *carry, *(own[i] for i in sorted(own))], aliases)

        def stack_after(j: int) -> jax.Array:
            return outs[j].array if isinstance(outs[j], View) else arrays.with_row(stacks[j], outs[j], row, 0)

        state = arrays.conform_all(outs[:count], body.out_avals[:count]), {j: stack_after(j) for j in rows}
        return state, {j: x for j, x in enumerate(outs) if j >= count and j not in rows}

    options = {name: scan.params[name] for name in ("length", "reverse", "unroll")}
    start = values[fixed : fixed + count], {j: values[i] for j, i in rows.items()}
    (carry, stacks), others = jax_core.scan(step, start, (lax.iota(jnp.int32, options["length"]), scanned), **options)
    return [*carry, *((stacks | others)[j] for j in range(count, len(scan.outvars)))]
