"""Turns a conditional into code, once its shapes and its device are known: choose, prepare, emit."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from statefx._compat import jax_lowering, jax_rules
from statefx._cond import batched, choosing, experts, forward_reuse, scalar
from statefx._cond.conditional import Conditional
from statefx._cond.primitive import branch_p
from statefx._cost import work
from statefx._cost.choice import Choice, Planned, Target
from statefx._cost.steering import Occurrence, steering
from statefx._hlo import deferred_slices, read_order
from statefx._jaxpr import arrays
from statefx._lanes import draws, levels, lowering_rule, memory, shards
from statefx._lanes.lowering_rule import Decision
from statefx._lanes.operation import Lowering, in_call_context


class _Prepared(NamedTuple):
    """All that emitting needs, but for the conditional and its operands, which `reuse` may change."""

    ctx: mlir.LoweringRuleContext
    decision: Decision
    index: ir.Value
    flags: list[ir.Value]  # Empty, or a value that is always false and that waits for the reads of the state.


@in_call_context
def _lower(ctx: mlir.LoweringRuleContext, index: ir.Value, *operands: ir.Value, **params: Any) -> list[ir.Value]:
    cond = Conditional(**params)
    if cond.lanes:
        cond = cond.replace(branches=tuple(map(draws.for_each_lane, cond.branches)))
    decision = lowering_rule.decide(ctx, cond, cond.branches, _choose, fuses=_fuses(cond, operands))
    emit = functools.partial(_emit, _prepare(ctx, decision, index, operands))
    return forward_reuse.emit_reusing(ctx, cond, emit, index, operands, skips=decision.choice.lowering != "select")


def _choose(occurrence: Occurrence, target: Target, planned: Planned) -> Choice:
    return choosing.choose(occurrence.op, target, planned, nested=occurrence.nested)


def _fuses(cond: Conditional, operands: Sequence[ir.Value]) -> bool:
    """Whether this is the gradient of a reset, given cotangents that are zero but for a few slices."""
    large = [x for x, aval in zip(operands, cond.operand_avals()) if arrays.nbytes(aval) >= work.IN_PLACE]
    return cond.routes_gradients() and bool(large) and all(map(read_order.is_sparse, large))


def _prepare(
    ctx: mlir.LoweringRuleContext, decision: Decision, index: ir.Value, operands: Sequence[ir.Value]
) -> _Prepared:
    """Changes the code that was emitted before the conditional, so that state stays in place."""
    deferred_slices.slice_in_branches(ctx.module_context.module, operands)
    if decision.choice.lowering == "select":
        return _Prepared(ctx, decision, index, [])
    avals, aliases = jax_lowering.operand_avals(ctx)[1:], decision.occurrence.op.aliases()
    state = [operands[i] for i in aliases if i is not None and arrays.nbytes(avals[i]) >= work.IN_PLACE]
    partitioned = decision.target.hides_shardings or any(any(aval.sharding.spec) for aval in avals)
    flag = read_order.after_reads(state, partitioned=partitioned)
    return _Prepared(ctx, decision, index, [] if flag is None else [flag])


def _emit(prepared: _Prepared, cond: Conditional, operands: Sequence[ir.Value]) -> list[ir.Value]:
    ctx, decision, index, flags = prepared
    lowering = _in_device_memory(_lowering(cond, decision))
    forced = dict(steering.value.forced).get(decision.occurrence.call)

    def run(index: jax.Array, *args: jax.Array) -> list[jax.Array]:
        if forced is not None:
            # Behind a barrier, or XLA would remove the conditional that is to be timed.
            index = lax.optimization_barrier(jnp.full_like(index, forced))
        if flags:
            index = jnp.where(args[-1], jnp.zeros_like(index), index)
        with jax.named_scope(f"statefx.{cond.site.name or 'cond'}"):
            return arrays.conform_all(lowering(cond, index, args[: len(operands)]), cond.result_avals())

    flag_avals = [jax.core.ShapedArray((), jnp.dtype(bool))] * len(flags)
    is_original = cond is decision.occurrence.op and cond.lanes
    avals = [ctx.avals_in[0], *(ctx.avals_in[1:] if is_original else cond.operand_avals()), *flag_avals]
    inner = ctx.replace(avals_in=avals, avals_out=cond.result_avals(), tokens_out=None)
    # Under `disable_jit`, the conditionals and loops of a lowering would try to run in Python, on tracers.
    with decision.emitting(), jax.disable_jit(False):
        outs = mlir.lower_fun(run)(inner, index, *operands, *flags)
    ctx.tokens_out = inner.tokens_out
    return list(outs)


def _in_device_memory(lowering: Lowering) -> Lowering:
    """Lanes cannot be picked out of an array in host memory, such as a residual that a checkpoint policy offloads."""

    def run(cond: Conditional, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
        avals = [*cond.in_avals, *cond.out_avals]
        if not cond.lanes or all(memory.on_device(aval) == aval for aval in avals):
            return lowering(cond, index, operands)
        fetched = [port.is_mapped for port in cond.inputs]
        cond = cond.replace(branches=tuple(memory.from_device(branch, fetched) for branch in cond.branches))
        return lowering(cond, index, list(map(arrays.in_memory_of, cond.in_avals, operands)))

    return run


def _lowering(cond: Conditional, decision: Decision) -> Lowering:
    name = decision.choice.lowering
    if name == "cond":
        return scalar.switch
    if name == "loop":
        return shards.each(levels.nested(batched.loop, scalar.switch))
    if name == "select":
        select = levels.nested(experts.select if cond.experts else batched.select, scalar.select, vectorised=True)
        # Each device sums over its own lanes. Other arrays split by themselves, as they would under plain vmap.
        is_summed = not all(all(level.out_mapped) for level in cond.lanes)
        return shards.each(select) if is_summed else select
    gather = functools.partial(batched.gather, device=decision.constants(), nested=decision.occurrence.nested)
    if cond.experts:
        gather = functools.partial(experts.gather, device=decision.constants())
    return shards.each(levels.nested(gather, scalar.switch))


@in_call_context
def _for_checkify(index: jax.Array, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    return levels.in_turn(scalar.as_written)(Conditional(**params), index, operands)


jax_rules.register_checkify(branch_p, _for_checkify)
# Not cached: the rule looks at the code around it, and numbers each occurrence.
mlir.register_lowering(branch_p, _lower, cacheable=False)
