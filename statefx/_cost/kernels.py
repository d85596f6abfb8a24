"""Counts the kernels that a jaxpr starts, and tells whether a GPU can run them with no help from the host.

By default XLA gathers a run of kernels and conditionals into a CUDA graph, where the device takes a branch by itself.
A conditional that stays outside a graph makes the host wait for its index. So does each trip of a loop whose length is
not known. No loop joins a graph, nor does a conditional around one.
"""

from statefx._compat.jax_core import Jaxpr
from statefx._cost import work
from statefx._jaxpr import analysis, jaxprs, table
from statefx._jaxpr.table import Kind


def count(body: Jaxpr) -> float:
    """One for each output, and one for each operation that is not pointwise. XLA fuses the rest into those."""
    return len(body.out_avals) + _unfused(body)


def _unfused(body: Jaxpr) -> float:
    """An inner loop starts its kernels again on each of its trips."""
    total = 0.0
    for eqn in body.eqns:
        repeats = table.kind(eqn) in (*table.LOOPS, Kind.SCAN) and not eqn.params.get("lanes")
        inner = sum(map(count if repeats else _unfused, jaxprs.children(eqn))) * (work.repeats(eqn) if repeats else 1)
        total += inner + (table.kind(eqn) not in table.FUSED)
    return total


def at_least(body: Jaxpr) -> int:
    """The kernels that no fusion removes: the products, or else one if anything is computed."""
    products = sum(table.kind(eqn) in table.PRODUCTS for eqn in jaxprs.walk(body))
    return max(products, None in analysis.sources(body))


def fit_in_graph(body: Jaxpr) -> bool:
    """False with a loop, a callback or a call into a solver. A batched conditional may become a loop."""
    return not analysis.calls_out(body) and not any(
        table.kind(eqn) in (*table.LOOPS, Kind.SCAN) or eqn.params.get("lanes") or table.of(eqn).effort is None
        for eqn in jaxprs.distinct_eqns(body)
    )
