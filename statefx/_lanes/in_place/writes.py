"""A write as data: where in a buffer it goes, and what it puts there.

`buffer.at[i].set(row)` looks like a new buffer, and choosing between that and the old one rewrites all of it.
As data, the write can instead be sent out of bounds, where XLA drops it, or into one lane of a larger buffer.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn
from statefx._jaxpr import table
from statefx._jaxpr.table import Kind
from statefx._lanes.running import cross_lane
from statefx._mesh import casts


@dataclasses.dataclass(frozen=True)
class Write:
    """The arguments of a scatter, but for the buffer. An index that is out of bounds writes nothing."""

    indices: jax.Array  # The last axis holds one coordinate for each of `numbers.scatter_dims_to_operand_dims`.
    update: jax.Array
    numbers: lax.ScatterDimensionNumbers
    shape: tuple[int, ...]  # Of the buffer.
    # The scatter that it comes from, which says how the update meets the old value. None replaces it.
    origin: Eqn | None = None
    adds: bool = False

    def only_if(self, live: jax.Array) -> Self:
        beyond = jnp.array([self.shape[d] for d in self.numbers.scatter_dims_to_operand_dims], self.indices.dtype)
        return dataclasses.replace(
            self, indices=jnp.where(live, self.indices, jnp.broadcast_to(beyond, self.indices.shape))
        )

    def in_lane(self, lane: jax.Array, axis: int, lanes: int) -> Self:
        """The same write, to a buffer that holds `lanes` lanes along `axis`."""
        numbers = self.numbers._replace(
            inserted_window_dims=tuple(sorted((axis, *past(self.numbers.inserted_window_dims, axis)))),
            scatter_dims_to_operand_dims=(axis, *past(self.numbers.scatter_dims_to_operand_dims, axis)),
            operand_batching_dims=past(self.numbers.operand_batching_dims, axis),
        )
        shape = (*self.shape[:axis], lanes, *self.shape[axis:])
        return dataclasses.replace(self, indices=with_coordinate(lane, self.indices), numbers=numbers, shape=shape)

    def apply(self, buffer: jax.Array) -> jax.Array:
        numbers = self.numbers
        indices, dims = in_order(self.indices, numbers.scatter_dims_to_operand_dims, numbers.operand_batching_dims)
        ordered = dataclasses.replace(
            self, indices=indices, numbers=numbers._replace(scatter_dims_to_operand_dims=dims)
        )
        if jax_core.SLICES_MERGE_UNCLAMPED and indices.size == len(dims):  # See `slice_guard`.
            ordered = ordered._with_dropped_twin()
        return ordered._scatter(buffer)

    def _with_dropped_twin(self) -> Self:
        """The same write, as one of two. XLA then keeps it a scatter, and does not make dynamic slices of it."""
        indices = jnp.stack([self.indices, self.only_if(jnp.bool_(False)).indices])
        update = jnp.stack([self.update, self.update])
        return dataclasses.replace(self, indices=indices, update=update, numbers=_stacked(self.numbers))

    def _scatter(self, buffer: jax.Array) -> jax.Array:
        aval = jax.typeof(buffer)
        indices, update = casts.retype(self.indices, aval), casts.retype(self.update, aval)
        options: dict[str, Any] = {
            "indices_are_sorted": False,
            "unique_indices": False,
            "mode": lax.GatherScatterMode.FILL_OR_DROP,
        }
        if self.adds:  # The buffer may be wider than the one that the write was traced for.
            return lax.scatter_add(buffer, indices, update.astype(buffer.dtype), self.numbers, **options)
        if self.origin is None:
            return lax.scatter(buffer, indices, update, self.numbers, **options)
        params = self.origin.params | options | {"dimension_numbers": self.numbers}
        if "out_sharding" in params:  # Since JAX 0.12. It was that of one lane's buffer.
            params["out_sharding"] = None
        return self.origin.primitive.bind(buffer, indices, update, **params)

    def apply_for_all_lanes(self, buffer: jax.Array) -> jax.Array:
        """Inside a pass: one scatter of every lane's write, into a buffer that the lanes share."""
        numbers, shape, origin, adds = _stacked(self.numbers), self.shape, self.origin, self.adds

        def scatter(buffer: jax.Array, indices: jax.Array, update: jax.Array) -> jax.Array:
            return Write(indices, update, numbers, shape, origin, adds).apply(buffer)

        return cross_lane.combine(scatter, [buffer], [self.indices, self.update], jax.typeof(buffer))


def _stacked(numbers: lax.ScatterDimensionNumbers) -> lax.ScatterDimensionNumbers:
    """For several writes to one buffer, with their indices and updates stacked on a new first axis."""
    return numbers._replace(
        update_window_dims=past(numbers.update_window_dims, 0),
        scatter_indices_batching_dims=past(numbers.scatter_indices_batching_dims, 0),
    )


def of(eqn: Eqn, values: Sequence[jax.Array]) -> Write:
    """The write that an equation makes. `values` are its operands after the buffer."""
    shape = jax_core.aval_of(eqn.invars[0]).shape
    if table.kind(eqn) is Kind.UPDATE_SLICE:
        return _of_slice(shape, *values)
    indices, update = widened(values[0]), values[1]
    numbers = eqn.params["dimension_numbers"]
    if not numbers.scatter_dims_to_operand_dims:  # It covers the buffer, and needs a coordinate to be dropped by.
        first = next(d for d in range(len(shape)) if d not in numbers.operand_batching_dims)
        indices, numbers = with_coordinate(0, indices), numbers._replace(scatter_dims_to_operand_dims=(first,))
    write = Write(indices, update, numbers, shape, eqn, adds=table.kind(eqn) is Kind.SCATTER_ADD)
    return _clamped(write) if eqn.params["mode"] == lax.GatherScatterMode.CLIP else write


def _of_slice(shape: tuple[int, ...], update: jax.Array, *starts: Any) -> Write:
    dims = tuple(d for d, size in enumerate(shape) if update.shape[d] != size) or (0,)
    indices = jnp.stack([widened(starts[d]) for d in dims])
    numbers = lax.ScatterDimensionNumbers(tuple(range(len(shape))), (), dims)
    return _clamped(Write(indices, update, numbers, shape))


def _clamped(write: Write) -> Write:
    """Moves a window that sticks out of the buffer back in, as `dynamic_update_slice` does."""
    numbers = write.numbers
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    spanned = [d for d in range(len(write.shape)) if d not in single]
    window = {d: write.update.shape[u] for d, u in zip(spanned, numbers.update_window_dims)}
    last = [write.shape[d] - window.get(d, 1) for d in numbers.scatter_dims_to_operand_dims]
    highest = jnp.broadcast_to(jnp.array(last, write.indices.dtype), write.indices.shape)
    return dataclasses.replace(write, indices=jnp.clip(write.indices, 0, highest))


def widened(index: Any) -> jax.Array:
    """An index in a type that can also count the lanes, or point past the buffer."""
    index = jnp.asarray(index)
    return index.astype(jnp.int32) if index.dtype.itemsize < 4 else index


def with_coordinate(first: Any, indices: jax.Array) -> jax.Array:
    column = jnp.broadcast_to(jnp.asarray(first).astype(indices.dtype), (*indices.shape[:-1], 1))
    return jnp.concatenate([column, indices], axis=-1)


def in_order(indices: jax.Array, dims: Sequence[int], batching: Sequence[int]) -> tuple[jax.Array, tuple[int, ...]]:
    """The same coordinates for the leading axes in order, with zeros for those that had none.

    XLA brings the indexed axes to the front, in the order of their coordinates. That would transpose the whole buffer.
    """
    ordered = tuple(d for d in range(max(dims) + 1) if d not in batching)
    if ordered == tuple(dims):
        return indices, ordered
    columns = {d: indices[..., i] for i, d in enumerate(dims)}
    return jnp.stack([columns.get(d, jnp.zeros_like(indices[..., 0])) for d in ordered], axis=-1), ordered


def past(dims: Sequence[int], axis: int) -> tuple[int, ...]:
    """Where dimensions lie once a new one is put at `axis`."""
    return tuple(d + (d >= axis) for d in dims)
