"""Derivatives of a conditional are conditionals on the same index.

The tangent recomputes its branch from the operands. So nothing is saved for a branch that is not
taken, and shared weights are never saved for each lane or each step of a scan. Only a branch with
effects, which must run once, saves its residuals; and rows looked up in large state are saved, not
the state. See `reuse` for where recomputing is undone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.interpreters import ad

from statefx._compat import jax as compat
from statefx._compat.jax import Aval, Jaxpr
from statefx._ir import analysis, arrays, jaxprs, lanewise
from statefx._ir.arrays import pick, place
from statefx._ir.conditional import Conditional, Lift
from statefx._primitive import devices, residuals
from statefx._primitive.branch import bind, branch_p, widen


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[list[Any], list[Any]]:
    cond = Conditional(**params)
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
    count = len(inexact)
    nonzero = _nonzero([analysis.zero_outputs(jaxpr)[count:] for jaxpr in both])
    moved = place(nonzero, inexact, [False] * count)
    out_avals = [aval.to_tangent_aval() for aval in pick(cond.out_avals, moved)]
    lanes = tuple(
        level._replace(
            in_axes=(*level.in_axes, *pick(level.in_axes, moving)), out_axes=tuple(pick(level.out_axes, moved))
        )
        for level in cond.lanes
    )
    tangent = cond.replace(lanes=lanes, role=_role(cond, "tangent"))
    args = [*operands, *pick(tangents, moving)]
    wanted, avals = [effectful] * count + nonzero, [*(cond.out_avals if effectful else ()), *out_avals]
    branches = tuple(jaxprs.widened(_keep(jaxpr, wanted, avals), own, in_avals) for jaxpr, own in zip(both, reads))
    if effectful:
        outs, dots = _saving(cond, tangent, branches, index, args)
    else:
        lifts = tuple(_tangent_lift(branch, lift, moving, moved) for branch, lift in zip(cond.branches, cond.lifts))
        outs = branch_p.bind(*primals, **params) if outs is None else outs
        dots = bind(tangent.replace(branches=branches, lifts=lifts), index, args)
    return outs, place(dots, moved, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outs])


def _role(cond: Conditional, step: str) -> str:
    if step == "backward" and cond.role.endswith("tangent"):
        return cond.role.removesuffix("tangent") + step
    return step if cond.role == "forward" else f"{cond.role}.{step}"


def _nonzero(zeros: Sequence[Sequence[bool]]) -> list[bool]:
    return [not all(flags) for flags in zip(*zeros)]


def _keep(jaxpr: Jaxpr, wanted: Sequence[bool], avals: Sequence[Aval]) -> Jaxpr:
    """The wanted outputs, in types that all branches share."""
    part = compat.dce(jaxpr, wanted, keep=True)[0]
    if part.out_avals == list(avals):
        return part
    return compat.trace(lambda *xs: arrays.conform_all(jaxprs.run(part, *xs), avals), part.in_avals)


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
        primal = lanewise.over_lanes(branch, lift, either, widen(out_mapped, moved, branch))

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
    late_in = [i >= n_in for i in range(len(args))]
    pairs = [compat.unzip(j, late_in, [i >= n_out for i in range(len(j.out_avals))]) for j in both]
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


class _Pulled(NamedTuple):
    """The transpose of one branch, over only what it uses."""

    jaxpr: Jaxpr
    reads: list[bool]  # Of the backward conditional's operands.
    reaches: list[bool]  # Of the linear operands.

    def fitted(self, in_avals: Sequence[Aval], wanted: Sequence[bool], out_avals: Sequence[Aval]) -> Jaxpr:
        """As a branch among the others: it gives zeros to the `wanted` operands that it does not reach."""
        own = pick(self.reaches, wanted)
        part = _keep(self.jaxpr, pick(wanted, self.reaches), pick(out_avals, own))

        def padded(*xs: Any) -> list[Any]:
            outs, zeros = iter(jaxprs.run(part, *xs)), functools.cache(arrays.zeros)
            return [next(outs) if flag else zeros(aval) for flag, aval in zip(own, out_avals)]

        return jaxprs.widened(part if all(own) else compat.trace(padded, part.in_avals), self.reads, in_avals)


def _transpose(cotangents: Sequence[Any], index: Any, *operands: Any, **params: Any) -> list[Any]:
    cond = Conditional(**params)
    linear = [ad.is_undefined_primal(x) for x in operands]
    fixed = [not flag for flag in linear]
    given = [type(ct) is not ad.Zero for ct in cotangents]
    axes = compat.varying(jax.typeof(index))
    in_avals = [*pick(cond.in_avals, fixed), *(aval.to_ct_aval() for aval in pick(cond.out_avals, given))]
    specs = pick(cond.in_avals, linear)

    def pulled(branch: Jaxpr) -> _Pulled:
        narrow, used = jaxprs.narrowed(branch)
        reads, reaches = [*pick(used, fixed), *[True] * sum(given)], pick(used, linear)
        pull = functools.partial(
            _pull, functools.partial(jaxprs.run, narrow), pick(linear, used), given, pick(specs, reaches)
        )
        return _Pulled(devices.keep_local(compat.trace(pull, pick(in_avals, reads)), axes), reads, reaches)

    parts = list(map(pulled, cond.branches))
    nonzero = _nonzero([place(analysis.zero_outputs(part.jaxpr), part.reaches, [True] * len(specs)) for part in parts])
    reached = place(nonzero, linear, [False] * len(linear))
    out_avals = [aval.to_ct_aval() for aval in pick(specs, nonzero)]
    lanes = tuple(
        level._replace(
            in_axes=(*pick(level.in_axes, fixed), *pick(level.out_axes, given)),
            out_axes=tuple(pick(level.in_axes, reached)),
        )
        for level in cond.lanes
    )
    backward = cond.replace(
        branches=tuple(part.fitted(in_avals, nonzero, out_avals) for part in parts),
        lifts=tuple(_pullback_lift(*pair, linear, given, nonzero, axes) for pair in zip(cond.branches, cond.lifts)),
        lanes=lanes,
        role=_role(cond, "backward"),
    )
    outs = bind(backward, index, [*pick(operands, fixed), *pick(cotangents, given)])
    return [None, *place(outs, reached, [None] * len(reached))]


def _pull(
    fun: Callable[..., list[Any]], linear: Sequence[bool], given: Sequence[bool], specs: Sequence[Aval], *args: Any
) -> list[Any]:
    """The cotangents of the `linear` operands, from the other operands and the `given` cotangents."""
    count = len(linear) - len(specs)
    operands = place(args[:count], [not flag for flag in linear], [None] * len(linear))
    transposed = jax.linear_transpose(
        lambda *xs: pick(fun(*place(xs, linear, operands)), given), *map(arrays.zeros, specs)
    )
    return list(transposed(list(args[count:])))


def _pullback_lift(
    branch: Jaxpr,
    lift: Lift | None,
    linear: Sequence[bool],
    given: Sequence[bool],
    nonzero: Sequence[bool],
    axes: frozenset[Any],
) -> Lift | None:
    if lift is None and analysis.contains(branch, "custom_lin"):
        return None  # What a custom_vjp leaves in a tangent cannot be batched.
    count = linear.count(False)

    def build(in_mapped: Sequence[bool], out_mapped: Sequence[bool]) -> Callable[..., list[Any]]:
        linear_mapped = place(out_mapped, nonzero, [False] * len(nonzero))
        own, pulled = iter(in_mapped[:count]), iter(linear_mapped)
        mapped = [next(pulled if flag else own) for flag in linear]
        forward = lanewise.over_lanes(branch, lift, mapped, widen(in_mapped[count:], given, branch))

        def pull(live: jax.Array, *args: Any) -> list[Any]:
            avals = pick(branch.in_avals, linear)
            mesh_axis = jax.typeof(live).sharding.spec[0]
            specs = [arrays.with_lanes(a, len(live), 0 if m else None, mesh_axis) for a, m in zip(avals, linear_mapped)]
            cts = [lanewise.masked(live, ct) if m else ct for ct, m in zip(args[count:], in_mapped[count:])]
            return pick(_pull(functools.partial(forward, live), linear, given, specs, *args[:count], *cts), nonzero)

        def fun(*args: Any) -> list[Any]:
            return jaxprs.run(devices.keep_local(compat.trace(pull, list(map(jax.typeof, args))), axes), *args)

        return fun if axes else pull

    return Lift(build)


ad.primitive_jvps[branch_p] = _jvp
ad.primitive_transposes[branch_p] = _transpose
