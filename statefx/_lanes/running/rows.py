"""Takes chosen lanes out of an array, and puts them back."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from statefx._jaxpr import arrays


def take(x: jax.Array, lanes: jax.Array, axis: int) -> jax.Array:
    """These lanes of `x`, on the first axis."""
    if len(lanes) == 1:
        return jnp.moveaxis(lax.dynamic_slice_in_dim(x, lanes[0], 1, axis, allow_negative_indices=False), axis, 0)
    if _is_sharded(x):
        return jnp.moveaxis(x.at[(slice(None),) * axis + (lanes,)].get(**_indexing(x, "promise_in_bounds")), axis, 0)
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim)), (axis,), tuple(range(axis + 1)))
    sizes = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return lax.gather(x, _from_first_axis(lanes, axis), numbers, sizes, mode="promise_in_bounds")


def put(out: jax.Array, rows: jax.Array, lanes: jax.Array, axis: int) -> jax.Array:
    """The reverse of `take`. The lanes must be distinct. Of several, one that is out of bounds is dropped."""
    if len(lanes) == 1:
        row = jnp.moveaxis(rows, 0, axis)
        return arrays.with_rows(out, row, lanes[0], axis)
    if _is_sharded(out):
        at = out.at[(slice(None),) * axis + (lanes,)]
        return at.set(jnp.moveaxis(rows, 0, axis), unique_indices=True, **_indexing(out, "drop"))
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, out.ndim)), (axis,), tuple(range(axis + 1)))
    # Without the promise of unique indices, --xla_gpu_deterministic_ops would sort them.
    return lax.scatter(out, _from_first_axis(lanes, axis), rows, numbers, mode="drop", unique_indices=True)


def or_dropped(live: jax.Array, lanes: jax.Array, count: int) -> jax.Array:
    """The `live` lanes, and for the others distinct places past all `count` lanes."""
    return jnp.where(live, lanes, count + lax.iota(jnp.int32, len(lanes)))


def _from_first_axis(lanes: jax.Array, axis: int) -> jax.Array:
    """Coordinates on all axes up to the lanes'. XLA would transpose the array to bring indexed axes to the front."""
    return jnp.stack([*[jnp.zeros_like(lanes)] * axis, lanes], axis=-1)


def _is_sharded(x: jax.Array) -> bool:
    return any(jax.typeof(x).sharding.spec)


def _indexing(x: jax.Array, mode: str) -> dict[str, Any]:
    placed = {"out_sharding": jax.typeof(x).sharding} if _is_sharded(x) else {}
    return {"mode": mode, "wrap_negative_indices": False, **placed}
