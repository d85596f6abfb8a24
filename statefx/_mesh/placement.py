"""Where the lanes and the operands of one site lie on a mesh."""

import dataclasses
import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from statefx._compat import jax_lowering
from statefx._compat.jax_core import Aval
from statefx._hlo import shardings
from statefx._hlo.shardings import Stated
from statefx._jaxpr import arrays
from statefx._mesh import automatic_axes

MeshAxes = tuple[Hashable, ...]


@dataclasses.dataclass(frozen=True)
class Placement:
    """Inside a `shard_map` a site sees one device's share, so manual axes split none of its lanes."""

    mesh: Any = None  # An `AbstractMesh`.
    level_axes: tuple[MeshAxes, ...] = ()  # For each `vmap`, the explicit and automatic axes that split its lanes.
    automatic_axes: MeshAxes = ()  # Those over which the compiler, after lowering, decides how values are split.
    manual_axes: MeshAxes = ()  # Those of the `shard_map`s that the site lies in.
    expert_axes: MeshAxes = ()  # The explicit and automatic axes along which each device keeps its own experts.
    whole_axes: MeshAxes = ()  # Those along which every device gets all operands whole, and repeats the work.
    in_step: MeshAxes = ()  # Those along which devices agree on every count that steers them. See `_lanes/paths.py`.
    obstacle: str | None = None  # Why devices cannot each pick among their own lanes.

    @property
    def lane_axes(self) -> MeshAxes:
        return tuple(axis for axes in self.level_axes for axis in axes)

    @property
    def lane_devices(self) -> int:
        return self.devices(self.lane_axes)

    @property
    def own_axes(self) -> MeshAxes:
        """The axes of the site's own `shard_map`, if it needs one."""
        split = tuple(dict.fromkeys((*self.lane_axes, *self.expert_axes)))
        return (*split, *self.whole_axes) if split or self.devices(self.whole_axes) > 1 else ()

    def devices(self, axes: Iterable[Hashable]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def without(self, axes: Collection[Hashable]) -> "Placement":
        """With the lanes not split over these axes. Over automatic ones, that leaves them to the compiler."""
        kept = tuple(tuple(axis for axis in own if axis not in axes) for own in self.level_axes)
        return dataclasses.replace(self, level_axes=kept)

    def mesh_within(self, manual: Collection[Hashable]) -> Any:
        """The mesh inside a `shard_map` over these axes."""
        return self.mesh.update_axis_types(dict.fromkeys(manual, jax.sharding.AxisType.Manual)) if manual else self.mesh


class _Arguments(list[Stated]):
    """What the module that is being lowered states of its arguments."""


def of(ctx: mlir.LoweringRuleContext, explicit: Sequence[Any]) -> Placement:
    """`explicit` has the entry of a PartitionSpec for each `vmap`. Automatic axes are taken to split no lanes."""
    avals, manual = jax_lowering.operand_avals(ctx), jax_lowering.manual_axes(ctx)
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)]
    mesh = next((each for each in meshes if not each.empty), None)
    if mesh is None and jax_lowering.device_count(ctx) > 1:  # Only `jit` was given the shardings.
        named = next((each.mesh for each in _arguments(ctx) if each.mesh), ())
        names, sizes = zip(*named or [("devices", jax_lowering.device_count(ctx))])
        mesh = jax.sharding.AbstractMesh(sizes, names, axis_types=(jax.sharding.AxisType.Auto,) * len(names))
    automatic = () if mesh is None else (axis for axis in mesh.auto_axes if mesh.shape[axis] > 1 and axis not in manual)
    return Placement(
        mesh,
        level_axes=tuple(map(arrays.mesh_names, explicit)),
        automatic_axes=tuple(automatic),
        manual_axes=tuple(sorted(manual, key=str)),
    )


def with_automatic_lanes(
    known: Placement, ctx: mlir.LoweringRuleContext, args: Sequence[ir.Value], is_own: Sequence[bool]
) -> Placement:
    """Adds the automatic axes that seem to split the lanes. `args` are the index and the operands."""
    shapes = [arrays.local_shape(aval) for aval in jax_lowering.operand_avals(ctx)]
    stated = _stated(known, ctx, arrays.pick(args, is_own))
    sizes = {axis: known.mesh.shape[axis] for axis in known.automatic_axes}
    own, shared = arrays.pick(shapes, is_own), arrays.pick(shapes, (not flag for flag in is_own))
    found = automatic_axes.of_lanes(shapes[0], own, shared, stated, sizes) if stated else None  # type: ignore[arg-type]
    if found is None:
        return dataclasses.replace(
            known, obstacle="no argument or sharding constraint shows which devices have the lanes"
        )
    return dataclasses.replace(known, level_axes=tuple(a + b for a, b in zip(known.level_axes, found)))


def automatic_axes_of_weight(
    known: Placement, ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], aval: Aval
) -> list[MeshAxes]:
    """For each dimension of a weight among `values`, the automatic axes that seem to split it."""
    shape = arrays.local_shape(aval)
    # It may be one layer of a stack.
    found = (each.axes[-len(shape) :] for each in _stated(known, ctx, values) if each.shape[-len(shape) :] == shape)
    return [tuple(a for a in axes if a in known.automatic_axes) for axes in next(found, [()] * len(shape))]


def _stated(known: Placement, ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value]) -> list[Stated]:
    """The constraints that lead to these values, and then the arguments."""
    # Shapes are compared as one device of the other axes has them. A constraint in a `shard_map` is in those terms.
    others = [axis for axis in known.mesh.axis_names if axis not in known.automatic_axes]
    return [
        each._replace(shape=_share_of(each, known, others)) for each in (*shardings.behind(values), *_arguments(ctx))
    ]


def _share_of(array: Stated, known: Placement, axes: Sequence[Hashable]) -> tuple[int, ...]:
    return tuple(size // known.devices(a for a in own if a in axes) for size, own in zip(array.shape, array.axes))


def _arguments(ctx: mlir.LoweringRuleContext) -> list[Stated]:
    arguments = jax_lowering.of_module(ctx, _Arguments)
    if not arguments:
        arguments += shardings.of_arguments(ctx.module_context.module)
    return arguments
