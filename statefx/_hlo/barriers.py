"""Makes a read of state happen once, where it stands, on a GPU.

XLA's GPU compiler repeats a slice or a gather inside each kernel that uses it, even after a conditional that overwrites
the state, and so must copy the state. It does not repeat what has passed an `optimization_barrier`. The later uses of a
read are not emitted yet when a conditional is lowered, so they are sent through the barrier at the end.
"""

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from statefx._hlo import module_hook

_MARK = "statefx_fence"


def fence(module: ir.Module, read: ir.Value) -> ir.Value:
    """`read`, behind a barrier that all its uses will come to pass through."""
    module_hook.when_finished(module, _redirect_uses)
    barrier = hlo.OptimizationBarrierOp([read], loc=ir.Location.name(_MARK))
    barrier.operation.move_after(read.owner.operation)
    return barrier.results[0]


def _redirect_uses(module: ir.Module) -> None:
    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "stablehlo.optimization_barrier" and f'"{_MARK}"' in str(op.location):
            op.operands[0].replace_all_uses_except(op.results[0], op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
