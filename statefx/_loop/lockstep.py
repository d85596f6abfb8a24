"""One trip of all lanes, as a conditional on which of them are live.

Reverse mode walks the lanes of a batched loop back together, through one set of checkpoints. The conditional
then skips the lanes that had finished, and sums the gradients of shared weights without a copy for each lane.
"""

import functools
from collections.abc import Sequence

import jax

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval, Jaxpr
from statefx._cond.conditional import Conditional
from statefx._jaxpr import arrays
from statefx._loop.loop import Loop


def step(loop: Loop, flags: Aval) -> Jaxpr:
    """`trip`, as a jaxpr."""
    return jax_core.trace(functools.partial(trip, loop), [flags, *loop.operand_avals()])


def trip(loop: Loop, live: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    """The next flags and carry. With no lanes this is the body, and `live` is ignored.

    A carry with no lane axis starts the trip at zero, and comes out summed over the live lanes, in a wide dtype.
    """
    if not loop.lanes:
        return loop.trip(*operands)

    def started(operands: Sequence[jax.Array]) -> list[jax.Array]:
        _, carry = loop.split(operands)
        return [x if own else arrays.zeros(jax.typeof(x)) for x, own in zip(carry, loop.lanes[0].out_mapped)]

    rest = jax_core.trace(lambda *xs: [arrays.zeros(loop.body.out_avals[0]), *started(xs)], loop.in_avals)
    go_on = jax_core.trace(lambda *xs: loop.trip(*loop.split(xs)[0], *started(xs)), loop.in_avals)
    lanes = tuple(level._replace(out_axes=(0, *level.out_axes)) for level in loop.lanes)
    cond = Conditional(
        branches=(rest, go_on), site=loop.site, steps=(*loop.steps, "trip"), lanes=lanes, nesting=loop.nesting
    )
    return cond.with_wide_sums([not own for own in lanes[0].out_mapped]).bind(live, operands)
