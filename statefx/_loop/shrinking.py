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
from statefx._lanes import rows
from statefx._loop import masked, serial
from statefx._loop.loop import Loop
from statefx._loop.pricing import Stages

_MOST = 0.75  # While this share of a batch is live, it goes on as it is: the prices are only estimates.


def in_stages(loop: Loop, going: jax.Array, operands: Sequence[Any], *, stages: Stages) -> list[Any]:
    consts, init = loop.split(operands)
    # Each small operation is one more kernel to compile. Flags that are floats need no cast to be counted or sorted.
    state = _all_lanes(loop, consts, masked.start(loop, going.astype(jnp.float32), init), stages)
    if not stages.chunk:
        flags, *carry = state
        return serial.in_turn(loop, flags, [*consts, *carry], skip=flags.sum() == 0)
    at_least_once = arrays.vary(jnp.bool_(True), compat.varying(jax.typeof(going)))
    _, (_, *carry) = lax.while_loop(
        lambda both: both[0], lambda both: _one_chunk(loop, consts, both[1], stages), (at_least_once, state)
    )
    return carry


def _all_lanes(loop: Loop, consts: list[Any], state: list[Any], stages: Stages) -> list[Any]:
    """Moving on has a price, which a loop that is about to end would not earn back.

    So it moves on only once staying has wasted as much. Whatever the lengths, that at most doubles the price.
    """
    trip = masked.over_lanes(loop)

    def with_waste(wasted: Any, state: list[Any]) -> tuple[jax.Array, list[Any]]:
        live = state[0].sum()
        wasted += jnp.where(live < min(stages.few, _MOST * loop.lane_count), stages.few - live, 0)
        return jnp.where(live > 0, wasted, jnp.finfo(live.dtype).max), state

    return lax.while_loop(
        lambda both: both[0] <= stages.patience,
        lambda both: with_waste(both[0], trip(consts, both[1])),
        with_waste(0, state),
    )[1]


def _one_chunk(loop: Loop, consts: list[Any], state: list[Any], stages: Stages) -> tuple[jax.Array, list[Any]]:
    """Runs a full chunk until it has room for other live lanes, and any other to its end. Says if it was full."""
    (level,), size = loop.lanes, stages.chunk
    chunk = loop.replace(lanes=(level._replace(size=size),))
    # Live lanes come first, and finished ones fill up. So no lane is fetched twice.
    flags, lanes = lax.top_k(state[0], size)
    is_full = flags[-1] > 0
    own_consts = [rows.take(x, lanes, 0) if mapped else x for x, mapped in zip(consts, level.in_mapped)]

    trip = masked.over_lanes(chunk)
    floor = jnp.where(is_full, int(_MOST * size), stages.last_few).astype(flags.dtype)
    start = [flags, *(rows.take(x, lanes, 0) for x in state[1:])]
    flags, *carry = lax.while_loop(lambda own: own[0].sum() > floor, lambda own: trip(own_consts, own), start)
    if stages.last_few:
        carry = serial.in_turn(chunk, flags, [*own_consts, *carry], skip=is_full)
    return is_full, [
        arrays.conform(rows.put(x, own, lanes, 0), jax.typeof(x)) for x, own in zip(state, [flags, *carry])
    ]
