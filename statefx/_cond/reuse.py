"""Lets a backward pass reuse what its forward pass computed, where that is safe and pays.

Differentiation cannot tell whether a `scan` or a `vmap` will come, so it always recomputes. Lowering
can: if both passes land in one block, the forward conditional is emitted again with the part that
the backward one recomputes, and XLA merges the two copies and drops the first conditional.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from statefx._cond import pricing, residuals
from statefx._cond.conditional import PRIMITIVE_NAME, Conditional
from statefx._cost import work
from statefx._jaxpr import analysis, arrays, compat, compat_lowering, jaxprs
from statefx._jaxpr.compat import Jaxpr

Emit = Callable[[Conditional, Sequence[Any]], list[Any]]  # Lowers a conditional on the index at hand.

_UNMERGED = ("scan", "while", "cond", PRIMITIVE_NAME)  # XLA would run both copies.


class _Forward(NamedTuple):
    cond: Conditional
    emit: Emit
    index: Any
    operands: Sequence[Any]
    links: list[Any]  # Operations that hand the results on, and can be pointed at other results.


def emit_reusing(ctx: Any, cond: Conditional, emit: Emit, index: Any, operands: Sequence[Any]) -> list[Any]:
    """Emits an unbatched conditional that skips work."""
    forwards = compat_lowering.module_store(ctx).setdefault("forwards", {})
    if cond.role == "forward" and not compat_lowering.is_export(ctx) and _is_candidate(cond):
        results = [hlo.reshape(x.type, x) for x in emit(cond, operands)]
        forwards[cond.site] = _Forward(cond, emit, index, operands, [x.owner.operation for x in results])
        return results
    forward = forwards.pop(cond.site, None) if cond.role == "backward" else None
    if forward is None or forward.index != index or forward.links[0].block != ir.InsertionPoint.current.block:
        return emit(cond, operands)
    positions = [next((i for i, y in enumerate(forward.operands) if y == x), None) for x in operands]
    halves = _halves(forward.cond, cond, positions, compat.varying(ctx.avals_in[0]))
    if halves is None:
        return emit(cond, operands)
    with ir.InsertionPoint(forward.links[0]):
        results = forward.emit(forward.cond.replace(branches=halves.early), forward.operands)
    for link, result in zip(forward.links, results):
        link.operands[0].replace_all_uses_with(result)
    late = [x for x, i in zip(operands, positions) if i is None]
    return emit(cond.replace(branches=halves.late), [*forward.operands, *late, *results[len(forward.links) :]])


def _is_candidate(cond: Conditional) -> bool:
    eqns = (eqn for branch in cond.branches for eqn in jaxprs.walk(branch))
    return (
        bool(cond.out_avals)
        and any(work.of_jaxpr(branch).flops >= 1e6 for branch in cond.branches)
        and not any(eqn.primitive.name in _UNMERGED for eqn in eqns)
        and not any(map(analysis.calls_out, cond.branches))
    )


def _halves(
    forward: Conditional, backward: Conditional, positions: Sequence[int | None], axes: frozenset[Any]
) -> residuals.Halves | None:
    """`positions` says which of the forward operands each backward one is."""
    if not _is_candidate(backward):
        return None
    late_in = [i is None for i in positions]
    pairs = [compat.unzip(branch, late_in, [True] * len(backward.out_avals)) for branch in backward.branches]

    def both(branch: Jaxpr, recompute: Jaxpr, *xs: Any) -> list[Any]:
        return [*jaxprs.run(branch, *xs), *jaxprs.run(recompute, *(xs[i] for i in positions if i is not None))]

    spared = sum(
        rate * pricing.NOMINAL.seconds(work.of_jaxpr(early)) for rate, (early, _) in zip(forward.site.rates, pairs)
    )
    made = (a for early, _ in pairs for a, i in zip(early.out_avals, analysis.sources(early)) if i is None)
    # Whichever branch is taken writes the residuals of all, if only as zeros.
    if spared < 2 * pricing.NOMINAL.seconds(work.Work(bytes=sum(map(arrays.local_nbytes, made)))):
        return None
    joined = [
        (compat.trace(functools.partial(both, branch, early), forward.in_avals), late)
        for branch, (early, late) in zip(forward.branches, pairs)
    ]
    return residuals.pass_on(joined, len(forward.out_avals), axes)
