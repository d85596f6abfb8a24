"""One branch as a function of many lanes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statefx._cond.conditional import Conditional, Lift
from statefx._jaxpr import analysis, arrays, compat, jaxprs
from statefx._jaxpr.compat import Eqn, Jaxpr
from statefx._lanes.batch import LANES


def over_lanes(
    branch: Jaxpr, lift: Lift | None, in_mapped: Sequence[bool], out_mapped: Sequence[bool]
) -> Callable[..., list[Any]]:
    """`fun(live, *operands)`, with lanes first. Outputs that are not mapped are summed over live lanes.

    With a lift, lanes that are not live must hold copies of live ones: they get zero cotangents,
    and zero times NaN would spoil the sums.
    """
    if lift is not None:
        return lift.build(in_mapped, out_mapped)
    return vmapped(lambda _, *xs: jaxprs.run(branch, *xs), branch, in_mapped, out_mapped)


def vmapped(
    one_lane: Callable[..., list[Any]], branch: Jaxpr, in_mapped: Sequence[bool], out_mapped: Sequence[bool]
) -> Callable[..., list[Any]]:
    """`over_lanes`, for a function `one_lane(live, *operands)` that computes the branch."""
    zero = analysis.zero_outputs(branch)

    def fun(live: jax.Array, *operands: Any) -> list[Any]:
        in_axes = (0, *(0 if flag else None for flag in in_mapped))
        outs = jax.vmap(one_lane, in_axes, axis_name=LANES)(live, *operands)
        return [
            x if mapped else arrays.zeros(aval) if is_zero else _sum(live, x)
            for x, mapped, aval, is_zero in zip(outs, out_mapped, branch.out_avals, zero)
        ]

    return fun


def _sum(live: jax.Array, x: jax.Array) -> jax.Array:
    return masked(live, x).sum(0, dtype=x.dtype)


def masked(live: jax.Array, x: jax.Array) -> jax.Array:
    return arrays.where(live, x, jnp.zeros_like(x))


def needed_lift(branch: Jaxpr, lift: Lift | None, out_mapped: Sequence[bool]) -> Lift | None:
    """The lift, if summing each lane's own outputs would be wasteful."""
    zero = analysis.zero_outputs(branch)
    summed = [not mapped and not is_zero for mapped, is_zero in zip(out_mapped, zero)]
    return lift if sum(map(arrays.size, arrays.pick(branch.out_avals, summed))) > 16 else None


def traced(
    branch: Jaxpr, lift: Lift | None, in_mapped: Sequence[bool], out_mapped: Sequence[bool], count: int
) -> Jaxpr:
    """`over_lanes` for `count` lanes, as a jaxpr with no dead code."""
    fun = over_lanes(branch, needed_lift(branch, lift, out_mapped), in_mapped, out_mapped)
    avals = [arrays.with_lanes(a, count, 0 if m else None) for a, m in zip(branch.in_avals, in_mapped)]
    jaxpr = compat.trace(fun, [jax.core.ShapedArray((count,), jnp.dtype(bool)), *avals])
    return compat.dce(jaxpr, [True] * len(out_mapped), keep=True)[0]


def on_all_lanes(eqn: Eqn) -> list[Jaxpr]:
    """Each branch of a conditional as plain `vmap` would run it, for reports."""
    cond = Conditional(**eqn.params)

    def batched(branch: Jaxpr) -> Jaxpr:
        fun = lambda *xs: jaxprs.run(branch, *xs)
        for level in cond.lanes[::-1]:
            fun = jax.vmap(fun, level.in_axes, axis_name=LANES, axis_size=level.size)
        return compat.trace(fun, cond.operand_avals())

    with compat.surroundings(eqn):
        return list(map(batched, cond.branches))
