"""Which carries to keep, so that a loop of unknown length can be walked backwards in fixed memory.

On the way forward this is the dynamic checkpointing of Wang, Moin and Iaccarino (2009). Each checkpoint has
a level, and is spare once a later one has a higher level. While a slot is empty or spare, every trip is
saved, at level 0. When none is, the loop runs on unsaved for a while, and then saves one level higher.
With three slots, and `time:level` for each:

    after 3 trips    0:top  1:0  2:0      full, so wait two trips
    after 5 trips    0:top  1:spare  4:1
    after 6 trips    0:top  5:0  4:1      full again

On the way back the number of trips is known, and each gap is split as in the binomial schedule of Griewank
(1992). With `s` slots, `C(s + r, s)` trips are reversed with none computed more than `r` times.

Where trips go in blocks (see `blocks`), all of this counts blocks, and a checkpoint lies at the start of one.

Both ways are statefx loops themselves, which is all that `vmap` and second derivatives need.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from statefx._jaxpr import arrays
from statefx._loop.builder import iterate
from statefx._loop.loop import Loop

_SPARE = -1  # The level of a slot that may be overwritten.
_EMPTY = -1  # The time of a slot that was never written.
_LEAST_SLOTS = 8  # With fewer, a very long loop would repeat its trips many times.
_TOP = 2**30  # The level of the first carry, which is never given up.


class Tape(NamedTuple):
    """What a loop leaves for its backward pass."""

    trips: jax.Array
    times: jax.Array  # For each slot, how many trips came before the carry in it.
    rows: list[jax.Array]  # For each saved leaf of the carry, its value in each slot.


class _Recording(NamedTuple):
    going: jax.Array
    carry: list[jax.Array]
    tape: Tape
    levels: jax.Array  # Of each slot.
    level: jax.Array  # Of the next checkpoint.


def record(
    loop: Loop,
    going: jax.Array,
    trip: Callable[[list[jax.Array]], tuple[jax.Array, list[jax.Array]]],
    init: list[jax.Array],
    saved: Sequence[bool],
    block: int,
) -> tuple[list[jax.Array], Tape]:
    """Runs `while going: going, carry = trip(carry)`, and keeps checkpoints of the `saved` leaves."""

    def save_and_run(state: _Recording) -> _Recording:
        tape = state.tape
        levels = jnp.where(state.levels < state.level, _SPARE, state.levels)
        slot = jnp.where(levels == _SPARE, tape.times, _EMPTY - 1).argmax()  # The latest of the spare ones.
        levels = _write(levels, slot, state.level)
        times = _write(tape.times, slot, tape.trips)
        rows = [_write(row, slot, x) for row, x in zip(tape.rows, arrays.pick(state.carry, saved))]

        level = jnp.where((levels == _SPARE).any(), 0, state.level + 1)
        stop = tape.trips + jnp.minimum(level + 1, _TOP // block) * block  # With one slot, it would overflow.
        trips, going, carry = iterate(
            loop,
            ["record", "advance"],
            lambda trips, going, _: going & (trips < stop),
            lambda trips, _, carry: (trips + 1, *trip(carry)),
            (tape.trips, state.going, state.carry),
        )
        return _Recording(going, carry, Tape(trips, times, rows), levels, level)

    # A slot that covers a block of trips reaches further, so fewer repeat no trip more often.
    slots = max(math.ceil(loop.checkpoints / math.cbrt(block)), min(loop.checkpoints, _LEAST_SLOTS))
    rows = [arrays.zeros(arrays.with_lanes(jax.typeof(x), slots)) for x in arrays.pick(init, saved)]
    blank = Tape(jnp.int32(0), jnp.full(slots, _EMPTY, jnp.int32), rows)
    start = _Recording(going, init, blank, jnp.full(slots, _SPARE, jnp.int32), jnp.int32(_TOP))
    (end,) = iterate(loop, ["record"], lambda state: state.going, lambda state: (save_and_run(state),), (start,))
    return end.carry, end.tape


class _Stack(NamedTuple):
    """The checkpoints in the order of their times. The rows stay in their slots."""

    height: jax.Array
    times: jax.Array
    rows: list[jax.Array]


def sweep(
    loop: Loop,
    tape: Tape,
    advance: Callable[[jax.Array, list[jax.Array]], list[jax.Array]],
    retreat: Callable[[jax.Array, jax.Array, list[jax.Array], Any], Any],
    gradient: Any,
    block: int,
) -> Any:
    """Computes `gradient = retreat(start, stop, carry, gradient)` for each block of trips, from the last to the first.

    `carry` holds the saved leaves as they were before that block; `advance(time, carry)` gives them a trip later.
    """
    slots = len(tape.times)
    is_used = tape.times != _EMPTY
    times, slot_at = lax.sort_key_val(jnp.where(is_used, tape.times, tape.trips), lax.iota(jnp.int32, slots))

    def push_and_advance(last: jax.Array, time: jax.Array, carry: list[jax.Array], stack: _Stack) -> tuple[Any, ...]:
        slot = arrays.row(slot_at, stack.height)
        rows = [_write(row, slot, x) for row, x in zip(stack.rows, carry)]
        stop = time + block * _stride(lax.div(last - time, jnp.full_like(time, block)) + 1, slots - stack.height)
        stack = _Stack(stack.height + 1, _write(stack.times, stack.height, time), rows)
        time, carry = iterate(
            loop,
            ["backward", "advance"],
            lambda time, _: time < stop,
            lambda time, carry: (time + 1, advance(time, carry)),
            (time, carry),
        )
        return time, carry, stack

    def undo_last(remaining: jax.Array, stack: _Stack, gradient: Any) -> tuple[Any, ...]:
        last, top = lax.div(remaining - 1, jnp.full_like(remaining, block)) * block, stack.height - 1
        carry = [arrays.row(row, arrays.row(slot_at, top)) for row in stack.rows]
        _, carry, stack = iterate(
            loop,
            ["backward", "split"],
            lambda time, *_: time < last,
            lambda *state: push_and_advance(last, *state),
            (arrays.row(stack.times, top), carry, stack._replace(height=top)),
        )
        return last, stack, retreat(last, remaining, carry, gradient)

    start = tape.trips, _Stack(is_used.sum(dtype=jnp.int32), times, tape.rows), gradient
    return iterate(loop, ["backward"], lambda remaining, *_: remaining > 0, undo_last, start)[-1]


def _stride(trips: jax.Array, slots: jax.Array) -> jax.Array:
    """How far to go to the next checkpoint, to reverse `trips` with `slots`, counting the one at the start.

    With `r` the greatest number for which `C(slots + r, slots) < trips`, the least recomputation comes of
    leaving at most that many trips before the checkpoint, and at least `C(slots - 1 + r, r)` after it.
    """
    # Floats cannot overflow, and any stride from 1 to `trips - 1` gives the right gradient.
    length, s = trips.astype(jnp.float32), slots.astype(jnp.float32)

    def grown(r: jax.Array, reach: jax.Array) -> jax.Array:
        return lax.round(reach * (s + r + 1) / (r + 1))

    r, reach = lax.while_loop(
        lambda state: (s > 1) & (grown(*state) < length),
        lambda state: (state[0] + 1, grown(*state)),
        (jnp.zeros_like(length), jnp.ones_like(length)),
    )
    best = jnp.minimum(reach, length - lax.round(reach * s / (s + r))).astype(jnp.int32)
    return jnp.where(slots > 1, jnp.clip(best, 1, trips - 1), trips - 1)


def _write(rows: jax.Array, slot: jax.Array, value: Any) -> jax.Array:
    return arrays.with_row(rows, value, slot, 0)
