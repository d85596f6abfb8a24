"""Walks a loop back a block of trips at a time, where a checkpoint is far larger than a trip's residuals.

A trip that reads and writes rows of a buffer needs that buffer in its checkpoint, and copying it for each trip would be
quadratic. So only the start of a block is checkpointed. The block is then run once to log the residuals of its trips,
and the log is read backwards.
"""

from collections.abc import Callable
from typing import Any

import jax

from statefx._jaxpr import arrays
from statefx._loop import recomputation
from statefx._loop.builder import iterate
from statefx._loop.loop import Loop

Values = list[jax.Array]


def retreat(
    loop: Loop,
    again: recomputation.Trip,
    run: Callable[[jax.Array, Values], Values],
    pull: Callable[[Values, Any], Any],
    start: jax.Array,
    stop: jax.Array,
    carry: Values,
    gradient: Any,
) -> Any:
    """The gradient before the trips from `start` to `stop`.

    `run(time, carry)` gives the next carry and then the residuals to log. `pull(residuals, gradient)` undoes a trip.
    """

    def write(time: jax.Array, carry: Values, log: Values) -> tuple[Any, ...]:
        results = run(time, carry)
        carry, residuals = results[: len(carry)], results[len(carry) :]
        return time + 1, carry, [arrays.with_row(rows, x, time - start, 0) for rows, x in zip(log, residuals)]

    def read(left: jax.Array, gradient: Any) -> tuple[Any, ...]:
        return left - 1, pull([arrays.row(rows, left - 1) for rows in log], gradient)

    blank = [arrays.zeros(arrays.with_lanes(aval, again.block)) for aval in again.logged_avals]
    *_, log = iterate(loop, ["backward", "log"], lambda time, *_: time < stop, write, (start, carry, blank))
    return iterate(loop, ["backward", "undo"], lambda left, _: left > 0, read, (stop - start, gradient))[1]
