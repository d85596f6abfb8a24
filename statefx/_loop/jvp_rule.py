"""Forward mode: one loop that carries the tangents beside the values."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from statefx._compat import jax_core, jax_transforms
from statefx._compat.jax_core import Jaxpr
from statefx._jaxpr import arrays, fixed_points, local_refs
from statefx._jaxpr.arrays import pick, place
from statefx._loop.loop import Loop


def jvp(loop: Loop, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    loop = loop.with_bodies(local_refs.without_local_refs)
    going, *operands = primals
    dots = tangents[1:]
    given = [type(dot) is not ad.Zero and arrays.is_inexact(aval) for dot, aval in zip(dots, loop.in_avals)]
    consts, carry = loop.split(given)

    def push(carry: list[bool]) -> tuple[list[bool], Jaxpr]:
        pushed, (_, *after) = jax_transforms.jvp(loop.body, [*consts, *carry], [False, *carry])
        return after, pushed

    carry, pushed = fixed_points.over_trips(carry, push)

    # `pushed` takes all values and then all tangents. A loop wants all constants and then all carries.
    has_tangent = [*consts, *carry]
    origins = [*range(len(operands)), *arrays.positions(has_tangent)]
    order = sorted(range(len(origins)), key=lambda k: origins[k] >= loop.const_count)
    body = jax_core.with_inputs(pushed, [pushed.jaxpr.invars[k] for k in order])
    joint = loop.with_operands(body, [origins[k] for k in order]).after("tangent")
    args = [*operands, *map(ad.instantiate_zeros, pick(dots, has_tangent))]
    results = joint.apply(going, arrays.conform_all([args[k] for k in order], joint.operand_avals()))
    outs, out_dots = results[: len(carry)], results[len(carry) :]
    return outs, place(out_dots, carry, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outs])
