"""`gather`: take finished lanes out of the batch. It has up to three stages, each a copy of the body.

1. All lanes, masked, for as long as most are live. Lanes of even length never leave this stage.
2. A chunk of live lanes, masked. When a quarter of them have finished, they are put back and others fetched.
3. The last few lanes, one after another.

Every count here affects only cost: each stage leaves to the next whatever lanes are still live.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from statefx._compat import jax_core
from statefx._cost import kernels, work
from statefx._cost.choice import WAITS, Price
from statefx._cost.platforms import Platform
from statefx._jaxpr import arrays
from statefx._lanes import shards
from statefx._lanes.lowering import Lowering, Target
from statefx._lanes.operation import Emitter, Nesting
from statefx._lanes.running import levels, rows
from statefx._loop import masked_trip, serial, trip_prices
from statefx._loop.loop import Loop
from statefx._loop.lowerings import select
from statefx._loop.masked_trip import State
from statefx._loop.trip_prices import Trip
from statefx._mesh import exchanges
from statefx._mesh.placement import MeshAxes

_MOST = 0.75  # While this share of a batch is live, it goes on as it is: the prices are only estimates.


class Stages(NamedTuple):
    """Where the stages end."""

    few: int  # With fewer live lanes than this, the next stage is faster than a pass over all.
    patience: int  # The price of moving on, in lanes that run a trip for nothing.
    chunk: int = 0  # The lanes in a chunk, or 0 for no such stage.
    last_few: int = 0  # This many lanes are faster one after another than in a chunk.


def stages_for(trip: Trip, lanes: int, target: Target) -> Stages:
    """Devices that go in step run no lane alone."""
    stages = _stages(trip, lanes, target.platform)
    if not target.placement.in_step:
        return stages
    return stages._replace(last_few=0) if stages.chunk else Stages(few=0, patience=0)


def _stages(trip: Trip, lanes: int, platform: Platform) -> Stages:
    # The smallest chunk in which the lanes cost as much as the fixed part, and dwarf a wait for the host.
    least = max(trip.fixed, 1.5 * platform.wait_seconds / platform.wait_share)
    chunk = min(max(_rounded(least / trip.per_lane), -(-lanes // platform.most_chunks)), lanes // 4)
    if chunk > 1 and platform.chunk_gain * trip.masked(chunk) < trip.masked(lanes):
        fetch = trip.fetch + platform.lane_seconds * (1 + lanes / chunk / platform.flags_in_a_fetch)
        # One lane's trip, in a chunk that is between `_MOST` and full, and that fetches each lane about four times.
        in_chunk = trip.masked(chunk) / ((1 + _MOST) / 2 * chunk) + 4 * fetch / work.WHILE_TRIPS
        if platform.chunk_gain * in_chunk < trip.alone:
            last_few = min(_rounded(trip.masked(chunk) / trip.alone), int(_MOST * chunk))
            last_few = 0 if platform.waits_too_much(trip.alone) else last_few
            few = min(_rounded(trip.masked(lanes) / in_chunk), lanes)
            patience = _rounded((lanes * platform.lane_seconds + chunk * trip.fetch) / in_chunk)
            return Stages(few, patience, chunk, last_few if last_few >= platform.last_stage_lanes else 0)
    return Stages(min(_rounded(trip.masked(lanes) / trip.alone), lanes), _rounded(lanes * trip.visit / trip.alone))


def _rounded(count: float) -> int:
    """To two binary digits, so that noise in the constants rarely changes the program."""
    whole = min(int(count), 1 << 29)
    spare = max(whole.bit_length() - 2, 0)
    return whole >> spare << spare


def obstacle(loop: Loop) -> str | None:
    return select.obstacle(loop) or ("the number of lanes is symbolic" if loop.has_symbolic_lanes else None)


def price(loop: Loop, target: Target) -> Price:
    batch, platform = trip_prices.as_one_batch(loop, target), target.platform
    trip, lanes = trip_prices.of(batch, platform), batch.lane_count
    stages = stages_for(trip, lanes, target)
    whole, few = trip.masked(lanes), max(stages.few, 1)
    usual = sum(share * whole * min(live / few, 1) for live, share in trip_prices.live_lanes(lanes).items())
    drawback = trip_prices.drawback_of_skipping(target)
    is_cheap = whole < platform.counted_trip_branches * platform.branch_seconds
    if is_cheap and kernels.count(loop.body) > platform.unscheduled_kernels:
        drawback = drawback or "a trip is too cheap to repay counting its live lanes"
    if loop.nesting is Nesting.COPIED and whole < platform.copied_loop_branches * platform.branch_seconds:
        drawback = drawback or "a trip is too cheap to repay more copies of code that is copied already"
    if trip.masked(loop.lanes[-1].size) < 2 * trip.launches and not levels.can_merge_all(loop):
        drawback = drawback or "its nested batches would run one after another, and each start its own kernels"
    if platform.waits_too_much(trip.masked(stages.chunk) if stages.chunk else trip.alone):
        drawback = drawback or WAITS
    return Price(usual, whole, drawback)


def emit(loop: Loop, going: jax.Array, operands: Sequence[jax.Array], *, target: Target) -> list[jax.Array]:
    stages = stages_for(trip_prices.of(loop, target.platform), loop.lane_count, target)
    in_step = target.placement.in_step
    if in_step and not stages.chunk:
        return select.emit(loop, going, operands, in_step=in_step)
    consts, init = loop.split(operands)
    # Inner loops may shrink in the first stage, which lanes of even length never leave.
    first = loop if loop.nesting is Nesting.COPIED else loop.with_inner(nesting=Nesting.ONCE)
    state = _all_lanes(first, consts, masked_trip.start(loop, going, init), stages, in_step)
    if not stages.chunk:
        going, *carry = state
        return serial.in_turn(loop, going, [*consts, *carry], lanes=jnp.where(going.any(), loop.lane_count, 0))
    at_least_once = arrays.vary(jnp.bool_(True), jax_core.varying(jax.typeof(going)))
    _, (_, *carry) = lax.while_loop(
        lambda both: both[0], lambda both: _one_chunk(loop, consts, both[1], stages, in_step), (at_least_once, state)
    )
    return carry


def _all_lanes(loop: Loop, consts: list[jax.Array], state: State, stages: Stages, in_step: MeshAxes) -> State:
    """Moving on has a price, which a loop that is about to end would not earn back.

    So it moves on only once staying has wasted as much. Whatever the lengths, that at most doubles the price.
    """
    trip, lanes = masked_trip.over_lanes(loop), loop.lane_count

    def with_waste(wasted: jax.Array, state: State) -> tuple[jax.Array, State]:
        live = exchanges.greatest(state[0].sum(dtype=jnp.int32), in_step).astype(jnp.float32)
        wasted += jnp.where(live < min(stages.few, _MOST * lanes), stages.few - live, 0)
        # "No lane is live" is folded into the same number. A second carry for it would slow the cheapest loops.
        return jnp.where(live > 0, wasted, np.finfo(np.float32).max), state

    return lax.while_loop(
        lambda both: both[0] <= stages.patience,
        lambda both: with_waste(both[0], trip(consts, both[1])),
        with_waste(jnp.float32(0), state),
    )[1]


def _one_chunk(
    loop: Loop, consts: list[jax.Array], state: State, stages: Stages, in_step: MeshAxes
) -> tuple[jax.Array, State]:
    """Runs a full chunk until it has room for other live lanes, and any other to its end. Says if it was full."""
    (level,), size = loop.lanes, stages.chunk
    chunk = loop.replace(lanes=(level._replace(size=size),))
    # Live lanes come first, and finished ones fill up, so no lane is fetched twice. Only floats spare XLA a full sort.
    flags, lanes = lax.top_k(state[0].astype(jnp.float32), size)
    is_full = exchanges.greatest(flags[-1] > 0, in_step)
    own_consts = [rows.take(x, lanes, 0) if mapped else x for x, mapped in zip(consts, level.in_mapped)]

    trip = masked_trip.over_lanes(chunk)
    floor = jnp.where(is_full, int(_MOST * size), stages.last_few).astype(flags.dtype)
    start = [flags, *(rows.take(x, lanes, 0) for x in state[1:])]
    goes_on = lambda own: exchanges.greatest(own[0].sum() > floor, in_step)
    flags, *carry = lax.while_loop(goes_on, lambda own: trip(own_consts, own), start)
    if stages.last_few:
        carry = serial.in_turn(chunk, flags, [*own_consts, *carry], lanes=jnp.where(is_full, 0, size))
    placed = (rows.put(x, own, lanes, 0) for x, own in zip(state, [flags > 0, *carry]))
    return is_full, arrays.conform_all(list(placed), list(map(jax.typeof, state)))


def emitter(_: Loop, target: Target) -> Emitter:
    all_levels = levels.nested(functools.partial(emit, target=target), select.one_lane(target.placement.in_step))
    return shards.each(all_levels, target.placement, diverges=False)


LOWERING = Lowering[Loop](
    name="gather",
    applies=lambda loop: bool(loop.lanes),
    obstacle=obstacle,
    price=price,
    emitter=emitter,
    copies_code=True,
)
