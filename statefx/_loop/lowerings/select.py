"""`select`: run each trip on all lanes until the last has finished, as `vmap` of `lax.while_loop` does."""

import functools
from collections.abc import Sequence

import jax
from jax import lax

from statefx._cost.choice import Price
from statefx._lanes import shards
from statefx._lanes.lowering import Lowering, Target
from statefx._lanes.operation import Emitter
from statefx._lanes.running import levels
from statefx._loop import masked_trip, serial, trip_prices
from statefx._loop.loop import Loop
from statefx._mesh import exchanges
from statefx._mesh.placement import MeshAxes


def obstacle(loop: Loop) -> str | None:
    return f"the body has {loop.hazard()}" if loop.calls_out() else None


def price(loop: Loop, target: Target) -> Price:
    batch = trip_prices.as_one_batch(loop, target)
    seconds = trip_prices.of(batch, target.platform).masked(batch.lane_count)
    return Price(seconds, seconds)


def emit(loop: Loop, going: jax.Array, operands: Sequence[jax.Array], *, in_step: MeshAxes = ()) -> list[jax.Array]:
    consts, init = loop.split(operands)
    trip, start = masked_trip.over_lanes(loop), masked_trip.start(loop, going, init)
    goes_on = lambda state: exchanges.greatest(state[0].any(), in_step)
    return lax.while_loop(goes_on, lambda state: trip(consts, state), start)[1:]


def one_lane(in_step: MeshAxes) -> Emitter:
    """On devices that go in step, a lane that has finished is masked until the others have."""
    return levels.as_batch(functools.partial(emit, in_step=in_step)) if in_step else serial.alone


def emitter(loop: Loop, target: Target) -> Emitter:
    # Under an outer vmap a pass can have no live lane, and so no safe operands for a hazard.
    is_safe, in_step = loop.hazard() is None, target.placement.in_step
    all_levels = levels.nested(functools.partial(emit, in_step=in_step), one_lane(in_step), vectorised=is_safe)
    return shards.each(all_levels, target.placement, diverges=False)


LOWERING = Lowering[Loop](
    name="select", applies=lambda loop: bool(loop.lanes), obstacle=obstacle, price=price, emitter=emitter, skips=False
)
