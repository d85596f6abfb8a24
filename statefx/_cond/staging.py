"""Splits a conditional into what can be computed now and what must wait.

JAX asks for that to take forward mode apart into a primal and a linear part, and to apply the policy of a
`jax.checkpoint`. Each branch is split by JAX's own means, so policies and names reach into it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Var

from statefx._cond import assembling, residuals
from statefx._cond.assembling import Part
from statefx._cond.conditional import Conditional
from statefx._cond.primitive import as_eqn, bind, branch_p, prune
from statefx._cond.residuals import Halves
from statefx._jaxpr import analysis, compat, compat_derivatives
from statefx._jaxpr.arrays import pick, place
from statefx._jaxpr.compat import Eqn, Jaxpr


def _partial_eval(
    known: Sequence[Any], later: Sequence[Any], stage: Callable[..., list[Any]], **params: Any
) -> list[Any]:
    """`known` has None for the arguments that are not. `stage(args, params)` leaves a call for later."""
    cond, (index, *operands) = Conditional(**params), known
    unknown = [x is None for x in operands]
    if index is None or not any(unknown):
        return stage(later, params)
    parts, count = list(map(assembling.own_part, cond.branches)), len(cond.out_avals)
    waits = _any_of([compat_derivatives.waiting(part.jaxpr, [unknown[i] for i in part.reads]) for part in parts])
    if all(waits) and not any(map(analysis.has_effects, cond.branches)):
        return stage(later, params)
    ready = [not flag for flag in waits]

    def halves(part: Part) -> Halves:
        flags = [unknown[i] for i in part.reads]
        early, late = compat.unzip(part.jaxpr, flags, waits)
        known_reads = [i for i in part.reads if not unknown[i]]
        return Halves(
            Part(early, known_reads, range(sum(ready))), Part(late, pick(part.reads, flags), range(sum(waits)))
        )

    now, then = residuals.split(
        cond,
        list(map(halves, parts)),
        early_outputs=pick(cond.outputs, ready),
        late_inputs=cond.inputs,
        late_outputs=pick(cond.outputs, waits),
        saves=residuals.nothing,
        varying=compat.varying(jax.typeof(index)),
    )
    results = bind(now.replace(role=cond.primal_role), index, operands)
    then, used = prune(then, [True] * sum(waits))
    staged = stage([later[0], *pick([*later[1:], *results[sum(ready) :]], used)], vars(then)) if any(waits) else []
    return place(staged, waits, place(results[: sum(ready)], ready, [None] * count))


def _by_policy(
    policy: Any, unknown_in: Sequence[bool], staged_in: Sequence[bool], eqn: Eqn
) -> tuple[Eqn | None, Eqn, Sequence[bool], Sequence[bool], list[Var]]:
    """An equation for the forward pass and one that recomputes, which outputs only the second gives, that it
    gives them all, and the values that it needs from the forward pass."""
    cond, every = Conditional(**eqn.params), [True] * len(eqn.outvars)
    needed = [atom for atom, is_staged in zip(eqn.invars, staged_in) if isinstance(atom, Var) and not is_staged]
    if unknown_in[0]:
        return None, eqn, every, every, needed
    parts, unknown = list(map(assembling.own_part, cond.branches)), unknown_in[1:]

    def unzip(part: Part, waits: Sequence[bool]) -> tuple[Jaxpr, Jaxpr, Sequence[bool]]:
        return compat_derivatives.unzip_by_policy(part.jaxpr, [unknown[i] for i in part.reads], waits, policy)

    waits = _any_of([unzip(part, [False] * len(every))[2] for part in parts])
    ready = [not flag for flag in waits]

    def halves(part: Part) -> Halves:
        early, late, _ = unzip(part, waits)
        return Halves(
            Part(early, [i for i in part.reads if not unknown[i]], range(sum(ready))), part._replace(jaxpr=late)
        )

    varying = compat.varying(compat.aval_of(eqn.invars[0]))
    now, then = _keeping_saved(cond, list(map(halves, parts)), pick(cond.outputs, ready), varying)
    saved = [Var(aval) for aval in now.result_avals()[sum(ready) :]]
    now, used = prune(now.replace(role=cond.primal_role), [True] * len(now.out_avals))
    forward = as_eqn(eqn, now, pick(eqn.invars, [True, *used]), [*pick(eqn.outvars, ready), *saved])
    return forward, as_eqn(eqn, then, [*eqn.invars, *saved], eqn.outvars), waits, every, [*needed, *saved]


def _rematerialize(
    unzip: Callable[[Jaxpr], tuple[Jaxpr, Jaxpr]], index: Any, *operands: Any, **params: Any
) -> tuple[list[Any], list[Any], Callable[..., list[Any]]]:
    """`_by_policy` under `jax_remat3`: the outputs, what is saved, and a function of that which recomputes them."""
    cond = Conditional(**params)
    parts, count = list(map(assembling.own_part, cond.branches)), len(cond.out_avals)
    halves = [Halves(*(part._replace(jaxpr=half) for half in unzip(part.jaxpr))) for part in parts]
    now, then = _keeping_saved(cond, halves, cond.outputs, compat.varying(jax.typeof(index)))
    results = bind(now, index, operands)
    return results[:count], results[count:], lambda saved, index, *args: bind(then, index, [*args, *saved])


def _keeping_saved(
    cond: Conditional, halves: Sequence[Halves], outputs: Sequence[Any], varying: frozenset[Any]
) -> residuals.Split:
    return residuals.split(cond, halves, outputs, cond.inputs, cond.outputs, residuals.of_each_lane(cond), varying)


def _any_of(per_branch: Sequence[Sequence[bool]]) -> list[bool]:
    return [any(flags) for flags in zip(*per_branch)]


compat_derivatives.register_staging(branch_p, _partial_eval, _by_policy, _rematerialize)
