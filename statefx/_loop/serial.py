"""Lowerings that run one lane at a time."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from statefx._jaxpr import arrays
from statefx._loop import in_place
from statefx._loop.loop import Loop


def alone(loop: Loop, going: jax.Array, operands: Sequence[Any]) -> list[Any]:
    """A loop with no lanes is a plain `lax.while_loop`."""
    consts, init = loop.split(operands)
    start = loop.typed([going, *init])
    return lax.while_loop(lambda state: state[0], lambda state: in_place.trip(loop, *consts, *state[1:]), start)[1:]


def in_turn(loop: Loop, going: jax.Array, operands: Sequence[Any], *, skip: jax.Array | None = None) -> list[Any]:
    """Each lane to its end, in order. If `skip`, no lane is visited."""
    (level,) = loop.lanes
    consts, init = loop.split(operands)

    def finish(lane: jax.Array, carry: list[Any]) -> list[Any]:
        def row(x: Any) -> Any:
            return lax.dynamic_index_in_dim(x, lane, keepdims=False, allow_negative_indices=False)

        own = [row(x) if mapped else x for x, mapped in zip([*consts, *carry], level.in_mapped)]
        results = alone(loop.replace(lanes=()), row(going), own)
        return [
            lax.dynamic_update_index_in_dim(x, result, lane, 0, allow_negative_indices=False)
            for x, result in zip(carry, results)
        ]

    count = level.size if skip is None else jnp.where(skip, 0, level.size)
    return lax.fori_loop(0, count, finish, arrays.conform_all(init, loop.result_avals()))
