"""The derivatives of a conditional are conditionals on the same index.

Forward mode makes one, which gives outputs and tangents. Reverse mode makes the conditional itself and a
tangent one, which `transposing` then turns around. See `residuals` for what passes between those two.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad

from statefx._compat import jax_core, jax_rules, jax_transforms
from statefx._cond import branch_parts, residuals
from statefx._cond.branch_parts import Part
from statefx._cond.conditional import Conditional
from statefx._cond.primitive import bind, branch_p, prune
from statefx._jaxpr import arrays, jaxprs, local_refs
from statefx._jaxpr.arrays import pick, place
from statefx._lanes.operation import in_call_context


@in_call_context
def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[list[Any], list[Any]]:
    cond = _differentiable(Conditional(**params))
    (index, *operands), tangents = primals, tangents[1:]
    moving = [type(t) is not ad.Zero and arrays.is_inexact(aval) for t, aval in zip(tangents, cond.in_avals)]
    tangent_of, count = _tangent_positions(moving), len(cond.out_avals)
    inexact = [arrays.is_inexact(aval) for aval in cond.out_avals]
    inputs = [*cond.inputs, *(port.tangent() for port in pick(cond.inputs, moving))]

    def pushed(part: Part) -> Part:
        reads = [*part.reads, *(tangent_of[i] for i in part.reads if moving[i])]
        push = functools.partial(_push, part, [moving[i] for i in part.reads], inexact)
        gives = [*range(count), *pick(range(count, 2 * count), inexact)]
        return Part(jax_core.trace(push, [inputs[i].aval for i in reads]), reads, gives)

    parts = [pushed(branch_parts.own_part(branch)) for branch in cond.branches]
    parts, stays = branch_parts.without_zeros(parts, 2 * count, keep=count)
    moved = stays[count:]
    outputs = [*cond.outputs, *(port.tangent() for port in pick(cond.outputs, moved))]
    both = branch_parts.assemble(cond, parts, inputs, outputs).replace(role=cond.role_after("tangent"))
    results = bind(both, index, [*operands, *pick(tangents, moving)])
    return results[:count], place(results[count:], moved, _zero_tangents(cond))


def _push(part: Part, moving: Sequence[bool], inexact: Sequence[bool], *args: Any) -> list[Any]:
    """The outputs, then the tangents of the `inexact` ones."""
    operands, tangents = args[: len(moving)], args[len(moving) :]

    def of_moving(*xs: Any) -> tuple[list[Any], list[Any]]:
        outs = jaxprs.run(part.jaxpr, *place(xs, moving, operands))
        return pick(outs, inexact), outs

    _, dots, outs = jax.jvp(of_moving, pick(operands, moving), list(tangents), has_aux=True)
    return [*outs, *dots]


@in_call_context
def _linearize(
    is_vjp: bool, nonzero: Sequence[bool], index: Any, *operands: Any, **params: Any
) -> tuple[list[Any], list[bool], list[Any], Callable[..., list[Any]]]:
    """The outputs, which have tangents, the residuals, and a function of those and the operands' tangents."""
    cond = _differentiable(Conditional(**params))
    moving = [flag and arrays.is_inexact(aval) for flag, aval in zip(nonzero[1:], cond.in_avals)]
    tangent_of, count = _tangent_positions(moving), len(cond.out_avals)
    early_parts, late_parts = [], []
    for part in map(branch_parts.own_part, cond.branches):
        early, late, has_tangent = jax_transforms.linearize(part.jaxpr, [moving[i] for i in part.reads], is_vjp)
        early_parts.append(part._replace(jaxpr=early))
        late_parts.append(Part(late, [tangent_of[i] for i in part.reads if moving[i]], pick(range(count), has_tangent)))
    late_parts, moved = branch_parts.without_zeros(late_parts, count)
    primal, tangent = residuals.split(
        cond,
        list(map(residuals.Halves, early_parts, late_parts)),
        early_outputs=cond.outputs,
        late_inputs=[*cond.inputs, *(port.tangent() for port in pick(cond.inputs, moving))],
        late_outputs=[port.tangent() for port in pick(cond.outputs, moved)],
        saves=residuals.looked_up_rows(cond, moving),
        varying=jax_core.varying(jax.typeof(index)),
    )
    results = bind(primal, index, operands)
    # JAX keeps every residual that is returned here, so only those that the tangent reads are.
    tangent, used = prune(tangent.replace(role=cond.role_after("tangent")), [True] * sum(moved))
    first_saved = len(operands) + sum(moving)
    kept_operands = pick(operands, used[: len(operands)])
    kept = [index, *kept_operands, *pick(results[count:], used[first_saved:])]
    start = len(kept_operands)

    def linear(kept: Sequence[Any], _: Any, *tangents: Any) -> list[Any]:
        index, *known = kept
        own = map(ad.instantiate_zeros, pick(pick(tangents, moving), used[len(moving) : first_saved]))
        return place(bind(tangent, index, [*known[:start], *own, *known[start:]]), moved, _zero_tangents(cond))

    return results[:count], moved, kept, linear


def _differentiable(cond: Conditional) -> Conditional:
    return cond.replace(branches=tuple(map(local_refs.without_local_refs, cond.branches)))


def _tangent_positions(moving: Sequence[bool]) -> dict[int, int]:
    """Where each moving operand's tangent lies, once those follow the operands."""
    return {i: len(moving) + n for n, i in enumerate(pick(range(len(moving)), moving))}


def _zero_tangents(cond: Conditional) -> list[ad.Zero]:
    return [ad.Zero(aval.to_tangent_aval()) for aval in cond.result_avals()]


jax_rules.register_derivatives(branch_p, _jvp, _linearize)
