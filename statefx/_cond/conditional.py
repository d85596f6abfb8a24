"""One conditional between tracing and lowering."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from statefx._cost.steering import CallSite
from statefx._jaxpr import analysis
from statefx._jaxpr.compat import Aval, Jaxpr
from statefx._lanes.batch import Batched

PRIMITIVE_NAME = "statefx_branch"


class Lift(NamedTuple):
    """Rebuilds a derived branch with the lanes inside the derivative.

    `vmap` of a pullback makes a gradient of each shared weight for each lane. The pullback of a
    `vmap` makes one. `build(in_mapped, out_mapped)` returns `fun(live, *operands)`, with lanes first.
    """

    build: Callable[[Sequence[bool], Sequence[bool]], Callable[..., list[Any]]]

    def __repr__(self) -> str:
        return "lift"

    @property
    def structure(self) -> None:
        """It computes what its branch does. See `_jaxpr.structure`."""


@dataclasses.dataclass(frozen=True)
class Conditional(Batched):
    """The parameters of the branch primitive. Each branch computes one lane."""

    branches: tuple[Jaxpr, ...]
    lifts: tuple[Lift | None, ...]
    site: CallSite
    role: str = "forward"  # Or the derivatives taken so far: "tangent", "backward", "backward.tangent"...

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

    def hazard(self) -> str | None:
        return next(filter(None, map(analysis.hazard, self.branches)), None)

    def routes_gradients(self) -> bool:
        """Whether this is the gradient of a reset: each branch hands cotangents on, or drops them."""
        return self.role.endswith("backward") and all(map(analysis.only_routes, self.branches))

    def aliases(self) -> list[int | None]:
        """For each output, an operand of its type and lanes that some branch keeps or updates in place."""
        aliases: list[int | None] = [None] * len(self.out_avals)
        taken = set()
        for branch in self.branches:
            for j, i in enumerate(analysis.sources(branch, updated=True)):
                if i is None or i in taken or aliases[j] is not None:
                    continue
                if all(level.in_axes[i] == level.out_axes[j] is not None for level in self.lanes):
                    aliases[j] = i
                    taken.add(i)
        return aliases
