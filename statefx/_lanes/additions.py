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
from statefx._compat.jax_core import Eqn
from statefx._jaxpr import analysis, table
from statefx._jaxpr.table import Kind
from statefx._lanes import totals, writes
from statefx._lanes.totals import Total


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


def _only_adds_zero_edges(pad: Eqn, zeros: set[Var]) -> bool:
    only_edges = all(low >= 0 and high >= 0 and between == 0 for low, high, between in pad.params["padding_config"])
    return only_edges and analysis.is_zero(pad.invars[1], zeros)
