"""How the operands and results of a primitive lie in the lanes of the `vmap`s around it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax

from statefx._jaxpr import arrays
from statefx._jaxpr.compat import Aval

# Names the vmaps that lowering adds, so that rules can tell them from the user's.
LANES = "statefx_lanes"

Axes = Sequence[int | None]  # For each value, where a `vmap` has its lanes. None if they share it.


class Level(NamedTuple):
    """One `vmap` that batches the index. An output with no axis is summed over the lanes."""

    size: int
    in_axes: tuple[int | None, ...]
    out_axes: tuple[int | None, ...]
    mesh_axis: Any = None  # The explicit mesh axes that split the lanes between devices.

    @property
    def in_mapped(self) -> list[bool]:
        return [axis is not None for axis in self.in_axes]

    @property
    def out_mapped(self) -> list[bool]:
        return [axis is not None for axis in self.out_axes]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batched:
    """The parameters of a primitive that keeps its code as written for one lane, whatever batches it.

    The primitive's first argument, the index, is one scalar for each lane that steers that lane: the branch
    to take, or whether to loop. Its axes are the levels, in order. The other arguments are the operands.
    """

    lanes: tuple[Level, ...] = ()  # Outermost first.

    @property
    def in_avals(self) -> list[Aval]:
        """The types of one lane's operands."""
        raise NotImplementedError

    @property
    def out_avals(self) -> list[Aval]:
        """The types of one lane's results."""
        raise NotImplementedError

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    @property
    def lane_count(self) -> int:
        return math.prod(level.size for level in self.lanes)

    def operand_avals(self) -> list[Aval]:
        return self._with_lanes(self.in_avals, [level.in_axes for level in self.lanes])

    def result_avals(self) -> list[Aval]:
        return self._with_lanes(self.out_avals, [level.out_axes for level in self.lanes])

    def _with_lanes(self, avals: list[Aval], axes: list[tuple[int | None, ...]]) -> list[Aval]:
        for level, positions in zip(self.lanes[::-1], axes[::-1]):
            avals = [arrays.with_lanes(a, level.size, i, level.mesh_axis) for a, i in zip(avals, positions)]
        return avals


# Computes a primitive's results in plain JAX, from its parameters (a `Batched`), its index and its operands.
Lowering = Callable[[Any, jax.Array, Sequence[jax.Array]], list[jax.Array]]
