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
from jax import lax

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval, Jaxpr
from statefx._jaxpr import arrays, fixed_points, jaxprs
from statefx._lanes.operation import Operation

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop(Operation, primitive="statefx_loop"):
    """The body computes one trip of one lane. Lane axes lead, outermost first, and every carry has all of them."""

    kind = "loop"
    bodies_field = "body"
    words = "The body of the loop", "what cond_fun returns"

    body: Jaxpr
    checkpoints: int  # How many carries reverse mode may keep.
    trips: int  # A guess at a lane's trips, for prices and reports.

    @property
    def is_inner_part(self) -> bool:
        """Whether this is a loop that checkpointing runs inside its "record" or "backward" loop."""
        return bool(self.steps) and self.steps[-1] in ("advance", "split", "log", "undo")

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

    def as_written(self, going: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """One lane's last carry, from a plain `lax.while_loop`."""
        consts, init = self.split(operands)
        trip = lambda state: self.trip(*consts, *state[1:])
        return lax.while_loop(lambda state: state[0], trip, self.typed([going, *init]))[1:]

    def pruned(self, wanted: Sequence[bool]) -> tuple[Self, list[bool]]:
        """The loop with only the carries that the flag and the wanted ones depend on, and which operands it takes."""

        def needed(kept: list[bool]) -> tuple[list[bool], tuple[Jaxpr, list[bool]]]:
            body, used = jax_core.dce(self.body, [True, *kept], keep=[False] * self.const_count + kept)
            return self.split(used)[1], (body, used)

        body, used = fixed_points.over_trips(wanted, needed)[1]
        return self if all(used) else self.with_operands(body, arrays.positions(used)), used

    def with_operands(self, body: Jaxpr, origins: Sequence[int | None]) -> Self:
        """The loop with another body. Each of its operands lies in the lanes as `origins` does, or is shared."""
        results = (0,) * (len(body.out_avals) - 1)
        lanes = tuple(
            level._replace(in_axes=tuple(None if i is None else level.in_axes[i] for i in origins), out_axes=results)
            for level in self.lanes
        )
        return self.replace(body=body, lanes=lanes)
