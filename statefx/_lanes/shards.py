"""Runs a lowering on each device's own lanes, in a `shard_map` over the mesh axes that split them.

Shared operands that those axes split too, such as fully sharded weights, are gathered first. Sums over the lanes are
added up afterwards. Both travel in the dtype of the plain form. Other axes, such as that of tensor parallelism,
stay with the compiler.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from statefx._compat import jax_core, jax_lowering
from statefx._compat.jax_core import Aval
from statefx._jaxpr import arrays, local_refs
from statefx._lanes import paths
from statefx._lanes.operation import Emitter, Op, Operation
from statefx._mesh import attention, casts, exchanges, local_code, narrow_types
from statefx._mesh.placement import MeshAxes, Placement

Split = Mapping[int, MeshAxes]  # For some dimensions of an array, the mesh axes that split them.


def each(lowering: Emitter, placement: Placement, *, diverges: bool = True) -> Emitter:
    """`lowering` gets an operation with one device's lanes. It `diverges` unless it keeps `placement.in_step`."""

    def run(op: Operation, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
        where = paths.apart(op, placement) if diverges and placement.in_step else placement
        op, operands = with_narrow_weights(op, operands, where)
        own = local(op, where)
        return on_devices(op, own, functools.partial(lowering, own), where, index, operands)

    return run


def with_narrow_weights(op: Op, operands: Sequence[jax.Array], placement: Placement) -> tuple[Op, Sequence[jax.Array]]:
    """Casts what the lanes share to the dtype in which the code uses it, before it is gathered."""
    if not placement.own_axes:
        return op, operands
    narrow = narrow_types.of_operands(op.bodies, getattr(op, "index_operand", None))
    is_own = [any(level.in_mapped[i] for level in op.lanes) for i in range(len(operands))]
    dtypes = [aval.dtype if flag else dtype for aval, dtype, flag in zip(op.in_avals, narrow, is_own)]
    cast = lambda x, dtype: narrow_types.cast_where_it_lies(x, dtype) if narrow_types.is_float(dtype) else x
    operands = [x if flag else cast(x, dtype) for x, dtype, flag in zip(operands, dtypes, is_own)]
    if dtypes != [aval.dtype for aval in op.in_avals]:
        op = op.with_bodies(lambda body: narrow_types.taking(body, dtypes))
    return op, operands


def has_narrow_sums(op: Operation) -> bool:
    """Whether its sums would travel in a wider dtype if they were left to the compiler."""
    return op.has_sums and narrow_types.of_results(op.bodies) != [aval.dtype for aval in op.out_avals]


def local(op: Op, placement: Placement) -> Op:
    """The operation as one device sees it."""
    lanes, manual = zip(op.lanes, placement.level_axes), placement.own_axes
    op = op.replace(
        lanes=tuple(level._replace(size=level.size // placement.devices(axes), mesh_axis=None) for level, axes in lanes)
    )
    if parting := (*placement.lane_axes, *placement.expert_axes, *op.own_axes):
        op = op.with_inner(outer_axes=tuple(dict.fromkeys((*op.outer_axes, *parting))))
    if not manual:
        return op
    mesh = placement.mesh_within(manual)
    return op.with_bodies(lambda body: attention.split_by_head(local_code.without_axes(body, manual, mesh)))


def on_devices(
    op: Operation,
    own: Operation,
    run: Callable[[jax.Array, Sequence[jax.Array]], list[jax.Array]],
    placement: Placement,
    index: jax.Array,
    operands: Sequence[jax.Array],
    within: tuple[Sequence[Split], Sequence[Split]] | None = None,
) -> list[jax.Array]:
    """`run` computes the results of `own`. `within` says how one lane's operands and results stay split, if any do."""
    # Explicit axes that the placement gives up: those devices each get all of the lanes.
    joined = {axis for level in op.lanes for axis in arrays.mesh_names(level.mesh_axis)} - set(placement.lane_axes)
    if joined:
        lanes = (level._replace(mesh_axis=arrays.entry_without(level.mesh_axis, joined)) for level in op.lanes)
        whole = op.replace(lanes=tuple(lanes))
        index = arrays.conform(index, arrays.without_axes(jax.typeof(index), joined))
        results = on_devices(
            whole, own, run, placement, index, arrays.conform_all(operands, whole.operand_avals()), within
        )
        return arrays.conform_all(results, op.result_avals())
    if not placement.own_axes:
        return run(index, operands)

    in_within, out_within = within or ([{}] * len(op.in_avals), [{}] * len(op.out_avals))
    ins = _entries(op.in_avals, in_within, [level.in_axes for level in op.lanes], placement)
    outs = _entries(op.out_avals, out_within, [level.out_axes for level in op.lanes], placement)
    ins = [list(placement.level_axes), *ins]
    manual = set(placement.own_axes)

    def with_sums(index: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        results = arrays.conform_all(run(index, operands), own.result_avals())
        lacking = (tuple(a for a in placement.lane_axes if not any(a in axes for axes in entries)) for entries in outs)
        dtypes = narrow_types.of_results(own.bodies) if own.has_sums else [x.dtype for x in results]
        return [exchanges.total(x.astype(d), axes) if axes else x for x, d, axes in zip(results, dtypes, lacking)]

    # Traced out here, where the code's types say along which of the user's manual axes its values differ.
    mesh = placement.mesh_within(manual)
    shape, sharding = tuple(level.size for level in own.lanes), jax.NamedSharding(mesh, jax.P())
    with jax.sharding.use_abstract_mesh(mesh), jax_core.with_axes([(axis, mesh.shape[axis]) for axis in manual]):
        body = jax_core.trace(
            with_sums, [jax.typeof(index).update(shape=shape, sharding=sharding), *own.operand_avals()]
        )
        body = local_refs.without_local_refs(body)
    in_specs, out_specs = ([jax.P(*(axes or None for axes in entries)) for entries in side] for side in (ins, outs))
    args = [_laid_out(x, entries, manual, placement) for x, entries in zip([index, *operands], ins)]
    results = _mapped(body, args, in_specs, out_specs, manual, placement.mesh)
    return [arrays.conform(casts.retype(x, aval), aval) for x, aval in zip(results, op.result_avals())]


def _mapped(
    body: jax_core.Jaxpr, args: list[jax.Array], in_specs: list[Any], out_specs: list[Any], manual: set[Any], mesh: Any
) -> list[jax.Array]:
    others = [axis for axis in mesh.explicit_axes if axis not in manual]
    if not (others and jax_core.PARTIAL_MAPS_GATHER):
        run = lambda *args: _foreign_p.bind(*args, body=body)
        specs = {"in_specs": tuple(in_specs), "out_specs": out_specs}
        return jax.shard_map(run, mesh=mesh, axis_names=manual, check_vma=False, **specs)(*args)
    # For the `shard_map` the other axes count as automatic. The body keeps its own types.
    loose = mesh.update_axis_types(dict.fromkeys(others, jax.sharding.AxisType.Auto))
    loosened = lambda x: jax.NamedSharding(loose, arrays.spec_without(jax.typeof(x).sharding.spec, others))
    with jax.sharding.use_abstract_mesh(loose):
        args = [jax.reshard(x, loosened(x)) for x in args]
        return _mapped(body, args, in_specs, out_specs, manual, loose)


def _entries(
    avals: Sequence[Aval], within: Sequence[Split], lane_dims: Sequence[Sequence[int | None]], placement: Placement
) -> list[list[MeshAxes]]:
    """For each operand or result, with its lanes, the manual axes of each dimension."""
    found = [[split.get(d, ()) for d in range(aval.ndim)] for aval, split in zip(avals, within)]
    for dims, axes in zip(lane_dims[::-1], placement.level_axes[::-1]):
        for entries, dim in zip(found, dims):
            if dim is not None:
                entries.insert(dim, axes)
    return found


def _laid_out(x: jax.Array, entries: Sequence[MeshAxes], manual: set[Any], placement: Placement) -> jax.Array:
    """`shard_map` moves nothing along an explicit axis by itself."""
    have, explicit = jax.typeof(x).sharding.spec, placement.mesh.explicit_axes
    kept = map(arrays.mesh_names, arrays.spec_without(have, manual))
    want = jax.P(*((*(a for a in axes if a in explicit), *rest) or None for axes, rest in zip(entries, kept)))
    return x if want == have else jax.reshard(x, jax.NamedSharding(placement.mesh, want))


def _foreign_types(*avals: Aval, body: jax_core.Jaxpr) -> tuple[list[Aval], set[Any]]:
    mesh = jax.sharding.get_abstract_mesh()
    shardings = (
        jax.NamedSharding(mesh, arrays.spec_without(aval.sharding.spec, mesh.auto_axes)) for aval in body.out_avals
    )
    outs = [jax.core.ShapedArray(a.shape, a.dtype, a.weak_type, sharding=s) for a, s in zip(body.out_avals, shardings)]
    return outs, set(body.effects)


# Calls a jaxpr without tracing it again.
_foreign_p = Primitive("statefx_foreign")
_foreign_p.multiple_results = True
_foreign_p.def_effectful_abstract_eval(_foreign_types)
mlir.register_lowering(_foreign_p, jax_lowering.lower_jaxpr, cacheable=False)
