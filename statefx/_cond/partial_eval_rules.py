"""Splits a conditional into what can be computed from its known operands, and the rest.

JAX asks for that to take forward mode apart into a primal and a linear part, and to apply the policy of a
`jax.checkpoint`. Each branch is split by JAX's own means, so policies and names reach into it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Var

from statefx._compat import jax_core, jax_transforms
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._cond import branch_parts, residuals
from statefx._cond.branch_parts import Part
from statefx._cond.conditional import Conditional
from statefx._cond.residuals import Halves, Pair
from statefx._jaxpr import analysis, effects
from statefx._jaxpr.arrays import pick


def partial_eval(
    cond: Conditional, known: Sequence[Any], tracers: Sequence[Any], stage: Callable[..., list[Any]]
) -> list[Any]:
    """`known` has None for the arguments that are not. `stage(args, params)` leaves a call for later."""
    index, *operands = known
    unknown = [x is None for x in operands]
    if index is None or not any(unknown):
        return stage(tracers, vars(cond))
    unknown_out = _unknown_outputs(cond, unknown)
    if all(unknown_out) and not _has_effects(cond):
        return stage(tracers, vars(cond))
    first, second = _known_first(cond, unknown, unknown_out, jax_core.varying(jax.typeof(index)))
    results, count = first.bind(index, operands), unknown_out.count(False)
    second, used = second.pruned([True] * sum(unknown_out))
    args = [tracers[0], *pick([*tracers[1:], *results[count:]], used)]
    staged = iter(stage(args, vars(second)) if any(unknown_out) or _has_effects(second) else [])
    known_out = iter(results)
    return [next(staged if flag else known_out) for flag in unknown_out]


def _unknown_outputs(cond: Conditional, unknown: Sequence[bool]) -> list[bool]:
    parts = map(branch_parts.own_part, cond.branches)
    return _any_of([jax_transforms.unknown_outputs(part.jaxpr, [unknown[i] for i in part.reads]) for part in parts])


def _known_first(
    cond: Conditional, unknown: Sequence[bool], unknown_out: Sequence[bool], varying: frozenset[Any]
) -> Pair:
    """A conditional for the outputs that need no unknown operand, and one for the others."""
    known_out = [not flag for flag in unknown_out]

    def halves(part: Part) -> Halves:
        flags = [unknown[i] for i in part.reads]
        first_half, second_half = jax_core.unzip(part.jaxpr, flags, unknown_out)
        known_reads = [i for i in part.reads if not unknown[i]]
        return Halves(
            Part(first_half, known_reads, range(sum(known_out))),
            Part(second_half, pick(part.reads, flags), range(sum(unknown_out))),
        )

    pairs = [halves(branch_parts.own_part(branch)) for branch in cond.branches]
    outputs = cond.outputs
    first, second = residuals.split(
        cond, pairs, pick(outputs, known_out), cond.inputs, pick(outputs, unknown_out), residuals.nothing, varying
    )
    return Pair(first.as_primal(), second)


def by_policy(
    cond: Conditional, policy: Any, unknown_in: Sequence[bool], staged_in: Sequence[bool], eqn: Eqn
) -> tuple[Eqn | None, Eqn, Sequence[bool], Sequence[bool], list[Var]]:
    """Splits an equation under `jax.checkpoint`.

    Returns an equation for the forward pass and one for the backward pass, the outputs that the first lacks,
    those that the second gives, and the values that the second needs from the forward pass.
    """
    every = [True] * len(eqn.outvars)
    needed = [atom for atom, is_staged in zip(eqn.invars, staged_in) if isinstance(atom, Var) and not is_staged]
    if unknown_in[0]:
        return None, eqn, every, every, needed
    unknown, varying = unknown_in[1:], jax_core.varying(jax_core.aval_of(eqn.invars[0]))
    if _has_effects(cond):  # It must run once, whatever the policy.
        unknown_out = staged_out = _unknown_outputs(cond, unknown)
        first, second = _known_first(cond, unknown, unknown_out, varying)
    else:
        unknown_out, (first, second) = _saved_first(cond, unknown, policy, varying)
        staged_out = every
    known_out = [not flag for flag in unknown_out]
    saved = [Var(aval) for aval in first.result_avals()[sum(known_out) :]]
    first, used = first.pruned([True] * len(first.out_avals))
    forward = first.as_eqn(eqn, pick(eqn.invars, [True, *used]), [*pick(eqn.outvars, known_out), *saved])
    backward = second.as_eqn(eqn, [*eqn.invars, *saved], pick(eqn.outvars, staged_out))
    return forward, backward, unknown_out, staged_out, [*needed, *saved]


def _saved_first(
    cond: Conditional, unknown: Sequence[bool], policy: Any, varying: frozenset[Any]
) -> tuple[list[bool], Pair]:
    """Which outputs are unknown. One conditional for the others and what the policy saves, and one for them all."""
    parts = list(map(branch_parts.own_part, cond.branches))

    def unzip(part: Part, unknown_out: Sequence[bool]) -> tuple[Jaxpr, Jaxpr, Sequence[bool]]:
        return jax_transforms.unzip_by_policy(part.jaxpr, [unknown[i] for i in part.reads], unknown_out, policy)

    unknown_out = _any_of([unzip(part, [False] * len(cond.out_avals))[2] for part in parts])
    known_out = [not flag for flag in unknown_out]

    def halves(part: Part) -> Halves:
        first_half, second_half, _ = unzip(part, unknown_out)
        known_reads = [i for i in part.reads if not unknown[i]]
        return Halves(Part(first_half, known_reads, range(sum(known_out))), part._replace(jaxpr=second_half))

    first, second = _keeping_saved(cond, list(map(halves, parts)), pick(cond.outputs, known_out), varying)
    return unknown_out, Pair(first.as_primal(), second)


def rematerialize(
    cond: Conditional, unzip: Callable[[Jaxpr], tuple[Jaxpr, Jaxpr]], index: Any, *operands: Any
) -> tuple[list[Any], list[Any], Callable[..., list[Any]]]:
    """`by_policy` under `jax_remat3`: the outputs, what is saved, and a function of that which recomputes them."""
    if _has_effects(cond):
        # They must fire once. To save the outputs would lose the gradient, since JAX differentiates the second run.
        again = cond.with_bodies(effects.quiet)
        return cond.bind(index, operands), [], lambda _, index, *args: again.bind(index, args)
    parts, count = list(map(branch_parts.own_part, cond.branches)), len(cond.out_avals)
    halves = [Halves(*(part._replace(jaxpr=half) for half in unzip(part.jaxpr))) for part in parts]
    first, second = _keeping_saved(cond, halves, cond.outputs, jax_core.varying(jax.typeof(index)))
    results = first.bind(index, operands)
    return results[:count], results[count:], lambda saved, index, *args: second.bind(index, [*args, *saved])


def _keeping_saved(
    cond: Conditional, halves: Sequence[Halves], outputs: Sequence[Any], varying: frozenset[Any]
) -> Pair:
    return residuals.split(cond, halves, outputs, cond.inputs, cond.outputs, residuals.of_each_lane(cond), varying)


def _has_effects(cond: Conditional) -> bool:
    return any(map(analysis.has_effects, cond.branches))


def _any_of(per_branch: Sequence[Sequence[bool]]) -> list[bool]:
    return [any(flags) for flags in zip(*per_branch)]
