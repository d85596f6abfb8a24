"""Runs code for one lane over a batch, by nested `vmap`s.

`vmap` removes a dimension, where a part keeps it at size 1. So a lane's value has two forms: *bare*, as `vmap` hands it
out, and as a part takes it. `for_part` and `bare` convert, and belong inside a branch, where they copy nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from statefx._compat.jax_core import Aval
from statefx._jaxpr import arrays
from statefx._jaxpr.interpreter import Values
from statefx._rows import layouts
from statefx._rows.layouts import Layout, Place
from statefx._rows.parts import Part, Rows


def each_lane(
    fun: Callable[[jax.Array, Values], Values],
    index: jax.Array,
    inputs: Sequence[tuple[Any, Layout]],
    parts: Sequence[Part],
) -> Values:
    """`fun(a lane's index, its bare inputs)` for all lanes, which have the shape of `index` and lead each result.

    `parts` are those that `fun` runs.
    """
    lanes, is_own = jnp.shape(index), [bool(layouts.places(layout)) for _, layout in inputs]
    own = [_factored(jnp.asarray(x), layout, lanes) for x, layout in arrays.pick(inputs, is_own)]
    index, *values = _sharded_alike([(jnp.asarray(index), list(range(len(lanes)))), *own], parts)

    def run(index: jax.Array, values: Values) -> Values:
        return fun(index, arrays.place(values, is_own, (x for x, _ in inputs)))

    for axis in reversed(range(len(lanes))):
        run = jax.vmap(run, (0, [_axis_within(dims, axis) for _, dims in own]))
    return run(index, values)


def run_bare(part: Part, values: Sequence[Any]) -> Values:
    """The outputs of a part, from its inputs, all bare. One that is only handed on stays the very same value."""
    given = {rows.key: x for rows, x in zip(part.inputs, values)}
    outs = part(*map(for_part, values, part.inputs))
    return [given[rows.key] if rows.key in given else bare(x, rows) for x, rows in zip(outs, part.outputs)]


def own_part(x: jax.Array, layout: Layout, positions: Sequence[jax.Array]) -> jax.Array:
    """The bare part of an array that a lane holds whole, given the lane's position along each axis."""
    shape, dims = _factors(x.shape, layout)
    own = [(dim, at + place.start) for dim, at, place in zip(dims, positions, layout) if isinstance(place, Place)]
    x = x.reshape(shape)
    for dim, at in sorted(own, key=lambda each: each[0] or 0, reverse=True):
        x = arrays.row(x, at, dim or 0)
    return x


def for_part(x: Any, rows: Rows) -> Any:
    if not layouts.places(rows.layout):
        return x
    aval = layouts.lane_aval(rows.aval, rows.layout)
    dims = sorted({place.dim for place in layouts.places(rows.layout)})
    if jnp.ndim(x) + len(dims) == aval.ndim and all(aval.shape[d] == 1 for d in dims):
        return lax.expand_dims(x, dims)
    return _reshaped(x, aval)


def bare(x: Any, rows: Rows) -> Any:
    x = arrays.conform(x, layouts.lane_aval(rows.aval, rows.layout))
    shape, dims = _factors(rows.aval.shape, rows.layout)
    lane_dims = sorted({place.dim for place in layouts.places(rows.layout)})
    if all(x.shape[d] == 1 for d in lane_dims):
        return lax.squeeze(x, lane_dims)
    return x.reshape([size for d, size in enumerate(shape) if d not in dims])


def as_batch(x: jax.Array, rows: Rows) -> jax.Array:
    """A result of `each_lane` in the shape of a value of the jaxpr. Positions that are no lane's get zeros."""
    shape, dims = _factors(rows.aval.shape, rows.layout)
    x = jnp.moveaxis(x, range(len(dims)), dims)  # type: ignore[arg-type]
    if x.shape != tuple(shape):
        starts = {dim: place.start for dim, place in zip(dims, layouts.places(rows.layout))}
        padding = [(start := starts.get(d, 0), size - x.shape[d] - start, 0) for d, size in enumerate(shape)]
        x = lax.pad(x, jnp.zeros((), x.dtype), padding)
    return arrays.conform(x if x.shape == rows.aval.shape else _reshaped(x, rows.aval), rows.aval)


def _reshaped(x: jax.Array, aval: Aval) -> jax.Array:
    return lax.reshape(x, aval.shape, out_sharding=aval.sharding if any(aval.sharding.spec.partitions) else None)


def _factors(shape: layouts.Shape, layout: Layout) -> tuple[list[Any], list[int | None]]:
    """A shape in which each axis of the lanes is a dimension of its own, and which that is.

    For `[B * T, D]` with both axes in its first dimension, that is `[B, T, D]` and `[0, 1]`.
    """
    sizes: list[Any] = []
    dims: list[int | None] = [None] * len(layout)
    for d, size in enumerate(shape):
        here = [(axis, place) for axis, place in enumerate(layout) if isinstance(place, Place) and place.dim == d]
        for axis, place in sorted(here, key=functools.cmp_to_key(_outermost_first)):
            if size != place.extent * place.stride:
                sizes.append(size // (place.extent * place.stride))
            dims[axis], size = len(sizes), place.stride
            sizes.append(place.extent)
        sizes += [size] * (not here or size != 1)
    return sizes, dims


def _outermost_first(a: tuple[int, Place], b: tuple[int, Place]) -> int:
    """By division, since symbolic sizes have no order."""
    return -1 if a[1].stride % (b[1].extent * b[1].stride) == 0 else 1


def _factored(x: jax.Array, layout: Layout, lanes: Sequence[int]) -> tuple[jax.Array, list[int | None]]:
    shape, dims = _factors(x.shape, layout)
    x = x if x.shape == tuple(shape) else x.reshape(shape)
    for place, dim, size in zip(layout, dims, lanes):
        if isinstance(place, Place) and dim is not None and place.extent != size:
            x = lax.slice_in_dim(x, place.start, place.start + size, axis=dim)
    return x, dims


def _axis_within(dims: Sequence[int | None], axis: int) -> int | None:
    """Where an axis of the lanes lies, once the `vmap`s over the earlier ones have removed theirs."""
    dim = dims[axis]
    return None if dim is None else dim - sum(other is not None and other < dim for other in dims[:axis])


def _sharded_alike(values: Sequence[tuple[jax.Array, list[int | None]]], parts: Sequence[Part]) -> Values:
    """`vmap` takes only values whose mapped dimensions are split over the same explicit mesh axes.

    An axis that also splits what a lane computes, as a tensor axis does in sequence parallelism, is left to that.
    """
    seen = [(jax.typeof(x), dims) for x, dims in values]
    if not any(aval.sharding.mesh.explicit_axes for aval, _ in seen):
        return [x for x, _ in values]
    computed = [rows for part in parts for rows in part.values() if layouts.places(rows.layout)]
    seen += [(rows.aval, [getattr(entry, "dim", None) for entry in rows.layout]) for rows in computed]
    entries_of = lambda aval: aval.sharding.spec.partitions
    rest = (entry for aval, dims in seen for d, entry in enumerate(entries_of(aval)) if d not in dims)
    taken = {name for entry in rest for name in arrays.mesh_names(entry)}
    chosen = []
    for axis in range(len(values[0][1])):
        options = (entries_of(aval)[dim] for aval, dims in seen if (dim := dims[axis]) is not None)
        chosen.append(next(filter(None, (arrays.entry_without(entry, taken) for entry in options)), None))
        taken.update(arrays.mesh_names(chosen[-1]))
    mesh = next(aval.sharding.mesh for aval, _ in seen if aval.sharding.mesh.explicit_axes)

    def resharded(x: jax.Array, dims: list[int | None]) -> jax.Array:
        spec = jax.typeof(x).sharding.spec
        entries = [chosen[dims.index(d)] if d in dims else entry for d, entry in enumerate(spec.partitions)]
        is_same = tuple(entries) == tuple(spec.partitions)
        return x if is_same else jax.reshard(x, jax.NamedSharding(mesh, spec.update(partitions=entries)))

    return [resharded(x, dims) for x, dims in values]
