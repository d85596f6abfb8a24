"""One conditional between tracing and lowering."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from statefx._compat.jax import Aval, Jaxpr
from statefx._ir import analysis, arrays

PRIMITIVE_NAME = "statefx_branch"


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One call in the user's program. Its derivatives and batched forms share it."""

    name: str | None
    strategy: str
    rates: tuple[float, ...]
    source: str
    digest: str
    plan: Any = None  # In force while it was traced; an enclosing jit may lower it later.
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return self.name or self.digest


class Level(NamedTuple):
    """A `vmap` that batches the index. An output with no axis is summed over the lanes."""

    size: int
    in_axes: tuple[int | None, ...]
    out_axes: tuple[int | None, ...]
    mesh_axis: Any = None

    @property
    def in_mapped(self) -> list[bool]:
        return [axis is not None for axis in self.in_axes]

    @property
    def out_mapped(self) -> list[bool]:
        return [axis is not None for axis in self.out_axes]


class Lift(NamedTuple):
    """Rebuilds a derived branch with the lanes inside the derivative.

    `vmap` of a pullback makes a gradient of each shared weight for each lane. The pullback of a
    `vmap` makes one. `build(in_mapped, out_mapped)` returns `fun(live, *operands)`, with lanes first.
    """

    build: Callable[[Sequence[bool], Sequence[bool]], Callable[..., list[Any]]]

    def __repr__(self) -> str:
        return "lift"


@dataclasses.dataclass(frozen=True)
class Conditional:
    """The parameters of the branch primitive. Each branch computes one lane."""

    branches: tuple[Jaxpr, ...]
    lifts: tuple[Lift | None, ...]
    site: Site
    lanes: tuple[Level, ...] = ()  # Outermost first, like the axes of the index.
    role: str = "forward"  # Or the derivatives taken so far: "tangent", "backward", "backward.tangent"...

    def replace(self, **fields: Any) -> "Conditional":
        return dataclasses.replace(self, **fields)

    def role_after(self, step: str) -> str:
        if step == "backward" and self.role.endswith("tangent"):
            return self.role.removesuffix("tangent") + step
        return step if self.role == "forward" else f"{self.role}.{step}"

    @property
    def in_avals(self) -> list[Aval]:
        return self.branches[0].in_avals

    @property
    def out_avals(self) -> list[Aval]:
        return self.branches[0].out_avals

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

    def hazard(self) -> str | None:
        return next(filter(None, map(analysis.hazard, self.branches)), None)

    def routes_gradients(self) -> bool:
        """Whether this is the gradient of a reset: each branch hands cotangents on, or drops them."""
        return self.role.endswith("backward") and all(map(analysis.only_routes, self.branches))

    def homes(self) -> list[int | None]:
        """For each output, an operand of its type and lanes that some branch keeps or updates in place."""
        homes: list[int | None] = [None] * len(self.out_avals)
        taken = set()
        for branch in self.branches:
            for j, i in enumerate(analysis.sources(branch, updated=True)):
                if i is None or i in taken or homes[j] is not None:
                    continue
                if all(level.in_axes[i] == level.out_axes[j] is not None for level in self.lanes):
                    homes[j] = i
                    taken.add(i)
        return homes
