"""Turns a conditional into code, once its shapes and its device are known."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

from statefx._cond import choosing, gathered, masked, pricing, reuse, scalar
from statefx._cond.conditional import Conditional
from statefx._cond.primitive import branch_p
from statefx._cost import cache, choice, work
from statefx._cost.steering import Occurrence, call_key, inside_lanes, steering
from statefx._jaxpr import analysis, arrays, compat_lowering, jaxprs
from statefx._lanes import levels, shards
from statefx._xla import ordering, sinking

_log = logging.getLogger("statefx")


def _lower(ctx: Any, index: Any, *operands: Any, **params: Any) -> Any:
    cond = Conditional(**params)
    steer = steering.value
    device = None if compat_lowering.is_export(ctx) else compat_lowering.local_device(ctx)
    occurrence = Occurrence(
        call_key(ctx, cond.site, cond.branches), cond, device and cache.device_kind(device), inside_lanes.get()
    )
    target = choice.Target(
        constants=device and functools.partial(cache.constants_for, device),
        hides_shardings=compat_lowering.hides_shardings(ctx),
        shards=shards.count(cond, ctx.avals_in[0]) if cond.lanes else 1,
        fuses=_fuses(cond, operands),
    )
    plan = (steer.plan or cond.site.plan) if device else None
    chosen = choosing.choose(cond, target, lambda options: plan and plan.lowering_for(occurrence, options))
    _log.info("%s at %s: %s, because %s", occurrence.key, cond.site.source, chosen.lowering, chosen.reason)
    if steer.recorder:
        steer.recorder.choices.append((occurrence, chosen, target))
    lowering = _lowering(chosen.lowering, target, compact=occurrence.nested)
    sinking.slice_in_branches(ctx.module_context.module, operands)
    forced = dict(steer.forced).get(occurrence.call)
    flags = [] if chosen.lowering == "select" else _after_reads(ctx, cond, operands, target)

    def emit(cond: Conditional, operands: Sequence[Any]) -> list[Any]:
        def run(index: jax.Array, *args: Any) -> list[Any]:
            if forced is not None:
                # Behind a barrier, or XLA would remove the conditional that is to be timed.
                index = lax.optimization_barrier(jnp.full_like(index, forced))
            if flags:
                index = jnp.where(args[-1], jnp.zeros_like(index), index)
            with jax.named_scope(f"statefx.{cond.site.name or 'cond'}"):
                return arrays.conform_all(lowering(cond, index, args[: len(operands)]), cond.result_avals())

        avals = [
            ctx.avals_in[0],
            *(ctx.avals_in[1:] if cond.lanes else cond.in_avals),
            *[jax.core.ShapedArray((), jnp.dtype(bool))] * len(flags),
        ]
        inner = ctx.replace(avals_in=avals, avals_out=cond.result_avals(), tokens_out=None)
        token = inside_lanes.set(occurrence.nested or bool(cond.lanes))
        try:
            with jax.disable_jit(False):
                outs = mlir.lower_fun(run)(inner, index, *operands, *flags)
        finally:
            inside_lanes.reset(token)
        ctx.tokens_out = inner.tokens_out
        return list(outs)

    return reuse.emit_reusing(ctx, cond, emit, index, operands) if chosen.lowering == "cond" else emit(cond, operands)


def _lowering(name: str, target: choice.Target, *, compact: bool) -> levels.Lowering:
    if name == "cond":
        return scalar.switch
    if name == "select":
        return levels.nested(masked.select, scalar.select, vectorised=True)
    if name == "loop":
        return shards.each(levels.nested(gathered.loop, scalar.switch))
    device = target.constants() if target.constants else pricing.NOMINAL
    gather = functools.partial(gathered.gather, device=device, compact=compact)
    return shards.each(levels.nested(gather, scalar.switch))


def _after_reads(ctx: Any, cond: Conditional, operands: Sequence[Any], target: choice.Target) -> list[Any]:
    avals = ctx.avals_in[1:]
    buffers = [operands[i] for i in cond.aliases() if i is not None and arrays.nbytes(avals[i]) >= work.IN_PLACE]
    partitioned = target.hides_shardings or any(any(aval.sharding.spec) for aval in avals)
    flag = ordering.after_reads(buffers, partitioned=partitioned)
    return [] if flag is None else [flag]


def _fuses(cond: Conditional, operands: Sequence[Any]) -> bool:
    """Whether this is the gradient of a reset, given cotangents that are zero but for a few slices."""
    large = [x for x, aval in zip(operands, cond.operand_avals()) if arrays.nbytes(aval) >= work.IN_PLACE]
    return cond.routes_gradients() and bool(large) and all(map(ordering.is_sparse, large))


def _evaluate(index: Any, *operands: Any, **params: Any) -> list[Any]:
    """Outside `jit` the index is known, so Python branches and nothing new is compiled."""

    def one_lane(cond: Conditional, index: Any, operands: Sequence[Any]) -> list[Any]:
        return jaxprs.run(cond.branches[int(index)], *operands)

    cond = Conditional(**params)
    if any(level.mesh_axis for level in cond.lanes):
        return jax.jit(functools.partial(branch_p.bind, **params))(index, *operands)
    lanes = gathered.loop if any(map(analysis.calls_out, cond.branches)) else gathered.eagerly
    with jax.disable_jit():
        outs = levels.nested(lanes, one_lane)(cond, jnp.asarray(index), list(map(_as_array, operands)))
    return list(map(_as_array, outs))


def _as_array(x: Any) -> Any:
    return x if isinstance(x, jax.Ref) else jnp.asarray(x)


branch_p.def_impl(_evaluate)
# Not cached: the rule looks at the code around it, and numbers each occurrence.
mlir.register_lowering(branch_p, _lower, cacheable=False)
