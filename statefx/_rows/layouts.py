"""Where the lanes lie in an array.

With lanes of shape `[B, T]`, these arrays have these layouts:

    x[B, T, D]               (Place(0, B), Place(1, T))
    x.reshape(B * T, D)      (Place(0, B, stride=T), Place(0, T))
    positions[T, D]          (None, Place(0, T))
    w[D, F]                  (None, None)

One lane's part of an array keeps all of its dimensions: that of `x` has shape `[1, 1, D]`.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from statefx._compat.jax_core import Aval

Shape: TypeAlias = Sequence[Any]  # Integers, or the symbolic sizes of an export.


class Place(NamedTuple):
    """One axis of the lanes, as a factor of a dimension. Lane `i` is at position `start + i` of that factor."""

    dim: int
    extent: int  # The size of the factor. It exceeds the number of lanes if the array is sliced later, as in x[:, 1:].
    stride: int = 1  # The product of the dimension's later factors.
    start: int = 0


class Mark(enum.Enum):
    SUM = enum.auto()  # In place of a `Place`: the array is a sum along that axis, and each lane has one term of it.
    WHOLE = enum.auto()  # In place of a layout: the array is needed on all lanes, by code that runs on the batch.


SUM: Literal[Mark.SUM] = Mark.SUM
WHOLE: Literal[Mark.WHOLE] = Mark.WHOLE

# An entry for each axis of the lanes. None if the lanes along that axis share the array.
Layout: TypeAlias = tuple[Place | Literal[Mark.SUM] | None, ...]
# How much of an array must be right. None if no part of it must.
Need: TypeAlias = Layout | Literal[Mark.WHOLE] | None


def places(layout: Layout) -> list[Place]:
    return [entry for entry in layout if isinstance(entry, Place)]


def is_shared(layout: Layout) -> bool:
    return all(entry is None for entry in layout)


def is_full(layout: Layout) -> bool:
    """Whether each lane has a part of its own."""
    return len(places(layout)) == len(layout)


def joined(a: Need, b: Need) -> Need:
    """What serves two readers of one array."""
    return b if a is None else a if b is None or a == b else WHOLE


def lane_shape(shape: Shape, layout: Layout) -> tuple[Any, ...]:
    sizes = list(shape)
    for place in places(layout):
        sizes[place.dim] = 1 if sizes[place.dim] == place.extent else sizes[place.dim] // place.extent
    return tuple(sizes)


def lane_sharding(sharding: Any, layout: Layout) -> Any:
    """A `NamedSharding` that no longer splits the dimensions of the lanes. Whoever runs the lanes splits those."""
    dims = {place.dim for place in places(layout)}
    entries = [None if d in dims else entry for d, entry in enumerate(sharding.spec.partitions)]
    return sharding.update(spec=sharding.spec.update(partitions=entries))


def lane_aval(aval: Aval, layout: Layout) -> Aval:
    if not places(layout):
        return aval
    return aval.update(shape=lane_shape(aval.shape, layout), sharding=lane_sharding(aval.sharding, layout))


def reshaped(place: Place, shape: Shape, other: Shape) -> Place | None:
    """The place in a reshaped array. None if the factor is spread over two of its dimensions.

    From `[B, T, D]` to `[B * T, D]`, `Place(0, B)` becomes `Place(0, B, stride=T)`: its elements are `T * D` apart.
    """
    stride = place.stride * math.prod(shape[place.dim + 1 :])
    for dim, size in enumerate(other):
        later = math.prod(other[dim + 1 :])
        if 0 not in (later, place.extent) and stride % later == 0 and (size * later) % (stride * place.extent) == 0:
            return place._replace(dim=dim, stride=stride // later)
    return None


def with_dims(layout: Layout, dims: Sequence[int]) -> Layout:
    """The layout once the array has gained these dimensions, which are counted in the new array."""

    def moved(place: Place) -> Place:
        kept = [d for d in range(place.dim + len(dims) + 1) if d not in dims]
        return place._replace(dim=kept[place.dim])

    return tuple(moved(entry) if isinstance(entry, Place) else entry for entry in layout)


def without_dims(layout: Layout, dims: Sequence[int]) -> Layout:
    """The layout once the array has lost these dimensions, and with them any lanes that lay there."""

    def moved(place: Place) -> Place | None:
        return None if place.dim in dims else place._replace(dim=place.dim - sum(d < place.dim for d in dims))

    return tuple(moved(entry) if isinstance(entry, Place) else entry for entry in layout)
