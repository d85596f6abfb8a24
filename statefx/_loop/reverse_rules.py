"""Reverse mode: a forward pass that keeps checkpoints, and a backward pass that recomputes from them.

One trip is linearised into two jaxprs. `forward` gives the next carry and residuals, and `linear` maps
tangents through the trip. The forward pass runs `forward` for its carry alone, with its effects. The backward
pass runs it again, quietly, for the carry or for the residuals, and transposes `linear`.

JAX asks for this in two ways. `jax.grad` and `jax.vjp` linearise the loop, and the checkpoints are taken as it
first runs. `jax.checkpoint` and `custom_jvp` rules push tangents through the loop and then transpose that;
they recompute in any case, and the checkpoints are taken when they do.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from statefx._compat import jax_core, jax_transforms
from statefx._compat.jax_core import Jaxpr
from statefx._jaxpr import arrays, effects, fixed_points, jaxprs, local_refs
from statefx._jaxpr.arrays import pick, place
from statefx._lanes.summing import additions
from statefx._loop import blocks, checkpoints, gradient_totals, lockstep, partial_eval_rules, recomputation
from statefx._loop.loop import Loop
from statefx._mesh import casts, partial_sums


class _Residuals(NamedTuple):
    consts: list[jax.Array]
    lane_trips: jax.Array  # Saved, since the flags could round another way when they are computed again.
    tape: checkpoints.Tape


@dataclasses.dataclass(frozen=True)
class _Linearised:
    """One trip of all the lanes of a loop."""

    loop: Loop
    forward: Jaxpr  # (live, *consts, *carry) -> (going, *carry, *residuals)
    linear: Jaxpr  # (*residuals, *tangents of constants, *tangents of carries) -> tangents of carries

    @property
    def residual_count(self) -> int:
        return len(self.forward.out_avals) - len(self.loop.body.out_avals)

    @functools.cached_property
    def again(self) -> recomputation.Trip:
        """Only the carries that the residuals depend on, in this trip or a later one, are saved and recomputed."""

        def needed(saved: list[bool]) -> tuple[list[bool], Jaxpr]:
            both, used = recomputation.part(self.forward, [False, *saved, *[True] * self.residual_count])
            return self.loop.split(used[1:])[1], both

        saved, both = fixed_points.over_trips([False] * len(self.loop.out_avals), needed)
        recomputation.refuse_unrepeatable(self.loop, both)
        both, _ = jax_core.dce(both, [True] * len(both.out_avals), keep=[True] * (1 + self.loop.const_count) + saved)
        return recomputation.Trip(both, saved)


def _record(trip: _Linearised, going: jax.Array, operands: Sequence[jax.Array]) -> tuple[list[jax.Array], _Residuals]:
    loop = trip.loop
    consts, init = loop.split(arrays.conform_all(operands, loop.operand_avals()))
    wanted = [True] * len(loop.body.out_avals) + [False] * trip.residual_count
    forward, _ = jax_core.dce(trip.forward, wanted, keep=True)

    def step(state: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        live, lane_trips, *carry = state
        going, *carry = jaxprs.run(forward, live, *consts, *carry)
        going = jnp.asarray(going)  # A constant comes out as a Python value.
        return going.any(), [going, lane_trips + live.astype(jnp.int32), *carry]

    start = [going, jnp.zeros_like(going, jnp.int32), *init]
    saved = [False, False, *trip.again.saved]
    (_, lane_trips, *outs), tape = checkpoints.record(loop, going.any(), step, start, saved, trip.again.block)
    return outs, _Residuals(consts, lane_trips, tape)


def _pull_back(trip: _Linearised, residuals: _Residuals, cotangents: Sequence[Any]) -> list[Any]:
    """From the cotangents of the carries that have tangents, those of all the inputs of `linear` that do."""
    consts, lane_trips, tape = residuals
    const_count = len(trip.linear.in_avals) - trip.residual_count - len(cotangents)
    # A carry with no cotangent gets no zeros either: zero times an infinite derivative would be NaN.
    given = [type(ct) is not ad.Zero for ct in cotangents]
    varying = jax_core.varying(jax.typeof(lane_trips))
    linear = casts.keep_local(trip.linear, varying)  # A custom rule is traced after the call, with casts of its own.

    def transposed(given: list[bool]) -> tuple[list[bool], tuple[Jaxpr, list[bool]]]:
        pull, reached = jax_transforms.transposed(linear, trip.residual_count, given, [False] * const_count + given)
        return reached[const_count:], (pull, reached)

    pull, reached = fixed_points.over_trips(given, transposed)[1]
    pull = partial_sums.deferred(
        pull, sum(reached[const_count:]), varying, f"The body of the loop at {trip.loop.site.source}"
    )

    pull, again = additions.in_place(pull), trip.again

    def rerun(jaxpr: Jaxpr, time: jax.Array, carry: list[jax.Array]) -> list[jax.Array]:
        return jaxprs.run(jaxpr, time < lane_trips, *consts, *carry)

    def undo(own: list[jax.Array], gradient: list[jax.Array]) -> list[jax.Array]:
        return gradient_totals.run_adding(pull, [*own, *gradient[summed:]], gradient[:summed])

    def retreat(start: jax.Array, stop: jax.Array, carry: list[jax.Array], gradient: list[jax.Array]) -> Any:
        if again.block == 1:
            return undo(rerun(again.residuals, start, carry), gradient)
        fixed = place(rerun(again.fixed, start, carry), [not flag for flag in again.varies], again.varies)
        run = functools.partial(rerun, again.logging)
        undo_logged = lambda logged, gradient: undo(place(logged, again.varies, fixed), gradient)
        return blocks.retreat(trip.loop, again, run, undo_logged, start, stop, carry, gradient)

    summed = sum(reached[:const_count])
    avals = [aval.to_ct_aval() for aval in trip.linear.in_avals[trip.residual_count :]]
    start = [
        arrays.zeros(aval) if type(ct) is ad.Zero else arrays.conform(ct, aval)
        for ct, aval in pick(zip([*map(ad.Zero, avals[:const_count]), *cotangents], avals), reached)
    ]
    pulled = checkpoints.sweep(trip.loop, tape, functools.partial(rerun, again.advance), retreat, start, again.block)
    return place(pulled, reached, [None] * len(reached))


def linearize(
    loop: Loop, has_tangent: Sequence[bool], going: jax.Array, *operands: Any
) -> tuple[list[Any], list[bool], _Residuals, Callable[..., list[Any]]]:
    loop = loop.with_bodies(local_refs.without_local_refs)
    going = jnp.asarray(going)
    step = lockstep.step(loop, jax.typeof(going))
    consts, carry = loop.split([flag and arrays.is_inexact(aval) for flag, aval in zip(has_tangent[1:], loop.in_avals)])

    def linearised(carry: list[bool]) -> tuple[list[bool], _Linearised]:
        forward, linear, (_, *after) = jax_transforms.linearize(step, [False, *consts, *carry], True, [False, *carry])
        return after, _Linearised(loop, forward, linear)

    carry, trip = fixed_points.over_trips(carry, linearised)
    outs, residuals = _record(trip, going, operands)
    out_avals = [aval.to_tangent_aval() for aval in loop.result_avals()]

    def pull_back(residuals: _Residuals, cotangents: Sequence[Any]) -> list[Any]:
        with loop.call_context():
            return _pull_back(trip, residuals, cotangents)

    def tangents(residuals: _Residuals, _: Any, *dots: Any) -> list[Any]:
        given = map(ad.instantiate_zeros, pick(dots, [*consts, *carry]))
        results = jax_transforms.to_be_transposed(pull_back, residuals, list(given), pick(out_avals, carry))
        return place(results, carry, map(ad.Zero, out_avals))

    return outs, carry, residuals, tangents


def transpose(joint: Loop, cotangents: Sequence[Any], going: jax.Array, *operands: Any) -> list[Any]:
    """The loop carries values and tangents together, and is linear in the tangents."""
    undefined = [ad.is_undefined_primal(x) for x in operands]
    split = partial_eval_rules.split(joint, undefined)
    assert split is not None, "The number of trips depends on a tangent."
    _, linear_carries = joint.split(split.is_unknown)
    going = jnp.asarray(going)
    step = lockstep.step(joint, jax.typeof(going))
    forward, linear = jax_core.unzip(step, [False, *split.is_unknown], [False, *linear_carries])
    trip = _Linearised(split.known_loop(), effects.quiet(forward), linear)

    _, residuals = _record(trip, going, pick(operands, split.is_known))
    pulled = _pull_back(trip, residuals, pick(cotangents, linear_carries))
    results = place(pulled, split.is_unknown, [None] * len(operands))
    return [None, *(ct if flag else None for ct, flag in zip(results, undefined))]
