"""Lowerings for a batched index that run a branch only on the lanes that take it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from statefx._cond import lanewise, masked, pricing, scalar
from statefx._cond.conditional import Conditional
from statefx._cost import work
from statefx._cost.calibration import Constants
from statefx._jaxpr import analysis, arrays, compat, jaxprs

_LIKELY = 0.2  # The rate from which a pass over all lanes is worth compiling.


def loop(cond: Conditional, index: jax.Array, operands: Sequence[Any]) -> list[Any]:
    """One lane after another, in order."""
    (level,) = cond.lanes
    aliases = cond.aliases()

    def step(lane: jax.Array, outs: list[Any]) -> list[Any]:
        current = scalar.read_from(outs, aliases, operands)
        args = [x if a is None else lax.dynamic_index_in_dim(x, lane, a, False) for x, a in zip(current, level.in_axes)]
        results = scalar.switch(cond.replace(lanes=()), lax.dynamic_index_in_dim(index, lane, 0, False), args)
        return [
            out + x if axis is None else lax.dynamic_update_index_in_dim(out, x, lane, axis)
            for out, x, axis in zip(outs, results, level.out_axes)
        ]

    return lax.fori_loop(0, level.size, step, scalar.starting_values(cond, aliases, operands))


def gather(
    cond: Conditional, index: jax.Array, operands: Sequence[Any], *, device: Constants, compact: bool
) -> list[Any]:
    """Sorts the lanes by branch, and feeds each branch its own in chunks until none is left.

    A branch that many lanes may take also gets one pass over all of them. A `compact` conditional
    does without, so that nested ones do not multiply.
    """
    (level,) = cond.lanes
    costs = [pricing.profile(cond, b, level.in_mapped, level.out_mapped, device) for b in range(len(cond.branches))]
    outs, aliases, done = _start(cond, index, operands, costs, device)
    queue = _Queue(index, done, len(costs))
    at = arrays.vary(jnp.int32(0), compat.varying(jax.typeof(index)))
    for b in (b for b in range(len(costs)) if b != done):
        passes = _Passes(cond, b, aliases, operands)
        size, whole_above = pricing.chunks(costs[b], level.size, device)
        if whole_above is not None and not compact and cond.site.rates[b] >= _LIKELY:
            whole = functools.partial(_all_at_once, passes, queue, scalar.takes(index, b))
            at, *outs = scalar.when(queue.takes(b, at + whole_above), whole, [at, *outs])
        at, *outs = _in_chunks(passes, queue, size, _shares_work(cond, b, costs[b]), [at, *outs])
    return outs


def eagerly(cond: Conditional, index: jax.Array, operands: Sequence[Any]) -> list[Any]:
    """Outside `jit`: shapes do not depend on the index, so no operation is compiled twice."""
    aliases = cond.aliases()
    outs = scalar.starting_values(cond, aliases, operands)
    for b in range(len(cond.branches)):
        if (live := scalar.takes(index, b)).any():
            outs = _Passes(cond, b, aliases, operands).whole(live, live.argmax().astype(jnp.int32), outs)
    return outs


def _start(
    cond: Conditional, index: jax.Array, operands: Sequence[Any], costs: Sequence[pricing.Profile], device: Constants
) -> tuple[list[Any], list[int | None], int | None]:
    """The first outputs, the operands that they are, and the cheap branch that they already answer for."""
    aliases = cond.aliases()
    b = min(range(len(costs)), key=lambda b: costs[b].per_lane)
    written = work.Work(bytes=4 * sum(map(arrays.nbytes, arrays.pick(cond.out_avals, cond.lanes[0].out_mapped))))
    if costs[b].per_lane > device.lane_seconds + device.seconds(written) or _shares_work(cond, b, costs[b]):
        return scalar.starting_values(cond, aliases, operands), aliases, None
    aliases = [alias if alias == source else None for alias, source in zip(aliases, analysis.sources(cond.branches[b]))]
    results = masked.whole_pass(cond, b, scalar.takes(index, b), operands)
    starts = scalar.starting_values(cond, aliases, operands)
    return [x if alias is None else start for x, start, alias in zip(results, starts, aliases)], aliases, b


def _shares_work(cond: Conditional, b: int, cost: pricing.Profile) -> bool:
    """Whether a branch may do work on shared values that must not run for nothing, or for each chunk."""
    return cost.shared_flops > 1e4 or analysis.hazard(cond.branches[b]) is not None


class _Queue:
    """The lanes in the order of their branches. One sorted key holds both, which spares counting them:
    every small operation is one more kernel to compile."""

    def __init__(self, index: jax.Array, done: int | None, branches: int) -> None:
        self.length, self.bits = len(index), len(index).bit_length()
        self.last = max(b for b in range(branches) if b != done)
        rank = index.astype(jnp.int32)
        rank = rank if done is None else jnp.where(rank == done, branches, rank)
        keys = rank << self.bits | lax.iota(jnp.int32, self.length)
        # Keys of no branch close the queue, so that no window is moved back to fit.
        padded = lax.pad(keys, jnp.int32(2**31 - 1), [(0, pricing.largest_chunk(self.length), 0)])
        self.keys = lax.sort(padded, is_stable=False)

    def window(self, b: int, at: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        """Which of `size` places from `at` hold a lane of branch `b`, and those lanes, padded with the first."""
        keys = lax.dynamic_slice_in_dim(self.keys, at, size, allow_negative_indices=False)
        live = keys >> self.bits == b
        return live, jnp.where(live, keys, self._key(at)) & (1 << self.bits) - 1

    def takes(self, b: int, at: jax.Array) -> jax.Array:
        return self._key(at) >> self.bits == b

    def lane(self, at: jax.Array) -> jax.Array:
        return self._key(at) & (1 << self.bits) - 1

    def after(self, b: int, at: jax.Array, live: jax.Array) -> jax.Array:
        """Where the next pass starts. After the last branch, it does no harm to overshoot."""
        return at + (len(live) if b == self.last else live.sum(dtype=jnp.int32))

    def _key(self, at: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(self.keys, at, 0, False, allow_negative_indices=False)


class _Passes:
    """Runs one branch on some lanes, and writes their results into the outputs.

    Padding repeats a lane that really takes the branch, so it can neither hang nor add a NaN.
    """

    def __init__(self, cond: Conditional, b: int, aliases: Sequence[int | None], operands: Sequence[Any]) -> None:
        self.cond, self.b, self.aliases, self.operands = cond, b, aliases, operands
        (self.level,), branch = cond.lanes, cond.branches[b]
        self.lift = lanewise.needed_lift(branch, cond.lifts[b], self.level.out_mapped)
        self.step = lanewise.over_lanes(branch, self.lift, self.level.in_mapped, self.level.out_mapped)
        self.untouched = [
            is_zero if axis is None else alias is not None and alias == source
            for axis, alias, source, is_zero in zip(
                self.level.out_axes, aliases, analysis.sources(branch), analysis.zero_outputs(branch)
            )
        ]

    def _rows(self, lanes: jax.Array, outs: list[Any]) -> list[Any]:
        current = scalar.read_from(outs, self.aliases, self.operands)
        return [x if axis is None else _take(x, lanes, axis) for x, axis in zip(current, self.level.in_axes)]

    def whole(self, live: jax.Array, first: jax.Array, outs: list[Any]) -> list[Any]:
        lanes = jnp.where(live, jnp.arange(len(live), dtype=jnp.int32), first)
        results = masked.lanes_back(self.cond, self.step(live, *self._rows(lanes, outs)))
        return masked.merge(self.cond, live, results, outs)

    def chunk(self, step: Callable[..., list[Any]], live: jax.Array, lanes: jax.Array, outs: list[Any]) -> list[Any]:
        results = step(live, *self._rows(lanes, outs))
        # Padding writes its lane's result again, unless a lift has zeroed it: then it goes out of bounds.
        targets = jnp.where(live, lanes, self.level.size) if self.lift else lanes
        return [
            out if skip else out + x if axis is None else _put(out, x, targets, axis)
            for out, x, axis, skip in zip(outs, results, self.level.out_axes, self.untouched)
        ]


def _all_at_once(passes: _Passes, queue: _Queue, live: jax.Array, carry: list[Any]) -> list[Any]:
    at, *outs = carry
    return [queue.after(passes.b, at, live), *passes.whole(live, queue.lane(at), outs)]


def _in_chunks(passes: _Passes, queue: _Queue, size: int, shares_work: bool, carry: list[Any]) -> list[Any]:
    cond, b, level = passes.cond, passes.b, passes.level

    def drain(step: Callable[..., list[Any]], carry: list[Any]) -> list[Any]:
        def chunk(carry: list[Any]) -> list[Any]:
            at, *outs = carry
            live, lanes = queue.window(b, at, size)
            return [queue.after(b, at, live), *passes.chunk(step, live, lanes, outs)]

        return lax.while_loop(lambda carry: queue.takes(b, carry[0]), chunk, carry)

    if not shares_work:
        return drain(passes.step, carry)
    step = lanewise.traced(cond.branches[b], cond.lifts[b], level.in_mapped, level.out_mapped, size)
    once, each = compat.unzip(step, [True, *level.in_mapped], [True] * len(level.out_axes))

    def share_then_drain(carry: list[Any]) -> list[Any]:
        shared = jaxprs.run(once, *(x for x, axis in zip(passes.operands, level.in_axes) if axis is None))
        return drain(lambda live, *xs: jaxprs.run(each, *shared, live, *arrays.pick(xs, level.in_mapped)), carry)

    return scalar.when(queue.takes(b, carry[0]), share_then_drain, carry)


def _take(x: jax.Array, lanes: jax.Array, axis: int) -> jax.Array:
    if len(lanes) == 1:
        rows = lax.dynamic_slice_in_dim(x, lanes[0], 1, axis)
    else:
        rows = x.at[(slice(None),) * axis + (lanes,)].get(**_indexing(x, "promise_in_bounds"))
    return jnp.moveaxis(rows, axis, 0)


def _put(out: jax.Array, rows: jax.Array, lanes: jax.Array, axis: int) -> jax.Array:
    rows = jnp.moveaxis(rows, 0, axis)
    if len(lanes) == 1:
        return lax.dynamic_update_slice_in_dim(out, rows, lanes[0], axis)
    return out.at[(slice(None),) * axis + (lanes,)].set(rows, **_indexing(out, "drop"))


def _indexing(x: jax.Array, mode: str) -> dict[str, Any]:
    sharding = jax.typeof(x).sharding
    placed = {"out_sharding": sharding} if any(sharding.spec) else {}
    return {"mode": mode, "wrap_negative_indices": False, **placed}
