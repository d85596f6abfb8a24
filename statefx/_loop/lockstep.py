"""One trip of all lanes, as a conditional on which of them are live.

Reverse mode walks the lanes of a batched loop back together, through one set of checkpoints. The conditional
then skips the lanes that had finished, and sums the gradients of shared weights without a copy for each lane.
"""

import dataclasses
from typing import Any

import jax

from statefx import _cond
from statefx._cond.conditional import Conditional
from statefx._jaxpr import arrays, compat
from statefx._jaxpr.compat import Aval, Jaxpr
from statefx._loop import repeating
from statefx._loop.loop import Loop


def step(loop: Loop, flags: Aval) -> Jaxpr:
    """`(live, *consts, *carry) -> (going, *carry)`. With no lanes this is the body, and `live` is ignored."""
    flag = loop.body.out_avals[0]

    def rest(*operands: Any) -> list[Any]:
        return [arrays.zeros(flag), *loop.split(operands)[1]]

    def trip(live: jax.Array, *operands: Any) -> list[Any]:
        if not loop.lanes:
            return loop.trip(*operands)
        site = loop.site
        if repeating.depends_on_batch(loop.body):
            site = dataclasses.replace(site, strategy="loop")
        branches = compat.trace(rest, loop.in_avals), compat.trace(loop.trip, loop.in_avals)
        lanes = tuple(level._replace(out_axes=(0, *level.out_axes)) for level in loop.lanes)
        cond = Conditional(branches, site, loop.role_after("trip"), lanes=lanes)
        return _cond.bind(cond, live, operands)

    return compat.trace(trip, [flags, *loop.operand_avals()])
