"""Finds and checks the mesh axes that split the experts of a `dispatch`."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from statefx._compat import jax_core
from statefx._jaxpr import arrays
from statefx._mesh import collectives
from statefx._mesh.placement import MeshAxes
from statefx._state import types


def axes(stacked: Any, axis_name: Hashable | None, experts: int) -> tuple[MeshAxes, MeshAxes]:
    """The explicit or automatic axes, and the manual ones. One of the two is empty."""
    shardings = [types.type_of(leaf).sharding for leaf in jax.tree.leaves(stacked)]
    typed = next((arrays.mesh_names(each.spec[0]) for each in shardings if each.spec[0]), ())
    named = typed if axis_name is None else tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not named:
        return (), ()
    meshes = [jax.sharding.get_abstract_mesh(), *(each.mesh for each in shardings)]
    mesh = next((each for each in meshes if not each.empty), meshes[0])
    if unknown := [axis for axis in named if axis not in mesh.axis_names]:
        known = f"whose axes are {mesh.axis_names}" if mesh.axis_names else "and there is no mesh"
        raise ValueError(
            f"axis_name is {unknown[0]!r}, which is not an axis of the mesh, {known}. Name the axis that splits the "
            "experts, and call the step under jax.set_mesh."
        )
    if not set(typed) <= set(named):
        raise ValueError(f"axis_name is {axis_name!r}, but the type of stacked splits it over {typed}. Leave it out.")
    manual = tuple(axis for axis in named if axis in mesh.manual_axes)
    if manual and manual != named:
        raise ValueError(f"axis_name has the manual axis {manual[0]!r} beside others. Make all manual, or none.")
    if not manual and experts % (devices := math.prod(mesh.shape[axis] for axis in named)):
        raise ValueError(
            f"The {devices} devices of mesh axis {axis_name or typed!r} do not divide the {experts} experts. "
            f"Use a multiple of {devices} experts, or another axis."
        )
    return ((), manual) if manual else (tuple(axis for axis in named if mesh.shape[axis] > 1), ())


def distinct(stacked: Any, *, is_sharded: bool) -> Any:
    """`stacked` as other values than any that an expert closes over, since only its own slice lies where it runs."""
    return jax.tree.map(lambda x: jnp.copy(x) if is_sharded or isinstance(x, jax.core.Tracer) else x, stacked)


def tracked(manual: MeshAxes) -> frozenset[Hashable]:
    """The axes, if types tell along which a value differs."""
    return frozenset(manual if jax_core.checks_varying() else ())


def if_alike(run: Callable[[], Any], index: Any, manual: MeshAxes) -> Any:
    """The types that `run` gives, if all devices along the manual axes have the same index and the same inputs."""
    axes = tracked(manual)
    if not axes or not axes.isdisjoint(jax_core.varying(jax.typeof(index))):
        return None
    results = []

    def noted() -> list[Any]:
        results.append(jax.tree.map(jax.typeof, outputs := run()))
        return jax.tree.leaves(outputs)

    code, inputs = jax_core.trace_open(noted, (), "fun")
    if any(collectives.uses_of(code, axes)):  # Then devices differ after all.
        return None
    return results[0] if all(axes.isdisjoint(jax_core.varying(jax.typeof(x))) for x in inputs) else None
