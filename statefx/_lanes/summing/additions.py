"""Finds the equations whose result can be added to a running total without being built.

The gradient of `xs[i]` is an array of zeros with one row set. A loop adds one to its total on each trip, and a batch
on each pass. Only that row need be touched:

    g = dynamic_update_slice(zeros, row, i)
    total + g                                   ->    total.at[i].add(row)
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax.extend.core import Var

from statefx._compat import jax_core
from statefx._compat.jax_core import Atom, Eqn, Jaxpr
from statefx._jaxpr import analysis, fragments, interpreter, table
from statefx._jaxpr.table import Kind
from statefx._lanes.in_place import buffers, writes
from statefx._lanes.summing import totals
from statefx._lanes.summing.totals import Total


class Addition(NamedTuple):
    takes_total: list[bool]  # The operands that `run` gets as `Total`s. It gets the others as arrays.
    run: Callable[[list[Any]], Total]


def of(eqn: Eqn, zeros: set[Var]) -> Addition | None:
    """Sums are additions, and so are writes into zeros."""
    kind, aval = table.kind(eqn), jax_core.aval_of(eqn.outvars[0])
    if kind is Kind.ADD and all(jax_core.aval_of(atom).shape == aval.shape for atom in eqn.invars):
        return Addition([True, True], lambda values: values[0] + values[1])
    if kind is Kind.PAD and _only_adds_zero_edges(eqn, zeros) and not any(aval.sharding.spec):
        starts = [low for low, _, _ in eqn.params["padding_config"]]
        return Addition([True, False], lambda values: totals.in_window(aval, values[0].dense(), starts))
    if kind is Kind.UPDATE_SLICE and analysis.is_zero(eqn.invars[0], zeros):
        takes_total = [i == 1 for i in range(len(eqn.invars))]
        return Addition(takes_total, lambda values: totals.in_window(aval, values[1].dense(), values[2:]))
    if kind is Kind.SCATTER_ADD:

        def scatter(values: list[Any]) -> Total:
            base, indices, update = values
            return base + Total(aval, adders=(writes.of(eqn, [indices, update.dense()]).apply,))

        return Addition([True, False, True], scatter)
    return None


def in_place(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with rows added straight to a buffer that it takes, such as the cotangent of a carry that is read."""
    is_sum = lambda eqn: table.kind(eqn) is Kind.ADD and buffers.is_buffer(jax_core.aval_of(eqn.outvars[0]))
    if not any(map(is_sum, jaxpr.eqns)) or not analysis.contains(jaxpr, [*table.WRITES, Kind.PAD]):
        return jaxpr
    jaxpr = with_buffers_in_sight(jaxpr)
    zeros, versions = analysis.zero_values(jaxpr), set(jaxpr.jaxpr.invars)
    rows: dict[Var, Total] = {}  # The values that are zero but for some rows.

    def total(atom: Atom, value: Any) -> Total:
        if analysis.is_zero(atom, zeros):
            return Total(jax_core.aval_of(atom))
        return rows[atom] if isinstance(atom, Var) and atom in rows else totals.known(value)

    def rule(eqn: Eqn, values: list[Any]) -> list[Any] | None:
        is_version = [isinstance(atom, Var) and atom in versions for atom in eqn.invars]
        sources = zip(eqn.outvars, analysis.handed_on(eqn, updated=True))
        versions.update(var for var, i in sources if i is not None and is_version[i])
        if len(eqn.outvars) != 1 or not (addition := of(eqn, zeros)):
            return None
        operands = zip(eqn.invars, values, addition.takes_total)
        result = addition.run([total(atom, x) if flag else x for atom, x, flag in operands])
        if not result.terms:
            rows[eqn.outvars[0]] = result
        elif is_sum(eqn) and result.adders and any(is_version):
            versions.update(eqn.outvars)
            return [Total(result.aval, adders=result.adders).added_to(*result.terms)]
        return None

    traced = jax_core.trace(lambda *args: interpreter.run(jaxpr, args, rule), jaxpr.in_avals)
    return fragments.with_outputs(traced, traced.jaxpr.outvars)


def with_buffers_in_sight(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with those calls opened that give a buffer."""
    return fragments.inlined(jaxpr, lambda eqn: any(map(buffers.is_buffer, map(jax_core.aval_of, eqn.outvars))))


def _only_adds_zero_edges(pad: Eqn, zeros: set[Var]) -> bool:
    only_edges = all(low >= 0 and high >= 0 and between == 0 for low, high, between in pad.params["padding_config"])
    return only_edges and analysis.is_zero(pad.invars[1], zeros)
