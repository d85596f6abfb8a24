"""Turns a loop into code, once its shapes and its device are known."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from statefx._compat import jax_rules
from statefx._jaxpr import arrays, structure
from statefx._lanes import levels, lowering_rule, shards
from statefx._lanes.lowering_rule import Decision
from statefx._lanes.operation import Lowering, in_call_context
from statefx._loop import carry_writes, choosing, masked, pricing, serial, shrinking
from statefx._loop.loop import Loop
from statefx._loop.primitive import loop_p


@in_call_context
def _lower(ctx: mlir.LoweringRuleContext, *args: ir.Value, **params: Any) -> Sequence[ir.Value]:
    loop = carry_writes.with_reads_first(Loop(**params))
    if loop.is_inner_part and not loop.lanes:  # There is nothing to choose, and no report need list it.
        return _emit(ctx, args, loop, serial.alone)
    decision = lowering_rule.decide(ctx, loop, [loop.body], choosing.choose)
    is_only_copy = decision.choice.lowering == "select" and not choosing.is_copied(decision.occurrence)
    token = choosing.is_only_copy.set(is_only_copy)
    try:
        with decision.emitting():
            return _emit(ctx, args, loop, _lowering(decision))
    finally:
        choosing.is_only_copy.reset(token)


def _emit(
    ctx: mlir.LoweringRuleContext, args: Sequence[ir.Value], loop: Loop, lowering: Lowering
) -> Sequence[ir.Value]:
    def run(going: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        with jax.named_scope(f"statefx.{loop.site.name or 'loop'}"):
            return arrays.conform_all(lowering(loop, going, operands), loop.result_avals())

    # Under `disable_jit`, the conditionals and loops of a lowering would try to run in Python, on tracers.
    with jax.disable_jit(False):
        return mlir.lower_fun(run)(ctx, *args)


def _lowering(decision: Decision) -> Lowering:
    if decision.choice.lowering == "loop":
        return shards.each(levels.nested(serial.in_turn, serial.alone))
    if decision.choice.lowering == "select":
        # Under an outer vmap a pass can have no live lane, and so no safe operands for a hazard.
        is_safe = decision.occurrence.op.hazard() is None
        select = levels.nested(masked.to_the_end, serial.alone, vectorised=is_safe)
        # Devices that can work apart stop apart, and need not compare their flags on each trip.
        return select if is_safe and decision.target.shards is None else shards.each(select)

    def gather(loop: Loop, going: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
        cost = pricing.prices(loop, decision.constants(), is_cpu=choosing.on_cpu(decision.occurrence))
        stages = pricing.stages(cost, loop.lane_count, decision.constants())
        return shrinking.in_stages(loop, going, operands, stages=stages)

    return shards.each(levels.nested(gather, serial.alone))


@in_call_context
def _evaluate(*args: jax.Array, **params: Any) -> list[jax.Array]:
    """Outside `jit`, each call traces its body afresh. Bodies that are alike share one compiled loop."""
    # Under `disable_jit`, the conditionals and loops of a lowering would try to run in Python, on tracers.
    with jax.disable_jit(False):
        return _compiled(structure.Alike(params))(*args)


@functools.lru_cache(maxsize=128)
def _compiled(params: structure.Alike) -> Callable[..., list[jax.Array]]:
    return jax.jit(lambda *args: loop_p.bind(*args, **params.value))


@in_call_context
def _for_checkify(going: jax.Array, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    return levels.in_turn(_as_written)(Loop(**params), going, operands)


def _as_written(loop: Loop, going: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
    consts, init = loop.split(operands)
    trip = lambda state: loop.trip(*consts, *state[1:])
    return lax.while_loop(lambda state: state[0], trip, loop.typed([going, *init]))[1:]


loop_p.def_impl(_evaluate)
# Not cached: the rule numbers each occurrence.
mlir.register_lowering(loop_p, _lower, cacheable=False)
jax_rules.register_checkify(loop_p, _for_checkify)
