"""Lowering for a batched index that runs each branch over all lanes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from statefx._cond import lanewise, scalar
from statefx._cond.conditional import Conditional
from statefx._jaxpr import arrays


def select(cond: Conditional, index: jax.Array, operands: Sequence[Any]) -> list[Any]:
    outs = whole_pass(cond, 0, scalar.takes(index, 0), operands)
    for b in range(1, len(cond.branches)):
        live = scalar.takes(index, b)
        outs = merge(cond, live, whole_pass(cond, b, live, operands), outs)
    return outs


def whole_pass(cond: Conditional, b: int, live: jax.Array, operands: Sequence[Any]) -> list[Any]:
    """Branch `b` on every lane, whether it takes the branch or not."""
    (level,) = cond.lanes
    lift = lanewise.needed_lift(cond.branches[b], cond.lifts[b], level.out_mapped)
    args = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, level.in_axes)]
    if lift:
        lanes = jnp.arange(level.size, dtype=jnp.int32)
        first = lanes == jnp.where(live, lanes, level.size).min()
        args = [_fill_from(first, live, x) if mapped else x for x, mapped in zip(args, level.in_mapped)]
    outs = lanewise.over_lanes(cond.branches[b], lift, level.in_mapped, level.out_mapped)(live, *args)
    if lift:
        # With no live lane there was nothing to copy, and the sums mean nothing.
        outs = [x if mapped else lanewise.masked(live.any(), x) for x, mapped in zip(outs, level.out_mapped)]
    return lanes_back(cond, outs)


def lanes_back(cond: Conditional, outs: Sequence[Any]) -> list[Any]:
    """Outputs with their lanes first, as the conditional returns them."""
    (level,) = cond.lanes
    outs = [x if axis is None else jnp.moveaxis(x, 0, axis) for x, axis in zip(outs, level.out_axes)]
    return arrays.conform_all(outs, cond.result_avals())


def merge(cond: Conditional, live: jax.Array, new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    (level,) = cond.lanes
    return [x + y if axis is None else arrays.where(live, x, y, axis) for x, y, axis in zip(new, old, level.out_axes)]


def _fill_from(first: jax.Array, live: jax.Array, x: jax.Array) -> jax.Array:
    if arrays.is_key(x):
        return jax.random.wrap_key_data(_fill_from(first, live, jax.random.key_data(x)), impl=jax.random.key_impl(x))
    # A reduction, since indexing lanes that are split between devices would gather them all.
    donor = lanewise.masked(first, x).sum(0, dtype=x.dtype)
    return arrays.where(live, x, arrays.conform(lax.broadcast(donor, x.shape[:1]), jax.typeof(x)))
