"""Branches that hold a user's `custom_jvp` or `custom_vjp`, whose rules can do anything."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, Var

from statefx._cond import lanewise, rebuilding
from statefx._cond.conditional import Lift
from statefx._jaxpr import analysis, arrays, compat, devices, jaxprs, table
from statefx._jaxpr.compat import Eqn, Jaxpr

_VJP = "custom_vjp_call"


def has_rules(branch: Jaxpr) -> bool:
    """Whether the outputs may be others under differentiation, where they come from the rules."""
    return any(eqn.primitive.name in ("custom_jvp_call", _VJP) for eqn in jaxprs.walk(branch))


def lane_by_lane(branch: Jaxpr, moving: Sequence[bool]) -> Lift | None:
    """The branch over lanes, with each backward rule run for each lane and heeded only for live ones.

    A backward rule need not be linear. It may clip the sum over lanes, or make something of the zero
    cotangent that padding gets.
    """
    if not analysis.contains(branch, [table.Kind.CUSTOM_VJP]):
        return None

    def build(in_mapped: Sequence[bool], out_mapped: Sequence[bool]) -> Callable[..., list[Any]]:
        return lanewise.vmapped(functools.partial(_gated, branch, moving), branch, in_mapped, out_mapped)

    return Lift(build)


def _gated(jaxpr: Jaxpr, moving: Sequence[bool], live: jax.Array, *args: Any) -> list[Any]:
    """Runs a jaxpr on one lane. Only `moving` values are gated, since a gate copies a shared one to each lane."""
    moved, eqns = set(arrays.pick(jaxpr.jaxpr.invars, moving)), []
    for eqn in jaxpr.eqns:
        flags = [not isinstance(x, Literal) and x in moved for x in eqn.invars]
        if any(flags) and eqn.primitive.name != "stop_gradient":
            moved.update(eqn.outvars)
        if eqn.primitive.name == _VJP:
            inputs = list(eqn.invars)
            for i in range(eqn.params["num_consts"], len(inputs)):
                if flags[i] and arrays.is_inexact(inputs[i].aval):
                    gate = eqn.replace(invars=[inputs[i]], outvars=[Var(inputs[i].aval)])
                    eqns.append(rebuilding.calling(gate, functools.partial(_gate, live)))
                    inputs[i] = gate.outvars[0]
            eqn = eqn.replace(invars=inputs)
        elif (
            any(flags)
            and rebuilding.can_open(eqn)
            and any(analysis.contains(c, [table.Kind.CUSTOM_VJP]) for c in jaxprs.children(eqn))
        ):
            eqn = rebuilding.around(eqn, functools.partial(_opened, _with_carry(eqn, flags), live))
        eqns.append(eqn)
    return jaxprs.run(compat.with_body(jaxpr, eqns=eqns), *args)


def _gate(live: jax.Array, x: jax.Array) -> list[Any]:
    aval = jax.typeof(x)
    return [arrays.conform(jnp.where(devices.retype(live, aval), x, lax.stop_gradient(x)), aval)]


def _with_carry(eqn: Eqn, flags: list[bool]) -> list[bool]:
    """What moves in a body: any carry of a loop may come to."""
    if eqn.primitive.name != "scan":
        return flags
    fixed, carried = compat.scan_counts(eqn)
    return [flag or fixed <= i < fixed + carried for i, flag in enumerate(flags)]


def _opened(flags: Sequence[bool], live: jax.Array, body: Jaxpr) -> Callable[..., list[Any]]:
    return functools.partial(_gated, body, flags[len(flags) - len(body.in_avals) :], live)
