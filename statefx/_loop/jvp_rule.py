"""Forward mode: one loop that carries the tangents beside the values."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from statefx._compat import jax_core, jax_loops
from statefx._jaxpr import arrays, local_refs
from statefx._jaxpr.arrays import pick, place
from statefx._lanes.operation import in_call_context
from statefx._loop.loop import Loop, either, positions
from statefx._loop.primitive import apply, loop_p


@in_call_context
def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[list[Any], list[Any]]:
    loop = Loop(**params)
    loop = loop.replace(body=local_refs.without_local_refs(loop.body))
    going, *operands = primals
    dots = tangents[1:]
    moving = [type(dot) is not ad.Zero and arrays.is_inexact(aval) for dot, aval in zip(dots, loop.in_avals)]
    consts, carry = loop.split(moving)
    # A carry that has a tangent after one trip has one in all, and may then give one to others.
    while True:
        pushed, (_, *after) = jax_loops.jvp(loop.body, [*consts, *carry], [False, *carry])
        if either(carry, after) == carry:
            break
        carry = either(carry, after)

    # `pushed` takes all values and then all tangents. A loop wants all constants and then all carries.
    moving = [*consts, *carry]
    origins = [*range(len(operands)), *positions(moving)]
    order = sorted(range(len(origins)), key=lambda k: origins[k] >= loop.const_count)
    body = jax_core.with_inputs(pushed, [pushed.jaxpr.invars[k] for k in order])
    joint = loop.with_operands(body, [origins[k] for k in order]).replace(role=loop.role_after("tangent"))
    args = [*operands, *map(ad.instantiate_zeros, pick(dots, moving))]
    results = apply(joint, going, arrays.conform_all([args[k] for k in order], joint.operand_avals()))
    outs, out_dots = results[: len(carry)], results[len(carry) :]
    return outs, place(out_dots, carry, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outs])


ad.primitive_jvps[loop_p] = _jvp
