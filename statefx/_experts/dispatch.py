"""One `dispatch` between tracing and lowering."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax

from statefx._compat.jax_core import Jaxpr
from statefx._cond.conditional import Conditional, Port
from statefx._cost import platforms, work


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dispatch(Conditional, primitive="statefx_dispatch"):
    """The first branch serves all experts. It slices the stacked weights by an operand that is the index again."""

    kind = "dispatch"
    words = "The function of the dispatch", "the index"

    experts: int
    expert_bytes: int  # The weights of one.
    largest_share: float | None = None  # Of the lanes, that one expert gets as a rule.
    index_operand: int | None = None  # None if a derivative has no use for the weights.

    @property
    def inputs(self) -> list[Port]:
        return [port._replace(is_index=i == self.index_operand) for i, port in enumerate(super().inputs)]

    def rewired(self, branches: Sequence[Jaxpr], inputs: Sequence[Port], outputs: Sequence[Port]) -> Self:
        position = next((i for i, port in enumerate(inputs) if port.is_index), None)
        return super().rewired(branches, inputs, outputs).replace(index_operand=position)

    def branch_of(self, index: jax.Array) -> jax.Array:
        """An index past the experts picks the idle branch."""
        return index >= self.experts

    def with_idle_branch(self) -> tuple[Self, int]:
        return self if len(self.branches) > 1 else super().with_idle_branch()[0], self.experts

    @property
    def has_tiny_experts(self) -> bool:
        """Whether each lane may as well look up its own weights."""
        return self.expert_bytes <= platforms.NOMINAL.spreadable_bytes

    def untaken_work(self) -> list[work.Work]:
        runs_every_expert = bool(self.lanes) and not self.has_tiny_experts
        return [work.of_jaxpr(self.branches[0]) * (self.experts - 1)] if runs_every_expert else []
