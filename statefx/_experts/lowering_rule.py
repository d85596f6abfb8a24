"""Lowers a `dispatch` as a conditional, once it is known which mesh axes split its experts."""

from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.interpreters import mlir

from statefx._cond import lowering_rule
from statefx._experts import stacks
from statefx._experts.dispatch import Dispatch
from statefx._jaxpr import arrays
from statefx._lanes.lowering import Lowering
from statefx._mesh import placement
from statefx._mesh.placement import MeshAxes


def lower(
    op: Dispatch, ctx: mlir.LoweringRuleContext, lowerings: Sequence[Lowering], *args: ir.Value
) -> list[ir.Value]:
    if not op.own_axes:
        op = op.replace(expert_axes=_automatic_axes(op, ctx, args[1:]))
    return lowering_rule.lower(op, ctx, lowerings, *args)


def _automatic_axes(op: Dispatch, ctx: mlir.LoweringRuleContext, operands: Sequence[ir.Value]) -> MeshAxes:
    """Those that seem to split the experts, if the user has named none. A wrong guess never changes a value."""
    where = placement.of(ctx, [level.mesh_axis for level in op.lanes])
    is_plain = not (op.is_nested or op.has_tiny_experts or op.has_symbolic_lanes or op.site.differs_along)
    if not (where.automatic_axes and is_plain) or op.site.strategy in ("select", "loop") or op.calls_out():
        return ()
    if (found := stacks.of(op)) is None:
        return ()
    ports = zip([*op.inputs, *op.outputs], [*found.in_axes, *found.out_axes])
    own = [(port.aval, dim) for port, dim in ports if dim is not None and not port.is_mapped]
    if not own:
        return ()
    aval, dim = max(own, key=lambda stack: arrays.nbytes(stack[0]))
    given = arrays.pick(operands, (dim is not None for dim in found.in_axes))
    axes = placement.automatic_axes_of_weight(where, ctx, given, aval)[dim]
    return axes if op.experts % where.devices(axes) == 0 else ()
