"""Splits a conditional into what can be computed now and what must wait.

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
from statefx._cond.primitive import as_eqn, bind, branch_p, prune
from statefx._cond.residuals import EarlyAndLate, Halves
from statefx._jaxpr import analysis, effects
from statefx._jaxpr.arrays import pick
from statefx._lanes.operation import in_call_context


@in_call_context
def _partial_eval(
    known: Sequence[Any], later: Sequence[Any], stage: Callable[..., list[Any]], **params: Any
) -> list[Any]:
    """`known` has None for the arguments that are not. `stage(args, params)` leaves a call for later."""
    cond, (index, *operands) = Conditional(**params), known
    unknown = [x is None for x in operands]
    if index is None or not any(unknown):
        return stage(later, params)
    waits = _waiting(cond, unknown)
    if all(waits) and not _has_effects(cond):
        return stage(later, params)
    now, then = _known_first(cond, unknown, waits, jax_core.varying(jax.typeof(index)))
    results, count = bind(now, index, operands), waits.count(False)
    then, used = prune(then, [True] * sum(waits))
    args = [later[0], *pick([*later[1:], *results[count:]], used)]
    staged = iter(stage(args, vars(then)) if any(waits) or _has_effects(then) else [])
    ready = iter(results)
    return [next(staged if flag else ready) for flag in waits]


def _waiting(cond: Conditional, unknown: Sequence[bool]) -> list[bool]:
    parts = map(branch_parts.own_part, cond.branches)
    return _any_of([jax_transforms.waiting(part.jaxpr, [unknown[i] for i in part.reads]) for part in parts])


def _known_first(
    cond: Conditional, unknown: Sequence[bool], waits: Sequence[bool], varying: frozenset[Any]
) -> EarlyAndLate:
    """A conditional for the outputs that need no unknown operand, and one for those that wait."""
    ready = [not flag for flag in waits]

    def halves(part: Part) -> Halves:
        flags = [unknown[i] for i in part.reads]
        early, late = jax_core.unzip(part.jaxpr, flags, waits)
        known_reads = [i for i in part.reads if not unknown[i]]
        return Halves(
            Part(early, known_reads, range(sum(ready))), Part(late, pick(part.reads, flags), range(sum(waits)))
        )

    pairs = [halves(branch_parts.own_part(branch)) for branch in cond.branches]
    outputs = cond.outputs
    now, then = residuals.split(
        cond, pairs, pick(outputs, ready), cond.inputs, pick(outputs, waits), residuals.nothing, varying
    )
    return EarlyAndLate(now.replace(role=cond.primal_role), then)


@in_call_context
def _by_policy(
    policy: Any, unknown_in: Sequence[bool], staged_in: Sequence[bool], eqn: Eqn
) -> tuple[Eqn | None, Eqn, Sequence[bool], Sequence[bool], list[Var]]:
    """Splits an equation under `jax.checkpoint`.

    Returns an equation for the forward pass and one for the backward pass, the outputs that the first lacks,
    those that the second gives, and the values that the second needs from the forward pass.
    """
    cond, every = Conditional(**eqn.params), [True] * len(eqn.outvars)
    needed = [atom for atom, is_staged in zip(eqn.invars, staged_in) if isinstance(atom, Var) and not is_staged]
    if unknown_in[0]:
        return None, eqn, every, every, needed
    unknown, varying = unknown_in[1:], jax_core.varying(jax_core.aval_of(eqn.invars[0]))
    if _has_effects(cond):  # It must run once, whatever the policy.
        waits = staged_out = _waiting(cond, unknown)
        now, then = _known_first(cond, unknown, waits, varying)
    else:
        waits, (now, then) = _saved_first(cond, unknown, policy, varying)
        staged_out = every
    ready = [not flag for flag in waits]
    saved = [Var(aval) for aval in now.result_avals()[sum(ready) :]]
    now, used = prune(now, [True] * len(now.out_avals))
    forward = as_eqn(eqn, now, pick(eqn.invars, [True, *used]), [*pick(eqn.outvars, ready), *saved])
    backward = as_eqn(eqn, then, [*eqn.invars, *saved], pick(eqn.outvars, staged_out))
    return forward, backward, waits, staged_out, [*needed, *saved]


def _saved_first(
    cond: Conditional, unknown: Sequence[bool], policy: Any, varying: frozenset[Any]
) -> tuple[list[bool], EarlyAndLate]:
    """Which outputs wait. A conditional for the others and for what the policy saves, and one that gives them all."""
    parts = list(map(branch_parts.own_part, cond.branches))

    def unzip(part: Part, waits: Sequence[bool]) -> tuple[Jaxpr, Jaxpr, Sequence[bool]]:
        return jax_transforms.unzip_by_policy(part.jaxpr, [unknown[i] for i in part.reads], waits, policy)

    waits = _any_of([unzip(part, [False] * len(cond.out_avals))[2] for part in parts])
    ready = [not flag for flag in waits]

    def halves(part: Part) -> Halves:
        early, late, _ = unzip(part, waits)
        known_reads = [i for i in part.reads if not unknown[i]]
        return Halves(Part(early, known_reads, range(sum(ready))), part._replace(jaxpr=late))

    now, then = _keeping_saved(cond, list(map(halves, parts)), pick(cond.outputs, ready), varying)
    return waits, EarlyAndLate(now.replace(role=cond.primal_role), then)


@in_call_context
def _rematerialize(
    unzip: Callable[[Jaxpr], tuple[Jaxpr, Jaxpr]], index: Any, *operands: Any, **params: Any
) -> tuple[list[Any], list[Any], Callable[..., list[Any]]]:
    """`_by_policy` under `jax_remat3`: the outputs, what is saved, and a function of that which recomputes them."""
    cond = Conditional(**params)
    if _has_effects(cond):
        # They must fire once. To save the outputs would lose the gradient, since JAX differentiates the second run.
        again = cond.replace(branches=tuple(map(effects.quiet, cond.branches)))
        return bind(cond, index, operands), [], lambda _, index, *args: bind(again, index, args)
    parts, count = list(map(branch_parts.own_part, cond.branches)), len(cond.out_avals)
    halves = [Halves(*(part._replace(jaxpr=half) for half in unzip(part.jaxpr))) for part in parts]
    now, then = _keeping_saved(cond, halves, cond.outputs, jax_core.varying(jax.typeof(index)))
    results = bind(now, index, operands)
    return results[:count], results[count:], lambda saved, index, *args: bind(then, index, [*args, *saved])


def _keeping_saved(
    cond: Conditional, halves: Sequence[Halves], outputs: Sequence[Any], varying: frozenset[Any]
) -> EarlyAndLate:
    return residuals.split(cond, halves, outputs, cond.inputs, cond.outputs, residuals.of_each_lane(cond), varying)


def _has_effects(cond: Conditional) -> bool:
    return any(map(analysis.has_effects, cond.branches))


def _any_of(per_branch: Sequence[Sequence[bool]]) -> list[bool]:
    return [any(flags) for flags in zip(*per_branch)]


jax_transforms.register_staging(branch_p, _partial_eval, _by_policy, _rematerialize)
