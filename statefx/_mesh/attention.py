"""Splits cuDNN attention by its heads, inside a `shard_map` that leaves some mesh axes to the compiler.

JAX partitions it with `custom_partitioning`, which works only where all axes are manual, or none.
"""

import math
from collections.abc import Hashable
from typing import Any

import jax
from jax.sharding import AbstractMesh

from statefx._compat import jax_attention, jax_lowering
from statefx._compat.jax_core import Eqn, Jaxpr, aval_of
from statefx._jaxpr import arrays, interpreter, table
from statefx._jaxpr.table import Kind
from statefx._mesh import casts


def split_by_head(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with each such attention in a `shard_map` over the remaining axes."""

    def edit(eqn: Eqn) -> list[Eqn]:
        if table.kind(eqn) is not Kind.ATTENTION or not jax_attention.is_plain(eqn):
            return [eqn]
        with eqn.ctx.manager:
            mesh = jax.sharding.get_abstract_mesh()
        return [eqn if mesh.are_all_axes_manual else jax_lowering.in_place_of(eqn, lambda *xs: _split(eqn, mesh, xs))]

    return interpreter.edit(jaxpr, edit)


def _split(eqn: Eqn, mesh: AbstractMesh, args: Any) -> list[jax.Array]:
    in_dims, out_dims = jax_attention.head_dims(eqn)
    avals = [aval_of(x) for x in eqn.invars]
    if in_dims[3] is not None and avals[3].shape[1] == 1:  # All heads share the bias.
        in_dims[3] = None
    # A gradient of a shared bias has one head, so then nothing is split.
    shapes = [aval_of(x).shape for x in (*eqn.invars, *eqn.outvars)]
    heads = math.gcd(*(shape[dim] for shape, dim in zip(shapes, [*in_dims, *out_dims]) if dim is not None))
    left = [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]
    axes: list[Hashable] = []
    for axis in reversed(left):  # The axis of tensor parallelism comes last, as a rule.
        if heads % mesh.shape[axis] == 0:
            axes, heads = [axis, *axes], heads // mesh.shape[axis]

    spec = lambda dim: jax.P() if dim is None else jax.P(*[None] * dim, tuple(axes) or None)
    in_specs, out_specs = tuple(map(spec, in_dims)), list(map(spec, out_dims))
    if mesh.explicit_axes:
        args = [jax.reshard(x, arrays.spec_without(own, mesh.auto_axes)) for x, own in zip(args, in_specs)]
    attend = lambda *args: list(eqn.primitive.bind(*args, **eqn.params))
    outs = jax.shard_map(attend, in_specs=in_specs, out_specs=out_specs, axis_names=set(left), check_vma=False)(*args)
    return [arrays.conform(casts.retype(x, aval_of(var)), aval_of(var)) for x, var in zip(outs, eqn.outvars)]
