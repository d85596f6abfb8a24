"""Small operations on arrays and their types that hold for keys, shardings and `shard_map` too."""

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import AbstractValue
from jax.extend import core
from jax.interpreters import ad

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval

T = TypeVar("T")


def pick(items: Iterable[T], mask: Iterable[Any]) -> list[T]:
    return [item for item, keep in zip(items, mask, strict=True) if keep]


def place(chosen: Iterable[Any], mask: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    """`others`, with the next of `chosen` wherever `mask` is true."""
    rest = iter(chosen)
    return [next(rest) if take else other for take, other in zip(mask, others, strict=True)]


def positions(mask: Iterable[Any]) -> list[int]:
    return [i for i, flag in enumerate(mask) if flag]


def size(aval: AbstractValue) -> int:
    """The number of elements; a symbolic dimension counts as one."""
    return math.prod(d for d in getattr(aval, "shape", ()) if isinstance(d, int))


def nbytes(aval: AbstractValue) -> int:
    return size(aval) * _itemsize(aval)


def _itemsize(aval: AbstractValue) -> int:
    """0 for a token, and for a dtype with no size, such as that of a kernel's semaphore."""
    return getattr(getattr(aval, "dtype", None), "itemsize", 0)


def local_size(aval: AbstractValue) -> int:
    """The elements on one device, as far as the type tells."""
    sharding = getattr(aval, "sharding", None)
    names = [] if sharding is None else [name for entry in sharding.spec for name in mesh_names(entry)]
    return size(aval) // math.prod(sharding.mesh.shape[name] for name in names if sharding)


def local_shape(aval: Aval) -> tuple[int, ...]:
    """The shape on one device, as far as the type tells."""
    mesh, spec = aval.sharding.mesh, aval.sharding.spec
    return tuple(size // math.prod(mesh.shape[n] for n in mesh_names(entry)) for size, entry in zip(aval.shape, spec))


def local_nbytes(aval: AbstractValue) -> int:
    return local_size(aval) * _itemsize(aval)


def mesh_names(entry: Any) -> tuple[Any, ...]:
    """The mesh axes in one entry of a PartitionSpec."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def entry_without(entry: Any, axes: Collection[Hashable]) -> Any:
    """An entry of a PartitionSpec, less some mesh axes."""
    if entry is jax.P.UNCONSTRAINED or not any(name in axes for name in mesh_names(entry)):
        return entry
    return tuple(name for name in mesh_names(entry) if name not in axes) or None


def spec_without(spec: jax.P, axes: Collection[Hashable]) -> jax.P:
    return spec.update(partitions=[entry_without(entry, axes) for entry in spec])


def with_shape(aval: Aval, shape: Sequence[Any], entries: Sequence[Any]) -> Aval:
    """The type with another shape, whose leading dimensions are split as these entries of a PartitionSpec say."""
    spec = aval.sharding.spec.update(partitions=[*entries, *[None] * (len(shape) - len(entries))])
    return aval.update(shape=tuple(shape), sharding=aval.sharding.update(spec=spec))


def without_axes(aval: Aval, axes: Collection[Hashable]) -> Aval:
    """The type of a value that is not split over these axes."""
    if not isinstance(aval, jax.core.ShapedArray) or not any(aval.sharding.spec):
        return aval
    return aval.update(sharding=aval.sharding.update(spec=spec_without(aval.sharding.spec, axes)))


def is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_inexact(aval: AbstractValue) -> bool:
    return hasattr(aval, "dtype") and jax.dtypes.issubdtype(aval.dtype, jnp.inexact)


def zeros(aval: Aval) -> jax.Array:
    if is_key(aval):
        return conform(jnp.zeros(aval.shape, aval.dtype), aval)
    return conform(ad.zeros_like_aval(aval), aval)


def with_lanes(aval: Aval, count: int, axis: int | None = 0, mesh_axis: Any = None, mesh: Any = None) -> Aval:
    """An axis splits only one dimension. So if `mesh_axis` splits the lanes, it no longer splits one lane's value."""
    if axis is None:
        return aval
    if mesh_axis:
        aval = without_axes(aval, mesh_names(mesh_axis))
        if aval.sharding.mesh.empty:  # As for a Python number.
            aval = aval.update(sharding=aval.sharding.update(mesh=mesh))
    return cast(Aval, core.unmapped_aval(count, axis, aval, mesh_axis))


def vary(x: Any, axes: frozenset[Any]) -> Any:
    missing = axes - jax_core.varying(jax.typeof(x))
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def with_dtype(x: Any, aval: Aval) -> Any:
    """`x` with the dtype and weakness of `aval`."""
    have = jax.typeof(x)
    # Running a jaxpr gives its weak literals as Python numbers.
    if (have.dtype, have.weak_type) != (aval.dtype, aval.weak_type) or isinstance(x, int | float | complex):
        return jax_core.with_weak_type(x, aval.dtype, aval.weak_type)
    return x


def conform(x: Any, aval: Aval) -> Any:
    """`x`, of the right shape already, with the dtype, weakness and placement of `aval`."""
    x = with_dtype(x, aval)
    if jax.typeof(x).sharding.spec != aval.sharding.spec:
        x = jax.reshard(x, aval.sharding if not aval.sharding.mesh.empty else aval.sharding.spec)
    return vary(in_memory_of(aval, x), jax_core.varying(aval))


def with_window(buffer: Any, window: Any, starts: Sequence[Any]) -> jax.Array:
    """`dynamic_update_slice`. JAX refuses that if one of the two, such as a constant, is typed with no mesh."""
    shardings = [jax.typeof(x).sharding for x in (buffer, window)]
    if meshes := [each.mesh for each in shardings if each.mesh.explicit_axes]:
        on_mesh = jax.NamedSharding(meshes[0], jax.P())
        buffer, window = (
            jax.reshard(x, on_mesh) if own.mesh.empty else x for x, own in zip((buffer, window), shardings)
        )
    return lax.dynamic_update_slice(buffer, window, starts, allow_negative_indices=False)


def with_rows(buffer: Any, rows: Any, start: Any, axis: int) -> jax.Array:
    zero = np.zeros((), jnp.result_type(start))
    return with_window(buffer, rows, [start if d == axis else zero for d in range(jnp.ndim(buffer))])


def with_row(buffer: Any, row: Any, index: Any, axis: int) -> jax.Array:
    return with_rows(buffer, lax.expand_dims(row, [axis]), index, axis)


def row(rows: jax.Array, index: jax.Array, axis: int = 0) -> jax.Array:
    return lax.dynamic_index_in_dim(rows, index, axis, keepdims=False, allow_negative_indices=False)


def in_memory_of(aval: Aval, x: Any) -> Any:
    """`x` in the memory, the host's or the device's, that a type names."""
    return x if jax.typeof(x).memory_space == aval.memory_space else jax.device_put(x, aval.memory_space)


def spread(mask: jax.Array, like: Any, axis: int = 0) -> jax.Array:
    """A scalar, or a vector along `axis`, broadcast to the shape and sharding of `like`."""
    sharding = jax.typeof(like).sharding
    placed = sharding if any(sharding.spec) else None
    return lax.broadcast_in_dim(mask, like.shape, (axis,)[: mask.ndim], out_sharding=placed)


def where(mask: jax.Array, a: Any, b: Any, axis: int = 0) -> jax.Array:
    return lax.select(in_memory_of(jax.typeof(a), spread(mask, a, axis)), a, b)


def conform_all(values: Sequence[Any], avals: Sequence[Aval]) -> list[Any]:
    return [conform(x, aval) for x, aval in zip(values, avals, strict=True)]
