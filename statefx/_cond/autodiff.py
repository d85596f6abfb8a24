"""Derivatives of a conditional are conditionals on the same index.

The tangent recomputes its branch from the operands. So nothing is saved for a branch that is not
taken, and shared weights are never saved for each lane or each step of a scan. Only a branch with
effects, which must run once, saves its residuals; and rows looked up in large state are saved, not
the state. See `reuse` for where recomputing is undone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import ad

from statefx._cond import custom, derived, lanewise, residuals
from statefx._cond.conditional import Conditional, Lift
from statefx._cond.primitive import bind, branch_p, widen
from statefx._jaxpr import analysis, arrays, compat, jaxprs
from statefx._jaxpr.arrays import pick, place
from statefx._jaxpr.compat import Jaxpr


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[list[Any], list[Any]]:
    cond = Conditional(**params)
    cond = cond.replace(branches=tuple(map(compat.without_local_refs, cond.branches)))
    (index, *operands), tangents = primals, tangents[1:]
    moving = [type(t) is not ad.Zero and arrays.is_inexact(a) for t, a in zip(tangents, cond.in_avals)]
    effectful, outs = any(map(analysis.has_effects, cond.branches)), None
    axes = compat.varying(jax.typeof(index))
    if not effectful and not any(cond.lifts) and (halves := residuals.save_reads(cond.branches, moving, axes)):
        outs, saved, cond = _run_early(cond, cond, halves, index, operands)
        operands, tangents, moving = [*operands, *saved], [*tangents, *saved], moving + [False] * len(saved)
    inexact = [arrays.is_inexact(aval) for aval in cond.out_avals]
    in_avals = [*cond.in_avals, *(aval.to_tangent_aval() for aval in pick(cond.in_avals, moving))]

    def pushed(branch: Jaxpr) -> tuple[Jaxpr, list[bool]]:
        narrow, used = jaxprs.narrowed(branch)
        reads = [*used, *pick(used, moving)]
        push = functools.partial(_push, functools.partial(jaxprs.run, narrow), pick(moving, used), inexact)
        return compat.trace(push, pick(in_avals, reads)), reads

    both, reads = zip(*map(pushed, cond.branches))
    effectful, count = any(map(analysis.has_effects, both)), len(inexact)  # A custom rule may add effects.
    nonzero = derived.nonzero([analysis.zero_outputs(jaxpr)[count:] for jaxpr in both])
    moved = place(nonzero, inexact, [False] * count)
    out_avals = [aval.to_tangent_aval() for aval in pick(cond.out_avals, moved)]
    lanes = tuple(
        level._replace(
            in_axes=(*level.in_axes, *pick(level.in_axes, moving)), out_axes=tuple(pick(level.out_axes, moved))
        )
        for level in cond.lanes
    )
    tangent = cond.replace(lanes=lanes, role=cond.role_after("tangent"))
    args = [*operands, *pick(tangents, moving)]
    wanted, avals = [effectful] * count + nonzero, [*(cond.out_avals if effectful else ()), *out_avals]
    branches = tuple(
        jaxprs.widened(derived.keep(jaxpr, wanted, avals), own, in_avals) for jaxpr, own in zip(both, reads)
    )
    if effectful:
        outs, dots = _saving(cond, tangent, branches, index, args)
    else:
        lifts = tuple(_tangent_lift(branch, lift, moving, moved) for branch, lift in zip(cond.branches, cond.lifts))
        if any(map(custom.has_rules, cond.branches)):
            ruled = (_outputs(jaxpr, own[: len(operands)], cond) for jaxpr, own in zip(both, reads))
            outs = bind(cond.replace(branches=tuple(ruled)), index, operands)
        elif outs is None:
            outs = branch_p.bind(*primals, **params)
        dots = bind(tangent.replace(branches=branches, lifts=lifts), index, args)
    return outs, place(dots, moved, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outs])


def _outputs(both: Jaxpr, used: Sequence[bool], cond: Conditional) -> Jaxpr:
    """The part of a differentiated branch that gives its outputs. `used` says which operands it takes."""
    count = len(cond.out_avals)
    early, _ = _unzip(both, sum(used), count)
    part = derived.keep(early, [i < count for i in range(len(early.out_avals))], cond.out_avals)
    return jaxprs.widened(part, used, cond.in_avals)


def _unzip(both: Jaxpr, operands: int, outputs: int) -> tuple[Jaxpr, Jaxpr]:
    late_in = [i >= operands for i in range(len(both.in_avals))]
    return compat.unzip(both, late_in, [i >= outputs for i in range(len(both.out_avals))])


def _push(fun: Callable[..., list[Any]], moving: Sequence[bool], moved: Sequence[bool], *args: Any) -> list[Any]:
    """The outputs of `fun`, then the tangents of the `moved` ones."""
    operands, tangents = args[: len(moving)], args[len(moving) :]

    def of_moving(*xs: Any) -> tuple[list[Any], list[Any]]:
        outs = fun(*place(xs, moving, operands))
        return pick(outs, moved), outs

    _, dots, outs = jax.jvp(of_moving, pick(operands, moving), list(tangents), has_aux=True)
    return [*outs, *dots]


def _tangent_lift(branch: Jaxpr, lift: Lift | None, moving: Sequence[bool], moved: Sequence[bool]) -> Lift:
    def build(in_mapped: Sequence[bool], out_mapped: Sequence[bool]) -> Callable[..., list[Any]]:
        own, dots = in_mapped[: len(moving)], place(in_mapped[len(moving) :], moving, [False] * len(moving))
        either = [a or b for a, b in zip(own, dots)]  # A value and its tangent need one shape.
        primal = lanewise.over_lanes(
            branch, lift or custom.lane_by_lane(branch, moving), either, widen(out_mapped, moved, branch)
        )

        def fun(live: jax.Array, *args: Any) -> list[Any]:
            needs = [*either, *pick(either, moving)]
            wide = [lax.broadcast(x, live.shape) if need > has else x for x, need, has in zip(args, needs, in_mapped)]
            return _push(functools.partial(primal, live), moving, moved, *wide)[len(moved) :]

        return fun

    return Lift(build)


def _saving(
    cond: Conditional, tangent: Conditional, both: Sequence[Jaxpr], index: Any, args: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Outputs and tangents, with each branch run once and its residuals passed on."""
    n_in, n_out = len(cond.in_avals), len(cond.out_avals)
    pairs = [_unzip(jaxpr, n_in, n_out) for jaxpr in both]
    halves = residuals.pass_on(pairs, n_out, compat.varying(jax.typeof(index)))
    outs, saved, tangent = _run_early(cond, tangent, halves, index, args[:n_in])
    return outs, bind(tangent, index, [*args, *saved])


def _run_early(
    first: Conditional, second: Conditional, halves: residuals.Halves, index: Any, operands: Sequence[Any]
) -> tuple[list[Any], list[Any], Conditional]:
    """The outputs of `first`, what it saves, and `second` made to take that after its own operands."""
    front, lifts, count = (0,) * len(halves.saved), (None,) * len(halves.early), len(first.out_avals)
    lanes = tuple(level._replace(out_axes=level.out_axes + front) for level in first.lanes)
    results = bind(first.replace(branches=halves.early, lifts=lifts, lanes=lanes), index, operands)
    lanes = tuple(level._replace(in_axes=level.in_axes + front) for level in second.lanes)
    return results[:count], results[count:], second.replace(branches=halves.late, lifts=lifts, lanes=lanes)


ad.primitive_jvps[branch_p] = _jvp
