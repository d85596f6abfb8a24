"""Partial evaluation: the part of a loop that can run before some of its operands are known.

JAX uses it to part values from tangents, and to recompute under `jax.checkpoint`. The early loop carries what
the known operands determine. The late loop is the whole loop again, since it needs the early carries on each
trip, but without the early effects.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from statefx._compat import jax_core, jax_transforms
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import analysis, jaxprs
from statefx._jaxpr.arrays import pick, place
from statefx._lanes.operation import in_call_context
from statefx._loop import recomputation
from statefx._loop.loop import Loop, either, positions
from statefx._loop.primitive import apply, as_eqn, loop_p


class SplitLoop(NamedTuple):
    whole: Loop
    is_late: list[bool]  # For each operand, whether it is unknown, at once or after some trips.
    first: Jaxpr  # From the other operands: the flag, the early carries, and residuals.
    second: Jaxpr  # From the residuals and the late operands: the late carries.

    @property
    def is_early(self) -> list[bool]:
        return [not flag for flag in self.is_late]

    @property
    def early_carries(self) -> list[bool]:
        return self.whole.split(self.is_early)[1]

    def early(self) -> Loop:
        count = 1 + sum(self.early_carries)
        body, _ = jax_core.dce(self.first, [i < count for i in range(len(self.first.out_avals))], keep=True)
        loop = self.whole.with_operands(body, positions(self.is_early))
        return loop.replace(role=loop.primal_role)

    def late(self) -> Loop:
        if not analysis.has_effects(self.first):
            return self.whole
        first = recomputation.again(self.whole, self.first)
        count = 1 + sum(self.early_carries)

        def body(*operands: Any) -> list[Any]:
            results = jaxprs.run(first, *pick(operands, self.is_early))
            early = iter(results[:count])
            late = iter(jaxprs.run(self.second, *results[count:], *pick(operands, self.is_late)))
            return [next(early if flag else late) for flag in (True, *self.early_carries)]

        return self.whole.replace(body=jax_core.trace(body, self.whole.in_avals))


def split(loop: Loop, unknown: Sequence[bool]) -> SplitLoop | None:
    """None if the number of trips is itself unknown."""
    consts, carry = loop.split(unknown)
    while True:
        flag, *after = jax_transforms.waiting(loop.body, [*consts, *carry])
        if flag:
            return None
        if either(carry, after) == carry:
            return SplitLoop(loop, [*consts, *carry], *jax_core.unzip(loop.body, [*consts, *carry], [False, *carry]))
        carry = either(carry, after)


@in_call_context
def _partial_eval(
    known: Sequence[Any], later: Sequence[Any], stage: Callable[..., list[Any]], **params: Any
) -> list[Any]:
    """`known` has None for the arguments that are not. `stage(args, params)` leaves a call for later."""
    loop, (going, *operands) = Loop(**params), known
    unknown = [x is None for x in operands]
    # Unless there are tangents to part from values, a loop with effects is best left in one piece.
    if going is None or not any(unknown) or (analysis.has_effects(loop.body) and "tangent" not in loop.role):
        return stage(later, params)
    if (parts := split(loop, unknown)) is None:
        return stage(later, params)
    early = apply(parts.early(), going, pick(operands, parts.is_early))
    return place(early, parts.early_carries, stage(later, vars(parts.late())))


@in_call_context
def _under_checkpoint(
    _: Any, unknown: Sequence[bool], is_staged: Sequence[bool], eqn: Eqn
) -> tuple[Eqn | None, Eqn, Sequence[bool], Sequence[bool], list[Var]]:
    """An equation for the forward pass and one that recomputes, which outputs only the second gives, that it
    gives them all, and the values that it needs from the forward pass. No policy can save from inside a loop."""
    every = [True] * len(eqn.outvars)
    needed = [atom for atom, flag in zip(eqn.invars, is_staged) if isinstance(atom, Var) and not flag]
    if unknown[0] or (parts := split(Loop(**eqn.params), unknown[1:])) is None:
        return None, eqn, every, every, needed
    early = as_eqn(eqn, parts.early(), [True, *parts.is_early], parts.early_carries)
    late = as_eqn(eqn, parts.late(), [True] * len(eqn.invars), every)
    return early, late, [not flag for flag in parts.early_carries], every, needed


@in_call_context
def _rematerialize(_: Any, going: Any, *operands: Any, **params: Any) -> tuple[Any, ...]:
    """`_under_checkpoint` for `jax_remat3`: the outputs, nothing saved, and a function that recomputes them."""
    loop = Loop(**params)
    again = loop.replace(body=recomputation.again(loop, loop.body))
    return apply(loop, going, operands), [], lambda _, going, *operands: apply(again, going, operands)


jax_transforms.register_staging(loop_p, _partial_eval, _under_checkpoint, _rematerialize)
