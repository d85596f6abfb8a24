"""What one trip of a batched loop costs, with all lanes at once and with one lane alone."""

import math
from typing import NamedTuple

from statefx._compat import jax_core
from statefx._compat.jax_core import Jaxpr
from statefx._cost import kernels, work
from statefx._cost.platforms import Platform
from statefx._cost.work import Work
from statefx._jaxpr import arrays, jaxprs
from statefx._lanes import levels, profiles
from statefx._lanes.lowering import NO_DEVICE, Target
from statefx._loop import masked_trip, serial
from statefx._loop.loop import Loop

_MOSTLY = 0.85


class Trip(NamedTuple):
    """Seconds."""

    fixed: float  # Of a masked pass, whatever its size.
    per_lane: float  # For each lane of that pass.
    alone: float  # Of one lane by itself.
    launches: float  # The part of `fixed` that only starts kernels.
    fetch: float  # Not for a trip: to take one lane out of the batch and put it back.
    visit: float  # The same for a lane that runs alone, which leaves its large buffers where they are.

    def masked(self, lanes: int) -> float:
        return self.fixed + lanes * self.per_lane


def as_one_batch(loop: Loop, target: Target) -> Loop:
    """The loop with one level, which stands for all the lanes of one device."""
    return loop.replace(lanes=(levels.flattened(loop, max(target.lanes(loop), 1)),))


def of(loop: Loop, platform: Platform) -> Trip:
    """For a loop with one level of lanes."""
    kernel = platform.kernel_branches * platform.branch_seconds
    launches = kernel * kernels.count(loop.body)
    (level,) = loop.lanes
    batch = profiles.of(loop.body, level._replace(out_axes=(0, *level.out_axes)), masked_trip.aliases(loop), platform)
    platform = platform.uncached()  # As the profile has it.
    one = work.of_jaxpr(loop.body)
    alone = (one + _idle_vector_work(loop.body, platform)).seconds(platform)
    own = arrays.pick(loop.in_avals, level.in_mapped)
    moved = arrays.pick(loop.in_avals, [a and not b for a, b in zip(level.in_mapped, serial.staying(loop))])
    # Read and written on the way out, and again on the way back.
    fetch, visit = (Work(bytes=4 * sum(map(arrays.nbytes, avals))).seconds(platform) for avals in (own, moved))
    if one.bytes >= platform.one_kernel_bytes:
        alone += launches
        visit += 2 * kernel * len(moved)
    fixed = batch.fixed + launches + 2 * kernel + platform.wait_seconds  # Two more kernels test the flags.
    alone += platform.wait_seconds
    return Trip(fixed, max(batch.per_lane, 1e-12), alone, launches, fetch, visit + kernel / 10)


def live_lanes(lanes: int) -> dict[int, float]:
    """How many lanes are live in what share of the trips, if lengths are uneven: half the lanes run twice as long."""
    counts = [min(1 << k, lanes) for k in range(math.ceil(math.log2(lanes)) + 1)]
    return {count: 1 / count / sum(1 / each for each in counts) for count in counts}


def drawback_of_skipping(loop: Loop, target: Target) -> str | None:
    if target.placement.obstacle:
        return target.placement.obstacle
    if target.device is None:
        return NO_DEVICE
    inner = sum(map(work.of_eqn, masked_trip.skipping_loops(as_one_batch(loop, target))), Work())
    if inner.seconds(target.platform) > _MOSTLY * work.of_jaxpr(loop.body).seconds(target.platform):
        return "its work is in inner loops, which skip the finished lanes"
    return None


def _idle_vector_work(body: Jaxpr, platform: Platform) -> Work:
    """What a lane that runs alone loses on operations too small to fill a vector register."""
    total, width = Work(), platform.vector_elements
    for eqn in body.eqns:
        if inner := jaxprs.children(eqn):
            total += sum((_idle_vector_work(each, platform) for each in inner), Work()) * work.repeats(eqn)
        elif 0 < (size := max((arrays.size(jax_core.aval_of(x)) for x in eqn.invars), default=0)) < width:
            total += Work(effort=work.of_eqn(eqn).effort * (width / size - 1))
    return total
