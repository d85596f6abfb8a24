"""Seconds that one trip of a batched loop should take, and from that, when to shrink the batch."""

from typing import NamedTuple

from statefx._compat import jax_core
from statefx._compat.jax_core import Jaxpr
from statefx._cost import work
from statefx._cost.calibration import Constants
from statefx._cost.schedule import uncached
from statefx._cost.work import Work
from statefx._jaxpr import arrays, jaxprs, table
from statefx._jaxpr.table import Kind
from statefx._lanes import profiles
from statefx._loop import masked, serial
from statefx._loop.loop import Loop

_VECTOR = 8  # An operation on fewer elements takes as long as on this many.
_KERNELS_IN_A_BRANCH = 10  # Starting this many kernels takes as long as one branch.
_ONE_KERNEL = 1 << 10  # XLA compiles a loop for the CPU as one kernel if a trip touches fewer bytes than this.
_LOOKS_IN_A_FETCH = 16  # Looking at this many flags takes as long as fetching a lane.
_WORTH_A_STAGE = 3  # What the last stage must gain on a single lane, to be worth compiling after the chunks.
_CLOSE = 2  # A lane that takes at most this much longer alone than in a batch is worth a trial.
_TRIAL = 16
_MARGIN = 2  # What the prices may be wrong by.
_MANY = 1024  # More flags than this take XLA several kernels to count.


class Stages(NamedTuple):
    """Where the stages of `shrinking` end."""

    few: int  # With fewer live lanes than this, the next stage is faster than a pass over all.
    patience: int  # The price of moving on, in lanes that run a trip for nothing.
    chunk: int  # The lanes in a chunk, or 0 for no such stage.
    last_few: int  # This many lanes are faster one after another than in a chunk.
    trial: int = 0  # The lanes to run alone at the start, to learn whether the batch is worth a try.
    estimates: bool = False  # Whether the first stage goes by a sample of the flags.


class Prices(NamedTuple):
    """Seconds for one trip."""

    fixed: float  # Of a masked pass, whatever its size.
    per_lane: float  # For each lane of that pass.
    alone: float  # Of one lane by itself.
    launches: float  # The part of `fixed` that only starts kernels.
    fetch: float  # Not for a trip: to take one lane out of the batch and put it back.
    visit: float  # The same for a lane that runs alone, which leaves its large buffers where they are.
    is_one_kernel: bool  # Whether a lane's whole loop, when it runs alone, becomes one kernel.

    def masked(self, lanes: int) -> float:
        return self.fixed + lanes * self.per_lane


def prices(loop: Loop, device: Constants, *, is_cpu: bool) -> Prices:
    """For a loop with one level of lanes."""
    kernel = device.branch_seconds / _KERNELS_IN_A_BRANCH
    launches = kernel * _kernels(loop.body)
    (level,) = loop.lanes
    batch = profiles.of(loop.body, level._replace(out_axes=(0, *level.out_axes)), masked.aliases(loop), device)
    device = uncached(device)  # As the profile has it.
    one = work.of_jaxpr(loop.body)
    own = arrays.pick(loop.in_avals, level.in_mapped)
    alone = device.seconds(one + _idle_vector_work(loop.body))
    is_moved = [is_mapped and not stays for is_mapped, stays in zip(level.in_mapped, serial.staying(loop))]
    moved = arrays.pick(loop.in_avals, is_moved)
    fetch, visit = (device.seconds(Work(bytes=4 * sum(map(arrays.nbytes, avals)))) for avals in (own, moved))
    is_one_kernel = is_cpu and one.bytes < _ONE_KERNEL
    if not is_one_kernel:
        alone += launches
        visit += 2 * kernel * len(moved)
    fixed = batch.fixed + launches + 2 * kernel
    return Prices(fixed, max(batch.per_lane, 1e-12), alone, launches, fetch, visit + kernel / 10, is_one_kernel)


def stages(cost: Prices, lanes: int, device: Constants) -> Stages:
    # A chunk that hides its fixed cost. Finding each takes a look at all lanes, so there must not be many.
    chunk = min(max(_rounded(cost.fixed / cost.per_lane), -(-lanes // 64)), lanes // 4)
    if chunk > 1 and 2 * cost.masked(chunk) < cost.masked(lanes):
        fetch = cost.fetch + device.lane_seconds * (1 + lanes / chunk / _LOOKS_IN_A_FETCH)
        # A chunk is from three quarters full to full, and a lane is fetched about four times.
        in_chunk = cost.masked(chunk) / (0.875 * chunk) + 4 * fetch / work.WHILE_TRIPS
        if 2 * in_chunk < cost.alone:
            last_few = min(_rounded(cost.masked(chunk) / cost.alone), chunk * 3 // 4)
            last_few = last_few if last_few >= _WORTH_A_STAGE else 0
            few = min(_rounded(cost.masked(lanes) / in_chunk), lanes)
            return Stages(few, _rounded((lanes * device.lane_seconds + chunk * cost.fetch) / in_chunk), chunk, last_few)
    few = min(_rounded(cost.masked(lanes) / cost.alone), lanes)
    is_close = cost.is_one_kernel and cost.alone < _CLOSE * cost.per_lane
    trial = min(lanes // 32, _TRIAL) if is_close and lanes >= 128 else 0
    estimates = cost.is_one_kernel and lanes > _MANY and few >= lanes // 8
    return Stages(few, _rounded(lanes * cost.visit / cost.alone), 0, 0, trial, estimates)


def needs_no_batch(loop: Loop, cost: Prices) -> bool:
    """Whether one lane after another beats the batch even if all lanes are equally long."""
    lanes = loop.lane_count
    return _MARGIN * lanes * (cost.alone + cost.visit / loop.trips) < cost.masked(lanes)


def resting_share(loop: Loop, device: Constants) -> float:
    """How much of a trip lies in inner loops, which shrink their own batches."""
    inner = sum(device.seconds(work.of_eqn(eqn)) for eqn in masked.resting(loop))
    return inner / max(device.seconds(work.of_jaxpr(loop.body)), 1e-12)


def _rounded(count: float) -> int:
    """To two binary digits, so that noise in the constants rarely changes the program."""
    whole = min(int(count), 1 << 29)
    spare = max(whole.bit_length() - 2, 0)
    return whole >> spare << spare


def _kernels(body: Jaxpr) -> float:
    """Pointwise operations fuse into the outputs and into the other operations."""
    return len(body.out_avals) + _unfused(body)


def _unfused(body: Jaxpr) -> float:
    """An inner loop starts its kernels again on each of its trips."""
    total = 0.0
    for eqn in body.eqns:
        repeats = table.kind(eqn) in (*table.LOOPS, Kind.SCAN) and not eqn.params.get("lanes")
        count = _kernels if repeats else _unfused
        inner = sum(map(count, jaxprs.children(eqn))) * (work.repeats(eqn) if repeats else 1)
        total += inner + (table.kind(eqn) not in table.FUSED)
    return total


def _idle_vector_work(body: Jaxpr) -> Work:
    """What a lane that runs alone loses on operations too small to fill a vector register."""
    total = Work()
    for eqn in body.eqns:
        if inner := jaxprs.children(eqn):
            total += sum(map(_idle_vector_work, inner), Work()) * work.repeats(eqn)
        elif 0 < (size := max((arrays.size(jax_core.aval_of(x)) for x in eqn.invars), default=0)) < _VECTOR:
            total += Work(effort=work.of_eqn(eqn).effort * (_VECTOR / size - 1))
    return total
