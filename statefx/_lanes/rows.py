"""Takes chosen lanes out of an array, and puts them back."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def take(x: jax.Array, lanes: jax.Array, axis: int) -> jax.Array:
    """These lanes of `x`, on the first axis."""
    if len(lanes) == 1:
        rows = lax.dynamic_slice_in_dim(x, lanes[0], 1, axis, allow_negative_indices=False)
    else:
        rows = x.at[(slice(None),) * axis + (lanes,)].get(**_indexing(x, "promise_in_bounds"))
    return jnp.moveaxis(rows, axis, 0)


def put(out: jax.Array, rows: jax.Array, lanes: jax.Array, axis: int) -> jax.Array:
    """The reverse of `take`. Of several lanes, one that is out of bounds is dropped."""
    rows = jnp.moveaxis(rows, 0, axis)
    if len(lanes) == 1:
        return lax.dynamic_update_slice_in_dim(out, rows, lanes[0], axis, allow_negative_indices=False)
    return out.at[(slice(None),) * axis + (lanes,)].set(rows, **_indexing(out, "drop"))


def _indexing(x: jax.Array, mode: str) -> dict[str, Any]:
    sharding = jax.typeof(x).sharding
    placed = {"out_sharding": sharding} if any(sharding.spec) else {}
    return {"mode": mode, "wrap_negative_indices": False, **placed}
