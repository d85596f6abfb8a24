"""Keeps all devices on one path through any code that the compiler partitions.

Each device has its own number of live lanes, and so of passes. If a mesh axis is left to the compiler, as that of
tensor parallelism is, it may put a collective into any equation of a pass. A collective permute waits for every device
of the program, so one that makes fewer passes than another would hang the step. A site runs in one of four ways:

1. No axis is left to the compiler. Nothing can wait, so each device takes its own path.
2. The devices go *in step*. Each makes as many passes as the fullest, and masks what it has no lanes for. That costs
   one scalar all-reduce, and no time, since a step waits for its fullest device in any case.
3. The code has a hazard, so it must not run on a device that has no live lane. Then the remaining axes are taken from
   the compiler. Each device gets the operands whole along them, and takes its own path.
4. With a hazard, that may be impossible, or move large weights for a few lanes. Then all lanes form one batch of
   ordinary sharded code, with one count.
"""

import dataclasses
from collections.abc import Hashable

from statefx._jaxpr import analysis, arrays
from statefx._jaxpr.table import Kind
from statefx._lanes.operation import Operation
from statefx._mesh import local_code
from statefx._mesh.placement import MeshAxes, Placement

OUT_OF_STEP = "devices would take different paths through code that the compiler partitions"


def settled(op: Operation, where: Placement) -> Placement:
    """The placement, with the way in which its devices get through the operation."""
    if where.mesh is None:
        return where
    # Where its code needs all devices along an axis, those get the same lanes.
    mapped = _mapped_axes(op)
    where = dataclasses.replace(where.without(mapped), expert_axes=op.expert_axes)
    # Callbacks and kernels ask that all axes be manual, and an axis of one device costs nothing.
    spare = (axis for axis in _left_axes(where) if where.mesh.shape[axis] == 1 and axis not in mapped)
    where = dataclasses.replace(where, whole_axes=tuple(spare))
    parting = _several(where, {*where.lane_axes, *where.expert_axes, *_given_axes(op, where)})
    if not parting or not (_several(where, set(_left_axes(where))) or _permutes(op)):
        return where
    # Agreeing is itself a collective, which would wait for a device that the user's `lax.cond` has sent elsewhere.
    cannot_agree = op.site.may_be_left_out and _given_axes(op, where) and not _needs_all_devices(op, where)
    return apart(op, where) if op.obstacle_to_step() or cannot_agree else dataclasses.replace(where, in_step=parting)


def apart(op: Operation, where: Placement) -> Placement:
    """A placement in which devices need not agree: the third way or the fourth."""
    where, given, left = dataclasses.replace(where, in_step=()), _given_axes(op, where), _left_axes(where)
    is_shared = _needs_all_devices(op, where)
    if given and is_shared:
        code, index = op.words
        raise ValueError(
            f"{code} at {op.site.source} has a ppermute or a shard_map, which may wait for every device. But {index} "
            f"may differ between the devices of mesh axis {given[0]!r}, so it would wait for devices that never come. "
            f"They cannot all run it, because it has {op.obstacle_to_step()}. Move one of the two out, or make "
            f"{index} the same on those devices with jax.lax.pmax(..., {given[0]!r})."
        )
    # With whole operands, each device along an axis would fire a callback.
    if given or (not is_shared and not op.calls_out() and (where.expert_axes or _lanes_outweigh_weights(op))):
        return dataclasses.replace(where, whole_axes=(*where.whole_axes, *left))
    obstacle = f"lanes would move between devices, which cannot keep in step through {op.obstacle_to_step()}"
    return dataclasses.replace(where.without(where.lane_axes), expert_axes=(), obstacle=obstacle)


def _needs_all_devices(op: Operation, where: Placement) -> bool:
    """Whether the user's code has collectives of its own, so that all devices must reach it in any case."""
    return _permutes(op) or not _mapped_axes(op).isdisjoint(_left_axes(where))


def _lanes_outweigh_weights(op: Operation) -> bool:
    is_own = [any(level.in_mapped[i] for level in op.lanes) for i in range(len(op.in_avals))]
    sizes = list(map(arrays.nbytes, op.operand_avals()))
    return 2 * sum(arrays.pick(sizes, is_own)) >= sum(sizes)


def _given_axes(op: Operation, where: Placement) -> MeshAxes:
    """The axes that were manual before the site, and along which its devices may differ."""
    return _several(where, {*op.site.differs_along, *op.outer_axes, *op.own_axes}.intersection(where.manual_axes))


def _left_axes(where: Placement) -> MeshAxes:
    """The axes that are left to the compiler."""
    taken = {*where.manual_axes, *where.lane_axes, *where.expert_axes, *where.whole_axes}
    return tuple(axis for axis in where.mesh.axis_names if axis not in taken)


def _several(where: Placement, axes: set[Hashable]) -> MeshAxes:
    """Those of the axes that have several devices, in the order of the mesh."""
    return tuple(axis for axis, size in where.mesh.shape.items() if axis in axes and size > 1)


def _mapped_axes(op: Operation) -> set[Hashable]:
    return {axis for body in op.bodies for axis in local_code.mapped_axes(body)}


def _permutes(op: Operation) -> bool:
    return any(analysis.contains(body, [Kind.PERMUTE]) for body in op.bodies)
