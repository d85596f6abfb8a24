"""Partial evaluation: the part of a loop that can run before some of its operands are known.

JAX uses it to part values from tangents, and to recompute under `jax.checkpoint`. The known loop carries what
the known operands determine. The unknown loop is the whole loop again, since it needs the known carries on each
trip, but without the effects that have fired.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from statefx._compat import jax_core, jax_transforms
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import analysis, arrays, fixed_points, jaxprs
from statefx._jaxpr.arrays import pick, place
from statefx._loop import recomputation
from statefx._loop.loop import Loop


class SplitLoop(NamedTuple):
    whole: Loop
    is_unknown: list[bool]  # For each operand, whether it is unknown, at once or after some trips.
    first: Jaxpr  # From the other operands: the flag, the known carries, and residuals.
    second: Jaxpr  # From the residuals and the unknown operands: the unknown carries.

    @property
    def is_known(self) -> list[bool]:
        return [not flag for flag in self.is_unknown]

    @property
    def known_carries(self) -> list[bool]:
        return self.whole.split(self.is_known)[1]

    def known_loop(self) -> Loop:
        count = 1 + sum(self.known_carries)
        body, _ = jax_core.dce(self.first, [i < count for i in range(len(self.first.out_avals))], keep=True)
        loop = self.whole.with_operands(body, arrays.positions(self.is_known))
        return loop.as_primal()

    def unknown_loop(self) -> Loop:
        if not analysis.has_effects(self.first):
            return self.whole
        first = recomputation.again(self.whole, self.first)
        count = 1 + sum(self.known_carries)

        def body(*operands: Any) -> list[Any]:
            results = jaxprs.run(first, *pick(operands, self.is_known))
            known = iter(results[:count])
            unknown = iter(jaxprs.run(self.second, *results[count:], *pick(operands, self.is_unknown)))
            return [next(known if flag else unknown) for flag in (True, *self.known_carries)]

        return self.whole.replace(body=jax_core.trace(body, self.whole.in_avals))


def split(loop: Loop, unknown: Sequence[bool]) -> SplitLoop | None:
    """None if the number of trips is itself unknown."""
    consts, carry = loop.split(unknown)

    def unknown_after_trip(state: list[bool]) -> tuple[list[bool], None]:
        return jax_transforms.unknown_outputs(loop.body, [*consts, *state[1:]]), None

    (flag, *carry), _ = fixed_points.over_trips([False, *carry], unknown_after_trip)
    if flag:
        return None
    return SplitLoop(loop, [*consts, *carry], *jax_core.unzip(loop.body, [*consts, *carry], [False, *carry]))


def partial_eval(
    loop: Loop, known: Sequence[Any], tracers: Sequence[Any], stage: Callable[..., list[Any]]
) -> list[Any]:
    """`known` has None for the arguments that are not. `stage(args, params)` leaves a call for later."""
    going, *operands = known
    unknown = [x is None for x in operands]
    # Unless there are tangents to part from values, a loop with effects is best left in one piece.
    if going is None or not any(unknown) or (analysis.has_effects(loop.body) and "tangent" not in loop.steps):
        return stage(tracers, vars(loop))
    if (parts := split(loop, unknown)) is None:
        return stage(tracers, vars(loop))
    first = parts.known_loop().apply(going, pick(operands, parts.is_known))
    return place(first, parts.known_carries, stage(tracers, vars(parts.unknown_loop())))


def under_checkpoint(
    loop: Loop, _: Any, unknown: Sequence[bool], is_staged: Sequence[bool], eqn: Eqn
) -> tuple[Eqn | None, Eqn, Sequence[bool], Sequence[bool], list[Var]]:
    """An equation for the forward pass and one that recomputes, which outputs only the second gives, that it
    gives them all, and the values that it needs from the forward pass. No policy can save from inside a loop."""
    every = [True] * len(eqn.outvars)
    needed = [atom for atom, flag in zip(eqn.invars, is_staged) if isinstance(atom, Var) and not flag]
    if unknown[0] or (parts := split(loop, unknown[1:])) is None:
        return None, eqn, every, every, needed
    first = parts.known_loop().as_eqn(
        eqn, pick(eqn.invars, [True, *parts.is_known]), pick(eqn.outvars, parts.known_carries)
    )
    second = parts.unknown_loop().as_eqn(eqn, eqn.invars, eqn.outvars)
    return first, second, [not flag for flag in parts.known_carries], every, needed


def rematerialize(loop: Loop, _: Any, going: Any, *operands: Any) -> tuple[Any, ...]:
    """`under_checkpoint` for `jax_remat3`: the outputs, nothing saved, and a function that recomputes them."""
    again = loop.replace(body=recomputation.again(loop, loop.body))
    return loop.apply(going, operands), [], lambda _, going, *operands: again.apply(going, operands)
