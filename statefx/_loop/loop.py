"""One loop between tracing and lowering.

The primitive takes a flag, constants and a carry. On each lane it computes

    while going:
        going, *carry = body(*consts, *carry)
    return carry

So the body ends with the user's `cond_fun`, and the first flag is `cond_fun(init)`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self, TypeVar

import jax

from statefx._compat.jax_core import Aval, Jaxpr
from statefx._cost.steering import CallSite
from statefx._jaxpr import analysis, arrays, jaxprs
from statefx._lanes.operation import Batched

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Loop(Batched):
    """The parameters of the loop primitive. The body computes one trip of one lane.

    Lane axes lead, outermost first, and every carry has all of them.
    """

    body: Jaxpr
    site: CallSite
    checkpoints: int  # How many carries reverse mode may keep.
    trips: int  # A guess at a lane's trips, for prices and reports.
    role: str = "forward"  # Or the part that it plays in a derivative: "tangent", "record", "backward"...

    def role_after(self, step: str) -> str:
        return step if self.role == "forward" else f"{self.role}.{step}"

    @property
    def primal_role(self) -> str:
        """The role of the part that needs no tangents."""
        return "forward" if self.role == "tangent" else self.role.removesuffix(".tangent")

    @property
    def is_inner_part(self) -> bool:
        """Whether this is a loop that checkpointing runs inside its "record" or "backward" loop."""
        return self.role.endswith((".advance", ".split"))

    @property
    def in_avals(self) -> list[Aval]:
        return self.body.in_avals

    @property
    def out_avals(self) -> list[Aval]:
        return self.body.in_avals[self.const_count :]

    @property
    def const_count(self) -> int:
        return len(self.body.in_avals) - (len(self.body.out_avals) - 1)

    def flags_aval(self) -> Aval:
        """The type of the flags of all lanes."""
        return self._with_lanes(self.body.out_avals[:1], [(0,)] * len(self.lanes))[0]

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T]]:
        """The constants and the carry."""
        return list(operands[: self.const_count]), list(operands[self.const_count :])

    @property
    def aliases(self) -> list[int | None]:
        """For each output of the body, the operand that it replaces. The flag replaces none."""
        return [None, *range(self.const_count, len(self.in_avals))]

    def trip(self, *operands: jax.Array) -> list[jax.Array]:
        """The next flag and carry of one lane."""
        return self.typed(jaxprs.run(self.body, *operands))

    def typed(self, outputs: Sequence[jax.Array]) -> list[jax.Array]:
        """The body's outputs in just the types that the next trip takes. A literal, for one, comes out weak."""
        return arrays.conform_all(outputs, [self.body.out_avals[0], *self.out_avals])

    def hazard(self) -> str | None:
        return analysis.hazard(self.body)

    def with_operands(self, body: Jaxpr, origins: Sequence[int | None]) -> Self:
        """The loop with another body. Each of its operands lies in the lanes as `origins` does, or is shared."""
        results = (0,) * (len(body.out_avals) - 1)
        lanes = tuple(
            level._replace(in_axes=tuple(None if i is None else level.in_axes[i] for i in origins), out_axes=results)
            for level in self.lanes
        )
        return self.replace(body=body, lanes=lanes)


def positions(flags: Sequence[bool]) -> list[int]:
    return [i for i, flag in enumerate(flags) if flag]


def either(first: Sequence[bool], second: Sequence[bool]) -> list[bool]:
    return [a or b for a, b in zip(first, second, strict=True)]
