"""The transpose of a tangent conditional is a conditional on the same index."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import ad

from statefx._cond import derived, lanewise
from statefx._cond.conditional import Conditional, Lift
from statefx._cond.primitive import bind, branch_p, widen
from statefx._jaxpr import analysis, arrays, compat, devices, jaxprs
from statefx._jaxpr.arrays import pick, place
from statefx._jaxpr.compat import Aval, Jaxpr


class _Pulled(NamedTuple):
    """The transpose of one branch, over only what it uses."""

    jaxpr: Jaxpr
    reads: list[bool]  # Of the backward conditional's operands.
    reaches: list[bool]  # Of the linear operands.

    def fitted(self, in_avals: Sequence[Aval], wanted: Sequence[bool], out_avals: Sequence[Aval]) -> Jaxpr:
        """As a branch among the others: it gives zeros to the `wanted` operands that it does not reach."""
        own = pick(self.reaches, wanted)
        part = derived.keep(self.jaxpr, pick(wanted, self.reaches), pick(out_avals, own))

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
    nonzero = derived.nonzero(
        [place(analysis.zero_outputs(part.jaxpr), part.reaches, [True] * len(specs)) for part in parts]
    )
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
        role=cond.role_after("backward"),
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
    if lift is None and any(e.primitive.name == "custom_lin" for e in jaxprs.walk(branch)):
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


ad.primitive_transposes[branch_p] = _transpose
