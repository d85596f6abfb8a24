"""The lowering that takes finished lanes out of the batch. It has up to three stages, each a copy of the body.

1. All lanes, masked, for as long as most are live. Lanes of even length never leave this stage.
2. A chunk of live lanes, masked. When a quarter of them have finished, they are put back and others fetched.
3. The last few lanes, one after another.

`pricing` says which stages there are and where each ends. Every count here affects only cost: each stage
leaves to the next whatever lanes are still live.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from statefx._compat import jax_core
from statefx._jaxpr import arrays
from statefx._lanes import rows
from statefx._loop import masked, serial
from statefx._loop.loop import Loop
from statefx._loop.masked import State
from statefx._loop.pricing import Stages

_MOST = 0.75  # While this share of a batch is live, it goes on as it is: the prices are only estimates.
_SAMPLE = 32  # XLA sums this many numbers within one kernel.
_GOLDEN = 0.6180339887  # Its multiples spread evenly, and fall in step with no grid.


def in_stages(loop: Loop, going: jax.Array, operands: Sequence[jax.Array], *, stages: Stages) -> list[jax.Array]:
    consts, init = loop.split(operands)
    state = masked.start(loop, going, init)
    is_uneven: jax.Array | bool = False
    if stages.trial:
        state, is_uneven = _trial(loop, consts, state, stages.trial)
    state = _all_lanes(loop, consts, state, stages, skip=is_uneven)
    if not stages.chunk:
        going, *carry = state
        return serial.in_turn(loop, going, [*consts, *carry], lanes=jnp.where(going.any(), loop.lane_count, 0))
    at_least_once = arrays.vary(jnp.bool_(True), jax_core.varying(jax.typeof(going)))
    _, (_, *carry) = lax.while_loop(
        lambda both: both[0], lambda both: _one_chunk(loop, consts, both[1], stages), (at_least_once, state)
    )
    return carry


def _trial(loop: Loop, consts: list[jax.Array], state: State, count: int) -> tuple[State, jax.Array]:
    """Runs the first lanes one after another, and says whether their lengths differ much.

    Where a batch gains next to nothing on even lanes, even its first few trips lose on uneven ones.
    """
    (level,), (going, *carry) = loop.lanes, state

    def counted(*operands: jax.Array) -> list[jax.Array]:
        return [*loop.trip(*operands[:-1]), operands[-1] + 1]

    none = jnp.zeros_like(going, jnp.int32)
    body = jax_core.trace(counted, [*loop.in_avals, jax.typeof(none[0])])
    first = level._replace(in_axes=(*level.in_axes, 0), out_axes=(*level.out_axes, 0))
    *carry, trips = serial.in_turn(loop.replace(body=body, lanes=(first,)), going, [*consts, *carry, none], lanes=count)
    lengths = trips[:count].astype(jnp.float32)
    return [going & (np.arange(level.size) >= count), *carry], lengths.mean() < _MOST * lengths.max()


def _all_lanes(loop: Loop, consts: list[jax.Array], state: State, stages: Stages, *, skip: Any) -> State:
    """Moving on has a price, which a loop that is about to end would not earn back.

    So it moves on only once staying has wasted as much. Whatever the lengths, that at most doubles the price.
    """
    trip, lanes = masked.over_lanes(loop), loop.lane_count
    # One number ends the loop for every reason, since each further carry slows the cheapest loops.
    too_much = np.finfo(np.float32).max

    def with_waste(wasted: jax.Array, state: State) -> tuple[jax.Array, State]:
        going = state[0]
        live = _estimate(going) if stages.estimates else going.sum(dtype=jnp.int32).astype(jnp.float32)
        wasted += jnp.where(live < min(stages.few, _MOST * lanes), stages.few - live, 0)
        return jnp.where(going.any() if stages.estimates else live > 0, wasted, too_much), state

    return lax.while_loop(
        lambda both: both[0] <= stages.patience,
        lambda both: with_waste(both[0], trip(consts, both[1])),
        with_waste(jnp.where(skip, too_much / 2, np.float32(0)), state),  # Half, so that adding cannot overflow.
    )[1]


def _estimate(going: jax.Array) -> jax.Array:
    """About how many lanes are live. To count them all would slow the cheapest loops by a third."""
    sample = (np.arange(1, _SAMPLE + 1) * _GOLDEN % 1 * len(going)).astype(np.int32)
    return going[sample].sum(dtype=jnp.float32) * (len(going) / _SAMPLE)


def _one_chunk(loop: Loop, consts: list[jax.Array], state: State, stages: Stages) -> tuple[jax.Array, State]:
    """Runs a full chunk until it has room for other live lanes, and any other to its end. Says if it was full."""
    (level,), size = loop.lanes, stages.chunk
    chunk = loop.replace(lanes=(level._replace(size=size),))
    # Live lanes come first, and finished ones fill up, so no lane is fetched twice. Only floats spare XLA a full sort.
    flags, lanes = lax.top_k(state[0].astype(jnp.float32), size)
    is_full = flags[-1] > 0
    own_consts = [rows.take(x, lanes, 0) if mapped else x for x, mapped in zip(consts, level.in_mapped)]

    trip = masked.over_lanes(chunk)
    floor = jnp.where(is_full, int(_MOST * size), stages.last_few).astype(flags.dtype)
    start = [flags, *(rows.take(x, lanes, 0) for x in state[1:])]
    flags, *carry = lax.while_loop(lambda own: own[0].sum() > floor, lambda own: trip(own_consts, own), start)
    if stages.last_few:
        carry = serial.in_turn(chunk, flags, [*own_consts, *carry], lanes=jnp.where(is_full, 0, size))
    placed = (rows.put(x, own, lanes, 0) for x, own in zip(state, [flags > 0, *carry]))
    return is_full, arrays.conform_all(list(placed), list(map(jax.typeof, state)))
