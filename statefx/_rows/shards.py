"""Lanes inside a `shard_map`, where each device has its share of them."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn, aval_of
from statefx._jaxpr import arrays, interpreter, jaxprs
from statefx._jaxpr.interpreter import Values
from statefx._rows import layouts
from statefx._rows.layouts import Layout, Place
from statefx._rows.steps import Step

MeshAxes = tuple[Hashable, ...]


@contextlib.contextmanager
def inside(eqn: Eqn) -> Iterator[None]:
    """Lets the body of a `shard_map` be traced again."""
    (body,) = jaxprs.children(eqn)
    with jax_core.surroundings(body.eqns[0]) if body.eqns else contextlib.nullcontext():
        yield


def _axes(spec: jax.P, dim: int) -> MeshAxes:
    return arrays.mesh_names(spec.partitions[dim]) if dim < len(spec.partitions) else ()


def keeps_lanes_whole(eqn: Eqn, step: Step) -> bool:
    """Whether the `shard_map` splits no dimension that holds lanes, as for a tensor-parallel layer."""
    pairs = zip([*eqn.params["in_specs"], *eqn.params["out_specs"]], [*step.ins, *step.outs])
    return not any(_axes(spec, place.dim) for spec, layout in pairs for place in layouts.places(layout or ()))


class Shares(NamedTuple):
    """How a `shard_map` divides the lanes. An axis with one lane for each device is no axis inside."""

    lanes: Sequence[int]
    axes: Sequence[MeshAxes]  # For each axis of the lanes, those of the mesh that split it.
    mesh: Any

    @classmethod
    def of(cls, eqn: Eqn, lanes: Sequence[int], result: int, layout: Layout) -> "Shares | None":
        """As it divides one of its results. None unless that gives each device a block of whole lanes."""
        spec, shape = eqn.params["out_specs"][result], aval_of(eqn.outvars[result]).shape
        axes = _splitting(spec, shape, layout)
        if axes is None or None in axes:
            return None
        shares = cls(lanes, [names or () for names in axes], eqn.params["mesh"])
        return shares if all(size % count == 0 for size, count in zip(lanes, shares.counts)) else None

    @property
    def counts(self) -> list[int]:
        return [math.prod(self.mesh.shape[name] for name in names) for names in self.axes]

    @property
    def kept(self) -> list[bool]:
        return [size != count for size, count in zip(self.lanes, self.counts)]

    @property
    def local_lanes(self) -> list[int]:
        return arrays.pick((size // count for size, count in zip(self.lanes, self.counts)), self.kept)

    def fits(self, spec: jax.P, shape: layouts.Shape, layout: Layout) -> bool:
        """Whether an array's lanes are divided in this way."""
        axes = _splitting(spec, shape, layout)
        sizes = all(place.extent == size for place, size in zip(layout, self.lanes) if isinstance(place, Place))
        return sizes and axes is not None and all(own in (None, names) for own, names in zip(axes, self.axes))

    def local(self, layout: Layout) -> Layout:
        shares = (each and each._replace(extent=each.extent // n) for each, n in zip(layout, self.counts))  # type: ignore[union-attr]
        return tuple(arrays.pick(shares, self.kept))

    def whole(self, local: Layout) -> Layout:
        """The layout outside, of an operand that is needed in this one inside. It holds only if it `fits`."""
        entries = arrays.place(local, self.kept, [None] * len(self.kept))
        return tuple(each and each._replace(extent=each.extent * n) for each, n in zip(entries, self.counts))

    def mapped(self, eqn: Eqn, body: Callable[..., Values], live: jax.Array, values: Values) -> Values:
        """The `shard_map` with another body, which first takes the device's share of `live`."""
        spec = jax.P(*(names or None for names in self.axes))
        if self.mesh.explicit_axes:
            automatic = set(self.mesh.axis_names) - set(self.mesh.explicit_axes)
            live = jax.reshard(live, jax.NamedSharding(self.mesh.abstract_mesh, arrays.spec_without(spec, automatic)))
        shared_out = eqn.replace(params=eqn.params | {"in_specs": (spec, *eqn.params["in_specs"])})
        with_live = lambda live, *args: body(live.reshape(self.local_lanes), *args)
        return interpreter.reopen(shared_out, [live, *values], lambda _: with_live)


def _splitting(spec: jax.P, shape: layouts.Shape, layout: Layout) -> list[MeshAxes | None] | None:
    """The mesh axes that split each axis of the lanes. None if they split another factor of its dimension."""
    is_first = lambda place: place.extent * place.stride == shape[place.dim]
    led = {place.dim for place in layouts.places(layout) if is_first(place)}
    if any(_axes(spec, place.dim) and place.dim not in led for place in layouts.places(layout)):
        return None
    return [(_axes(spec, x.dim) if is_first(x) else ()) if isinstance(x, Place) else None for x in layout]
