"""Partial evaluation: the part of a loop that can run before some of its operands are known.

JAX uses it to part values from tangents. The early loop carries what the known operands determine. The late
loop is the whole loop again, since it needs the early carries on each trip, but without the early effects.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from statefx._jaxpr import analysis, arrays, compat, compat_loops, jaxprs
from statefx._jaxpr.compat import Jaxpr
from statefx._loop import repeating
from statefx._loop.loop import Loop, either, positions
from statefx._loop.primitive import loop_p


class Split(NamedTuple):
    late: list[bool]  # For each operand, whether it is unknown, at once or after some trips.
    early: Loop  # Over the other operands.
    first: Jaxpr  # The early part of the body, with residuals after its outputs.
    second: Jaxpr  # From the residuals and the late operands, the late carries.


def split(loop: Loop, unknown: Sequence[bool]) -> Split | None:
    """None if the number of trips is itself unknown."""
    consts, carry = loop.split(unknown)
    while True:
        first, second, (flag, *after) = compat_loops.unzip(loop.body, [*consts, *carry], [False, *carry])
        if flag:
            return None
        if either(carry, after) == carry:
            break
        carry = either(carry, after)
    late, count = [*consts, *carry], 1 + carry.count(False)
    body, _ = compat.dce(first, [i < count for i in range(len(first.out_avals))], keep=True)
    return Split(late, loop.with_operands(body, positions([not flag for flag in late])), first, second)


def _without_early_effects(loop: Loop, parts: Split) -> Loop:
    if not analysis.has_effects(parts.first):
        return loop
    first, _ = repeating.part(parts.first, [True] * len(parts.first.out_avals))
    repeating.refuse_unrepeatable(loop, first)
    count = len(parts.early.body.out_avals)
    early_in = [not flag for flag in parts.late]
    _, late_out = loop.split(parts.late)

    def body(*operands: Any) -> list[Any]:
        results = jaxprs.run(first, *arrays.pick(operands, early_in))
        early = iter(results[:count])
        late = iter(jaxprs.run(parts.second, *results[count:], *arrays.pick(operands, parts.late)))
        return [next(late if flag else early) for flag in (False, *late_out)]

    return loop.replace(body=compat.trace(body, loop.in_avals))


def _partial_eval(unknown: Sequence[bool], **params: Any) -> compat_loops.Halves | None:
    loop = Loop(**params)
    parts = None if unknown[0] else split(loop, unknown[1:])
    if parts is None:
        return None
    late = _without_early_effects(loop, parts)
    early_in = [not flag for flag in parts.late]
    return compat_loops.Halves([True, *early_in], loop.split(early_in)[1], dict(vars(parts.early)), dict(vars(late)))


compat_loops.register_partial_eval(loop_p, _partial_eval)
