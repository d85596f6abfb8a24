"""The lowering that takes finished lanes out of the batch. It has up to three stages, each a copy of the body.

1. All lanes, masked, for as long as most are live. Lanes of even length never leave this stage.
2. A chunk of live lanes, masked. When a quarter of them have finished, they are put back and others fetched.
3. The last few lanes, one after another.

`pricing` says where each stage ends.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from statefx._jaxpr import arrays, compat
from statefx._loop import masked, serial
from statefx._loop.loop import Loop
from statefx._loop.pricing import Schedule


def in_stages(loop: Loop, going: jax.Array, operands: Sequence[Any], *, schedule: Schedule) -> list[Any]:
    consts, init = loop.split(operands)
    state = _all_lanes(loop, consts, masked.start(loop, going, init), schedule)
    if schedule.chunk:
        state = lax.while_loop(
            lambda state: _count(state[0]) > schedule.last_few,
            lambda state: _one_chunk(loop, consts, state, schedule),
            state,
        )
    going, *carry = state
    return serial.in_turn(loop, going, [*consts, *carry]) if schedule.last_few else carry


def _all_lanes(loop: Loop, consts: list[Any], state: list[Any], schedule: Schedule) -> list[Any]:
    """Moving on has a price, which a loop that is about to end would not earn back.

    So it moves on only once staying has cost as much. Whatever the lengths, that at most doubles the price.
    """
    trip = masked.over_lanes(loop)

    def stays(live: jax.Array, wasted: jax.Array) -> jax.Array:
        return (live > 0) & (wasted + jnp.maximum(schedule.few - live, 0) <= schedule.patience)

    def step(carry: tuple[jax.Array, jax.Array, list[Any]]) -> tuple[jax.Array, jax.Array, list[Any]]:
        live, wasted, state = carry
        state = trip(consts, state)
        return _count(state[0]), wasted + jnp.maximum(schedule.few - live, 0), state

    none = arrays.vary(jnp.int32(0), compat.varying(jax.typeof(state[0])))
    return lax.while_loop(lambda carry: stays(*carry[:2]), step, (_count(state[0]), none, state))[2]


def _one_chunk(loop: Loop, consts: list[Any], state: list[Any], schedule: Schedule) -> list[Any]:
    (level,), size = loop.lanes, schedule.chunk
    # Live lanes come first, and finished ones fill up. So no lane is fetched twice.
    _, lanes = lax.top_k(state[0].astype(jnp.float32), size)
    others_wait = _count(state[0]) > size
    floor = jnp.where(others_wait, max(size * 3 // 4, schedule.last_few), schedule.last_few)

    trip = masked.over_lanes(loop.replace(lanes=(level._replace(size=size),)))
    own_consts = [_take(x, lanes) if mapped else x for x, mapped in zip(consts, level.in_mapped)]
    rows = lax.while_loop(
        lambda rows: _count(rows[0]) > floor, lambda rows: trip(own_consts, rows), [_take(x, lanes) for x in state]
    )
    return [arrays.conform(_put(x, own, lanes), jax.typeof(x)) for x, own in zip(state, rows)]


def _count(going: jax.Array) -> jax.Array:
    return going.sum(dtype=jnp.int32)


def _take(x, lanes):
    return x.at[lanes].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _put(x, rows, lanes):
    return x.at[lanes].set(rows, mode="promise_in_bounds", wrap_negative_indices=False, unique_indices=True)
