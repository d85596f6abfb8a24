"""`loop`: run one lane after another, each to its end. With no lanes this is `lax.while_loop`."""

from statefx._cost.choice import WAITS, Price
from statefx._lanes import shards
from statefx._lanes.lowering import Lowering, Target
from statefx._lanes.operation import Emitter
from statefx._lanes.running import levels
from statefx._loop import serial, trip_prices
from statefx._loop.loop import Loop
from statefx._loop.lowerings import select


def obstacle(loop: Loop) -> str | None:
    """An export for any number of lanes stays batched if it can, whatever the strategy."""
    return "the number of lanes is symbolic" if loop.has_symbolic_lanes and not select.obstacle(loop) else None


def price(loop: Loop, target: Target) -> Price:
    batch = trip_prices.as_one_batch(loop, target)
    trip, lanes = trip_prices.of(batch, target.platform), batch.lane_count
    # An inner loop, such as a line search, often makes one trip, and a lane is fetched anew for each call of it.
    one = trip.alone + (trip.visit if loop.is_nested else trip.visit / loop.trips)
    usual = sum(share * live * one for live, share in trip_prices.live_lanes(lanes).items())
    drawback = WAITS if target.platform.waits_too_much(one) else trip_prices.drawback_of_skipping(target)
    return Price(usual, target.platform.serial_margin * lanes * one, drawback)


def emitter(loop: Loop, target: Target) -> Emitter:
    if target.placement.in_step:  # Then this is chosen only for a loop with no lanes.
        return select.emitter(loop, target)
    return shards.each(levels.nested(serial.in_turn, serial.alone), target.placement)


LOWERING = Lowering[Loop](
    name="loop",
    applies=lambda _: True,
    obstacle=obstacle,
    price=price,
    emitter=emitter,
    vectorises=False,
)
