"""Turns a loop into code, once its shapes and its device are known."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from statefx._cost import cache, choice
from statefx._cost.schedule import NOMINAL
from statefx._cost.steering import Occurrence, call_key, inside_lanes, steering
from statefx._jaxpr import arrays, compat, compat_loops, compat_lowering, structure
from statefx._jaxpr.compat import Jaxpr
from statefx._lanes import levels, shards
from statefx._lanes.batch import Lowering
from statefx._loop import choosing, masked, pricing, serial, shrinking
from statefx._loop.loop import Loop
from statefx._loop.primitive import loop_p

_log = logging.getLogger("statefx")
_IN_TURN = shards.each(levels.nested(serial.in_turn, serial.alone))


def _lower(ctx: Any, *args: Any, **params: Any) -> Any:
    loop = Loop(**params)
    steer = steering.value
    device = None if compat_lowering.is_export(ctx) else compat_lowering.local_device(ctx)
    is_cpu = device is not None and device.platform == "cpu"
    occurrence = Occurrence(
        call_key(ctx, loop.site, [loop.body]), loop, device and cache.device_kind(device), inside_lanes.get()
    )
    target = choice.Target(
        constants=device and functools.partial(cache.constants_for, device),
        hides_shardings=compat_lowering.hides_shardings(ctx),
        shards=shards.count(loop, ctx.avals_in[0]) if loop.lanes else 1,
    )
    plan = (steer.plan or loop.site.plan) if device else None
    chosen = choosing.choose(loop, target, lambda names: plan and plan.lowering_for(occurrence, names), is_cpu=is_cpu)
    _log.info("%s at %s: %s, because %s", occurrence.key, loop.site.source, chosen.lowering, chosen.reason)
    if steer.recorder and (loop.lanes or not loop.is_inner_part):
        steer.recorder.choices.append((occurrence, chosen, target))
    lowering = _lowering(chosen.lowering, loop, target, is_cpu)

    def run(going: jax.Array, *operands: Any) -> list[Any]:
        with jax.named_scope(f"statefx.{loop.site.name or 'loop'}"):
            return arrays.conform_all(lowering(loop, going, operands), loop.result_avals())

    token = inside_lanes.set(occurrence.nested or bool(loop.lanes))
    try:
        with jax.disable_jit(False):
            return mlir.lower_fun(run)(ctx, *args)
    finally:
        inside_lanes.reset(token)


def _lowering(name: str, loop: Loop, target: choice.Target, is_cpu: bool) -> Lowering:
    if name == "loop":
        return _IN_TURN
    if name == "select":
        # Under an outer vmap a pass can have no live lane, and so no safe operands for a hazard.
        lowering = levels.nested(masked.to_the_end, serial.alone, vectorised=loop.hazard() is None)
        return lowering if target.shards is None and loop.hazard() is None else shards.each(lowering)
    device = target.constants() if target.constants else NOMINAL

    def gather(loop: Loop, going: jax.Array, operands: Sequence[Any]) -> list[Any]:
        schedule = pricing.schedule(pricing.prices(loop, device, is_cpu=is_cpu), loop.lane_count, device)
        return shrinking.in_stages(loop, going, operands, schedule=schedule)

    return shards.each(levels.nested(gather, serial.alone))


def _evaluate(*args: Any, **params: Any) -> list[Any]:
    """Outside `jit`, each call traces its body afresh. Bodies that are alike share one compiled loop."""
    with jax.disable_jit(False):
        return _compiled(structure.Alike(params))(*args)


@functools.lru_cache(maxsize=128)
def _compiled(params: structure.Alike) -> Callable[..., list[Any]]:
    return jax.jit(lambda *args: loop_p.bind(*args, **params.value))


def _for_checkify(**params: Any) -> Jaxpr:
    """One lane after another, since checkify cannot enter a batched `lax.while_loop`."""
    loop = Loop(**params)
    flags = loop.body.out_avals[0]
    for level in loop.lanes[::-1]:
        flags = arrays.with_lanes(flags, level.size, 0, level.mesh_axis)
    return compat.trace(lambda going, *operands: _IN_TURN(loop, going, operands), [flags, *loop.operand_avals()])


loop_p.def_impl(_evaluate)
# Not cached: the rule numbers each occurrence.
mlir.register_lowering(loop_p, _lower, cacheable=False)
compat_loops.register_checkify(loop_p, _for_checkify)
