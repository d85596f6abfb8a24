"""Runs a lane lowering on each device's own lanes, when explicit mesh axes split them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from statefx._compat import jax_core, jax_lowering
from statefx._compat.jax_core import Aval
from statefx._jaxpr import arrays
from statefx._lanes.operation import Emitter, Operation
from statefx._mesh.placement import Placement


def each(lowering: Emitter, placement: Placement) -> Emitter:
    """If one lane's values span the same devices, those cannot work apart, and each gets all the lanes."""
    axes, apart = placement.lane_axes, not placement.spans_lane_axes
    if not axes:
        return lowering

    def run(op: Operation, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
        mesh = jax.typeof(index).sharding.mesh
        sizes = [
            math.prod(mesh.shape[n] for n in arrays.mesh_names(level.mesh_axis)) if apart else 1 for level in op.lanes
        ]
        local = op.replace(
            lanes=tuple(level._replace(size=level.size // n, mesh_axis=None) for level, n in zip(op.lanes, sizes))
        )
        args, results = [index, *operands], op.result_avals()
        local_avals = [jax.core.ShapedArray([level.size for level in local.lanes], index.dtype), *local.operand_avals()]
        if not apart:
            return arrays.conform_all(lowering(local, *_head(arrays.conform_all(args, local_avals))), results)
        # Traced out here: the branches' types and equations name the mesh as it is outside shard_map.
        body = jax_core.trace(lambda *xs: lowering(local, *_head(xs)), local_avals)

        def on_device(*xs: jax.Array) -> list[jax.Array]:
            outs = _foreign_p.bind(*xs, body=body)
            for level in op.lanes:
                if level.mesh_axis:
                    outs = [x if m else lax.psum(x, level.mesh_axis) for x, m in zip(outs, level.out_mapped)]
            return outs

        def spec(aval: Aval) -> jax.P:
            return jax.P(
                *(entry if axes.issuperset(arrays.mesh_names(entry)) else None for entry in aval.sharding.spec)
            )

        in_specs, out_specs = tuple(spec(jax.typeof(x)) for x in args), [spec(aval) for aval in results]
        return jax.shard_map(
            on_device, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=set(axes), check_vma=False
        )(*args)

    return run


def _head(values: Sequence[jax.Array]) -> tuple[Any, Sequence[jax.Array]]:
    return values[0], values[1:]


def _foreign_types(*avals: Aval, body: jax_core.Jaxpr) -> tuple[list[Aval], set[Any]]:
    mesh = avals[0].sharding.mesh
    outs = [aval.update(sharding=jax.NamedSharding(mesh, aval.sharding.spec)) for aval in body.out_avals]
    return outs, set(body.effects)


# Calls a jaxpr that was traced under another view of the mesh, without tracing it again.
_foreign_p = Primitive("statefx_foreign")
_foreign_p.multiple_results = True
_foreign_p.def_effectful_abstract_eval(_foreign_types)
mlir.register_lowering(_foreign_p, jax_lowering.lower_jaxpr)
