"""Counts the kernels that a jaxpr starts, and tells whether a GPU can run them with no help from the host.

By default XLA gathers a run of kernels and conditionals into a CUDA graph, where the device takes a branch by itself.
A conditional that stays outside a graph makes the host wait for its index. So does each trip of a loop whose length is
not known. No loop joins a graph, nor does a conditional around one.
"""

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn, Jaxpr, aval_of
from statefx._cost import work
from statefx._cost.platforms import Platform
from statefx._jaxpr import analysis, arrays, jaxprs, table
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


def fit_in_graph(body: Jaxpr, platform: Platform) -> bool:
    """Whether a conditional around `body` does. Not with a loop, a callback or a call into a solver.

    A batched conditional may become a loop.
    """
    return (
        platform.graph_kernels > 0
        and not analysis.calls_out(body)
        and not any(
            table.kind(eqn) in (*table.LOOPS, Kind.SCAN) or eqn.params.get("lanes") or table.of(eqn).effort is None
            for eqn in jaxprs.distinct_eqns(body)
        )
    )


def fit_in_one(body: Jaxpr, platform: Platform) -> bool:
    """Whether XLA for a CPU makes one kernel of a loop over conditionals around `body`. It must call no library."""

    def is_inline(eqn: Eqn) -> bool:
        kind, ins = table.kind(eqn), list(map(aval_of, eqn.invars))
        if kind is Kind.DOT:
            vector, matrix = sorted(ins, key=arrays.size)
            is_vector = arrays.size(vector) == max(vector.shape, default=1)
            return is_vector and arrays.nbytes(matrix) <= platform.fused_matrix_bytes
        if kind is Kind.REDUCE:
            return arrays.size(ins[0]) < platform.fused_reduction_elements
        is_call = kind is Kind.CONVOLUTION or eqn.primitive.name == "sort" or table.of(eqn).effort is None
        return not is_call and not eqn.params.get("lanes")

    can_fuse = platform.one_kernel_bytes > 0 and not jax_core.FUSES_ONLY_SMALL_LOOPS and not analysis.has_effects(body)
    return can_fuse and all(map(is_inline, jaxprs.distinct_eqns(body)))
