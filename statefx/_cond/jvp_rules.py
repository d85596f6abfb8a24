"""The derivatives of a conditional are conditionals on the same index.

Forward mode makes one, which gives outputs and tangents. Reverse mode makes the conditional itself and a
tangent one, which `transpose_rule.py` then turns around. See `residuals.py` for what passes between those two.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad

from statefx._compat import jax_core, jax_transforms
from statefx._cond import branch_parts, residuals
from statefx._cond.branch_parts import Part
from statefx._cond.conditional import Conditional
from statefx._jaxpr import arrays, jaxprs, local_refs
from statefx._jaxpr.arrays import pick, place


def jvp(cond: Conditional, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    cond = cond.with_bodies(local_refs.without_local_refs)
    (index, *operands), tangents = primals, tangents[1:]
    has_tangent = [type(t) is not ad.Zero and arrays.is_inexact(aval) for t, aval in zip(tangents, cond.in_avals)]
    tangent_of, count = _tangent_positions(has_tangent), len(cond.out_avals)
    inexact = [arrays.is_inexact(aval) for aval in cond.out_avals]
    inputs = [*cond.inputs, *(port.tangent() for port in pick(cond.inputs, has_tangent))]

    def pushed(part: Part) -> Part:
        reads = [*part.reads, *(tangent_of[i] for i in part.reads if has_tangent[i])]
        push = functools.partial(_push, part, [has_tangent[i] for i in part.reads], inexact)
        gives = [*range(count), *pick(range(count, 2 * count), inexact)]
        return Part(jax_core.trace(push, [inputs[i].aval for i in reads]), reads, gives)

    parts = [pushed(branch_parts.own_part(branch)) for branch in cond.branches]
    parts, stays = branch_parts.without_zeros(parts, 2 * count, keep=count)
    out_has_tangent = stays[count:]
    outputs = [*cond.outputs, *(port.tangent() for port in pick(cond.outputs, out_has_tangent))]
    both = branch_parts.assemble(cond, parts, inputs, outputs).after("tangent")
    results = both.bind(index, [*operands, *pick(tangents, has_tangent)])
    return results[:count], place(results[count:], out_has_tangent, _zero_tangents(cond))


def _push(part: Part, has_tangent: Sequence[bool], inexact: Sequence[bool], *args: Any) -> list[Any]:
    """The outputs, then the tangents of the `inexact` ones."""
    operands, tangents = args[: len(has_tangent)], args[len(has_tangent) :]

    def of_perturbed(*xs: Any) -> tuple[list[Any], list[Any]]:
        outs = jaxprs.run(part.jaxpr, *place(xs, has_tangent, operands))
        return pick(outs, inexact), outs

    _, dots, outs = jax.jvp(of_perturbed, pick(operands, has_tangent), list(tangents), has_aux=True)
    return [*outs, *dots]


def linearize(
    cond: Conditional, is_vjp: bool, nonzero: Sequence[bool], index: Any, *operands: Any
) -> tuple[list[Any], list[bool], list[Any], Callable[..., list[Any]]]:
    """The outputs, which have tangents, the residuals, and a function of those and the operands' tangents."""
    cond = cond.with_bodies(local_refs.without_local_refs)
    has_tangent = [flag and arrays.is_inexact(aval) for flag, aval in zip(nonzero[1:], cond.in_avals)]
    tangent_of, count = _tangent_positions(has_tangent), len(cond.out_avals)
    primal_parts, linear_parts = [], []
    for part in map(branch_parts.own_part, cond.branches):
        primal_half, linear_half, own_out = jax_transforms.linearize(
            part.jaxpr, [has_tangent[i] for i in part.reads], is_vjp
        )
        primal_parts.append(part._replace(jaxpr=primal_half))
        linear_parts.append(
            Part(linear_half, [tangent_of[i] for i in part.reads if has_tangent[i]], pick(range(count), own_out))
        )
    linear_parts, out_has_tangent = branch_parts.without_zeros(linear_parts, count)
    primal, tangent = residuals.split(
        cond,
        list(map(residuals.Halves, primal_parts, linear_parts)),
        first_outputs=cond.outputs,
        second_inputs=[*cond.inputs, *(port.tangent() for port in pick(cond.inputs, has_tangent))],
        second_outputs=[port.tangent() for port in pick(cond.outputs, out_has_tangent)],
        saves=residuals.looked_up_rows(cond, has_tangent),
        varying=jax_core.varying(jax.typeof(index)),
    )
    results = primal.bind(index, operands)
    # JAX keeps every residual that is returned here, so only those that the tangent reads are.
    tangent, used = tangent.after("tangent").pruned([True] * sum(out_has_tangent))
    first_saved = len(operands) + sum(has_tangent)
    kept_operands = pick(operands, used[: len(operands)])
    kept = [index, *kept_operands, *pick(results[count:], used[first_saved:])]
    start = len(kept_operands)

    def linear(kept: Sequence[Any], _: Any, *tangents: Any) -> list[Any]:
        index, *known = kept
        own = map(ad.instantiate_zeros, pick(pick(tangents, has_tangent), used[len(has_tangent) : first_saved]))
        return place(tangent.bind(index, [*known[:start], *own, *known[start:]]), out_has_tangent, _zero_tangents(cond))

    return results[:count], out_has_tangent, kept, linear


def _tangent_positions(has_tangent: Sequence[bool]) -> dict[int, int]:
    """Where the tangent of each operand that has one lies, once those follow the operands."""
    return {i: len(has_tangent) + n for n, i in enumerate(pick(range(len(has_tangent)), has_tangent))}


def _zero_tangents(cond: Conditional) -> list[ad.Zero]:
    return [ad.Zero(aval.to_tangent_aval()) for aval in cond.result_avals()]
