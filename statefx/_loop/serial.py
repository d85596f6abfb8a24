"""Runs a loop for one lane, or for one lane after another."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from statefx._cost import work
from statefx._jaxpr import arrays
from statefx._lanes.in_place import buffers, lane_views, write_order
from statefx._lanes.in_place.lane_views import View
from statefx._lanes.running import control
from statefx._loop.loop import Loop


def alone(loop: Loop, going: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """A loop with no lanes is a plain `lax.while_loop`."""
    consts, init = loop.split(operands)
    trip = lambda state: loop.typed(write_order.run(loop.body, [*consts, *state[1:]], loop.aliases))
    return lax.while_loop(lambda state: state[0], trip, loop.typed([going, *init]))[1:]


def in_turn(
    loop: Loop, going: jax.Array, operands: Sequence[Any], *, lanes: jax.Array | int | None = None
) -> list[Any]:
    """Each lane to its end, in order. With `lanes`, only the first so many."""
    (level,) = loop.lanes
    consts, init = loop.split(operands)
    stays = staying(loop)

    def finish(lane: jax.Array, carry: list[jax.Array]) -> list[jax.Array]:
        def own(x: Any, is_mapped: bool, stays: bool) -> Any:
            view = View(x, 0, lane, None, is_alone=True)
            return view if stays else view.fetched if is_mapped else x

        run = _on_views if any(stays) else alone
        args = list(map(own, [*consts, *carry], level.in_mapped, stays))
        results = run(loop.replace(lanes=()), own(going, True, False), args)
        return [
            new if is_whole else arrays.with_row(old, new, lane, 0)
            for old, new, is_whole in zip(carry, results, loop.split(stays)[1])
        ]

    count = level.size if lanes is None else lanes
    return control.repeat(count, finish, arrays.conform_all(init, loop.result_avals()))


def staying(loop: Loop) -> list[bool]:
    """Which operands a lane leaves in the batch: the large ones of which a trip touches only a part."""
    (level,) = loop.lanes
    is_written = [True] * loop.const_count + buffers.written(loop.body, loop.aliases)[1:]
    uses = buffers.uses(loop.body, loop.aliases, alone=True)
    return [
        is_mapped and flag and use == buffers.Use(partly=True) and work.is_worth_keeping_in_place(aval)
        for is_mapped, flag, use, aval in zip(level.in_mapped, is_written, uses, loop.in_avals)
    ]


def _on_views(loop: Loop, going: jax.Array, operands: Sequence[Any]) -> list[Any]:
    """`alone`, with some operands `View`s. In place of those it carries, and returns, the arrays of all lanes."""
    consts, init = loop.split(operands)

    def carried(values: Sequence[Any]) -> list[Any]:
        avals = [loop.body.out_avals[0], *loop.out_avals]
        return [x.array if isinstance(x, View) else arrays.conform(x, aval) for x, aval in zip(values, avals)]

    def trip(state: list[Any]) -> list[Any]:
        carry = [first.holding(x) if isinstance(first, View) else x for first, x in zip(init, state[1:])]
        # A View keeps what it has fetched, so each trace needs new ones.
        fresh = [x.holding(x.array) if isinstance(x, View) else x for x in consts]
        return carried(lane_views.run(loop.body, [*fresh, *carry], loop.aliases))

    return lax.while_loop(lambda state: state[0], trip, carried([going, *init]))[1:]
