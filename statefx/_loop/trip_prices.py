"""What one trip of a batched loop costs, with all lanes at once and with one lane alone."""

import math
from typing import NamedTuple

from statefx._compat import jax_core
from statefx._compat.jax_core import Jaxpr
from statefx._cost import kernels, work
from statefx._cost.platforms import Platform
from statefx._cost.work import Work
from statefx._jaxpr import arrays, jaxprs
from statefx._lanes.lowering import NO_DEVICE, Target
from statefx._lanes.running import levels, profiles
from statefx._loop import masked_trip, serial
from statefx._loop.loop import Loop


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
    in_cache, platform = platform, platform.uncached()  # As the profile has it.
    one, mapped = work.of_jaxpr(loop.body), level.in_mapped
    # A lane that runs alone finds its data in the cache from its second trip on, where a large batch does not.
    all_bytes = max(sum(map(arrays.nbytes, loop.in_avals)), 1)
    own_bytes = sum(map(arrays.nbytes, arrays.pick(loop.in_avals, mapped)))
    kept = own_bytes if own_bytes <= platform.cache_bytes < own_bytes * level.size else 0
    kept += all_bytes - own_bytes if all_bytes <= platform.cache_bytes else 0  # Shared weights stay too, if all fits.
    cached = one.bytes * kept / all_bytes
    alone = (one + _idle_vector_work(loop.body, platform) + Work(bytes=-cached)).seconds(platform)
    alone += Work(bytes=cached).seconds(in_cache)
    is_moved = [a and not b for a, b in zip(mapped, serial.staying(loop))]
    # Read and written on the way out, and a carry again on the way back.
    sizes = [(2 if i < loop.const_count else 4) * arrays.nbytes(aval) for i, aval in enumerate(loop.in_avals)]
    fetch, visit = (Work(bytes=sum(arrays.pick(sizes, flags))).seconds(platform) for flags in (mapped, is_moved))
    is_one_kernel = one.bytes < platform.one_kernel_bytes
    alone += 0 if is_one_kernel else launches
    # The loop over the lanes is one kernel too, unless it moves much.
    moves_much = sum(arrays.pick(sizes, is_moved)) >= platform.one_kernel_bytes and jax_core.FUSES_ONLY_SMALL_LOOPS
    if moves_much or not is_one_kernel:
        visit += 2 * kernel * sum(is_moved) + is_one_kernel * launches
    fixed = batch.fixed + launches + 2 * kernel + platform.wait_seconds  # Two more kernels test the flags.
    alone += platform.wait_seconds
    return Trip(fixed, max(batch.per_lane, 1e-12), alone, launches, fetch, visit + kernel / 10)


def live_lanes(lanes: int) -> dict[int, float]:
    """How many lanes are live in what share of the trips, if lengths are uneven: half the lanes run twice as long."""
    counts = [min(1 << k, lanes) for k in range(math.ceil(math.log2(lanes)) + 1)]
    return {count: 1 / count / sum(1 / each for each in counts) for count in counts}


def drawback_of_skipping(target: Target) -> str | None:
    return target.placement.obstacle or (NO_DEVICE if target.is_vague else None)


def _idle_vector_work(body: Jaxpr, platform: Platform) -> Work:
    """What a lane that runs alone loses on operations too small to fill a vector register."""
    total, width = Work(), platform.vector_elements
    for eqn in body.eqns:
        if inner := jaxprs.children(eqn):
            total += sum((_idle_vector_work(each, platform) for each in inner), Work()) * work.repeats(eqn)
        elif 0 < (size := max((arrays.size(jax_core.aval_of(x)) for x in eqn.invars), default=0)) < width:
            total += Work(effort=work.of_eqn(eqn).effort * (width / size - 1))
    return total
