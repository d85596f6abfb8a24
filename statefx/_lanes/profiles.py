"""Prices the passes of a task."""

import weakref
from collections.abc import Hashable

import jax
import jax.numpy as jnp

from statefx._compat import jax_core
from statefx._compat.jax_core import Jaxpr
from statefx._cost import work
from statefx._cost.platforms import Platform
from statefx._cost.schedule import Profile
from statefx._cost.work import Work
from statefx._jaxpr import analysis, arrays
from statefx._lanes import buffers, passes, totals
from statefx._lanes.operation import Level

_known: weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, tuple[Work, Work, int, int]]] = weakref.WeakKeyDictionary()


def of(jaxpr: Jaxpr, level: Level, aliases: buffers.Aliases, platform: Platform) -> Profile:
    """Traces a pass over two lanes and one over four, so that `vmap` itself says what is shared."""
    platform = platform.uncached()
    known, key = _known.setdefault(jaxpr, {}), (*level.in_mapped, *level.out_mapped, *aliases)
    if key not in known:
        known[key] = _measure(jaxpr, level, aliases)
    few, more, moved, replaced = known[key]
    per_lane = max(more.seconds(platform) - few.seconds(platform), 0.0) / 2
    return Profile(
        fixed=max(few.seconds(platform) - 2 * per_lane, 0.0),
        per_lane=per_lane,
        fetching=Work(bytes=2 * moved).seconds(platform),
        merging=Work(bytes=2 * replaced).seconds(platform),
        has_shared_work=2 * few.flops - more.flops > platform.shared_work_flops,
    )


def _measure(jaxpr: Jaxpr, level: Level, aliases: buffers.Aliases) -> tuple[Work, Work, int, int]:
    in_axes = tuple(0 if mapped else None for mapped in level.in_mapped)
    out_axes = tuple(0 if mapped else None for mapped in level.out_mapped)
    task = passes.task(jaxpr, Level(level.size, in_axes, out_axes), aliases)
    if analysis.only_routes(jaxpr):
        return Work(), Work(), task.moved_bytes, task.replaced_bytes

    def on_all(live: jax.Array, *args: jax.Array) -> list[jax.Array]:
        operands, so_far = args[: len(in_axes)], iter(args[len(in_axes) :])
        outs: list[jax.Array | None] = []
        for is_mapped, alias in zip(level.out_mapped, aliases):
            if is_mapped:
                outs.append(None if alias is None else operands[alias])
            else:
                outs.append(next(so_far))
        return task.on_all(live, operands, outs)

    def work_for(count: int) -> Work:
        live = jax.core.ShapedArray((count,), jnp.dtype(bool))
        operands = [arrays.with_lanes(aval, count, axis) for aval, axis in zip(jaxpr.in_avals, in_axes)]
        so_far = [totals.accumulator(aval) for aval, axis in zip(jaxpr.out_avals, out_axes) if axis is None]
        traced = jax_core.trace(on_all, [live, *operands, *so_far])
        return work.of_jaxpr(jax_core.dce(traced, [True] * len(out_axes), keep=True)[0])

    return work_for(2), work_for(4), task.moved_bytes, task.replaced_bytes
