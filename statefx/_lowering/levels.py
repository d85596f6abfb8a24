"""Reduces nested vmaps to the one level that the lane lowerings handle."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from statefx._cost.work import SPREADABLE
from statefx._ir import arrays, lanewise
from statefx._ir.conditional import Conditional, Level

Lowering = Callable[[Conditional, jax.Array, Sequence[Any]], list[Any]]


def nested(lowering: Lowering, one_lane: Lowering, *, vectorised: bool = False) -> Lowering:
    """Extends `lowering` to any levels. If `vectorised`, it is plain array code that `vmap` handles well."""

    def run(cond: Conditional, index: jax.Array, operands: Sequence[Any]) -> list[Any]:
        if not cond.lanes:
            return one_lane(cond, index, operands)
        if cond.lane_count == 0:
            return [arrays.zeros(aval) for aval in cond.result_avals()]
        if cond.lanes[0].size == 1:
            return _single(run, cond, index, operands)
        if len(cond.lanes) == 1:
            return lowering(cond, index, operands)
        if vectorised and not _sums_weights(cond):
            return _vmapped(run, cond, index, operands)
        if _can_merge(cond):
            return _merged(run, cond, index, operands)
        return (_vmapped if vectorised else _scanned)(run, cond, index, operands)

    return run


def _sums_weights(cond: Conditional) -> bool:
    summed = cond.lanes[0].out_mapped
    return any(lanewise.needed_lift(branch, lift, summed) for branch, lift in zip(cond.branches, cond.lifts))


def _can_merge(cond: Conditional) -> bool:
    outer, inner = cond.lanes[:2]
    partly = [a != b for a, b in zip(outer.in_mapped + outer.out_mapped, inner.in_mapped + inner.out_mapped)]
    avals = arrays.pick([*cond.in_avals, *cond.out_avals], partly)
    # Lanes that are split between devices can only lead a merged axis.
    return not inner.mesh_axis and all(arrays.nbytes(aval) <= SPREADABLE for aval in avals)


def _single(run: Lowering, cond: Conditional, index: jax.Array, operands: Sequence[Any]) -> list[Any]:
    level = cond.lanes[0]
    args = [x if axis is None else lax.squeeze(x, [axis]) for x, axis in zip(operands, level.in_axes)]
    outs = run(cond.replace(lanes=cond.lanes[1:]), index[0], args)
    return [x if axis is None else lax.expand_dims(x, [axis]) for x, axis in zip(outs, level.out_axes)]


def _vmapped(run: Lowering, cond: Conditional, index: jax.Array, operands: Sequence[Any]) -> list[Any]:
    level, rest = cond.lanes[0], cond.replace(lanes=cond.lanes[1:])
    each = jax.vmap(lambda i, *xs: run(rest, i, xs), (0, *level.in_axes), axis_name=lanewise.LANES)
    return [_leave(x, axis) for x, axis in zip(each(index, *operands), level.out_axes)]


def _scanned(run: Lowering, cond: Conditional, index: jax.Array, operands: Sequence[Any]) -> list[Any]:
    level, rest = cond.lanes[0], cond.replace(lanes=cond.lanes[1:])
    summed = [not mapped for mapped in level.out_mapped]

    def step(sums: list[Any], lane: Any) -> tuple[list[Any], list[Any]]:
        outs = run(rest, lane[0], arrays.place(lane[1], level.in_mapped, operands))
        return [a + b for a, b in zip(sums, arrays.pick(outs, summed))], arrays.pick(outs, level.out_mapped)

    rows = [jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, level.in_axes) if axis is not None]
    zeros = [arrays.zeros(aval) for aval in arrays.pick(rest.result_avals(), summed)]
    sums, stacks = map(iter, lax.scan(step, zeros, (index, rows)))
    return [next(sums) if axis is None else _leave(next(stacks), axis) for axis in level.out_axes]


def _merged(run: Lowering, cond: Conditional, index: jax.Array, operands: Sequence[Any]) -> list[Any]:
    outer, inner = cond.lanes[:2]
    count = outer.size * inner.size

    def flat(x: Any, a: int | None, b: int | None) -> Any:
        if a is None and b is None:
            return x
        x = lax.broadcast(x, (outer.size,)) if a is None else jnp.moveaxis(x, a, 0)
        x = jnp.moveaxis(lax.broadcast(x, (inner.size,)), 0, 1) if b is None else jnp.moveaxis(x, b + 1, 1)
        return x.reshape(count, *x.shape[2:])

    def unflat(x: Any, a: int | None, b: int | None) -> Any:
        if a is None and b is None:
            return x
        x = x.reshape(outer.size, inner.size, *x.shape[1:])
        return _leave(x.sum(1, dtype=x.dtype) if b is None else jnp.moveaxis(x, 1, b + 1), a)

    def axes(first: Sequence[int | None], second: Sequence[int | None]) -> tuple[int | None, ...]:
        return tuple(None if a is None and b is None else 0 for a, b in zip(first, second))

    level = Level(count, axes(outer.in_axes, inner.in_axes), axes(outer.out_axes, inner.out_axes), outer.mesh_axis)
    args = list(map(flat, operands, outer.in_axes, inner.in_axes))
    outs = run(cond.replace(lanes=(level, *cond.lanes[2:])), flat(index, 0, 0), args)
    return list(map(unflat, outs, outer.out_axes, inner.out_axes))


def _leave(x: jax.Array, axis: int | None) -> jax.Array:
    return x.sum(0, dtype=x.dtype) if axis is None else jnp.moveaxis(x, 0, axis)
