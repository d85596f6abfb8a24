"""Lets a lowering rule replace results that an earlier rule has emitted, and that later code already uses."""

from collections.abc import Callable, Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo


class Relinkable:
    """Results that pass through reshapes which do nothing, and which mark their place in the block."""

    def __init__(self, results: Sequence[ir.Value]) -> None:
        self.values = [hlo.reshape(x.type, x) for x in results]
        self._links = [value.owner.operation for value in self.values]

    def is_in_current_block(self) -> bool:
        return bool(self._links[0].block == ir.InsertionPoint.current.block)

    def emit_again(self, emit: Callable[[], Sequence[ir.Value]]) -> list[ir.Value]:
        """Runs `emit` where the results were made. Its first results take their place; the rest are returned."""
        with ir.InsertionPoint(self._links[0]):
            results = emit()
        for link, result in zip(self._links, results):
            link.operands[0] = result
        return list(results[len(self._links) :])
