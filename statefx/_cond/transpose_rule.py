"""The transpose of a tangent conditional is a conditional on the same index.

An operand that the lanes share becomes a result with no lane axis, which `_lanes/summing/sums.py` adds up.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from statefx._compat import jax_core
from statefx._compat.jax_core import Jaxpr
from statefx._cond import branch_parts
from statefx._cond.branch_parts import Part
from statefx._cond.conditional import Conditional
from statefx._jaxpr import arrays, jaxprs
from statefx._jaxpr.arrays import pick, place
from statefx._lanes.summing import additions
from statefx._mesh import casts, partial_sums


def transpose(cond: Conditional, cotangents: Sequence[Any], index: Any, *operands: Any) -> list[Any]:
    linear = [ad.is_undefined_primal(x) for x in operands]
    fixed = [not flag for flag in linear]
    given = [type(ct) is not ad.Zero for ct in cotangents]
    varying = jax_core.varying(jax.typeof(index))
    inputs = [*pick(cond.inputs, fixed), *(port.cotangent() for port in pick(cond.outputs, given))]
    new_position = {i: n for n, i in enumerate(pick(range(len(fixed)), fixed))}

    def pulled(part: Part) -> Part:
        reads = [*(new_position[i] for i in part.reads if fixed[i]), *range(sum(fixed), len(inputs))]
        # A custom rule is traced after the call, and brings casts of its own.
        pull = functools.partial(_pull, casts.keep_local(part.jaxpr, varying), [linear[i] for i in part.reads], given)
        jaxpr = jax_core.trace(pull, [inputs[i].aval for i in reads])
        jaxpr = partial_sums.deferred(jaxpr, sum(given), varying, f"A branch of the conditional at {cond.site.source}")
        return Part(additions.in_place(jaxpr), reads, [i for i in part.reads if linear[i]])

    parts = [pulled(branch_parts.own_part(branch)) for branch in cond.branches]
    parts, reached = branch_parts.without_zeros(parts, len(operands))
    outputs = [port.cotangent() for port in pick(cond.inputs, reached)]
    # Transposing turns the tangent conditional into the backward one, and adds none.
    backward = branch_parts.assemble(cond, parts, inputs, outputs).as_primal().after("backward")
    wide = backward.with_wide_sums([None in port.axes for port in outputs])
    outs = wide.bind(index, [*pick(operands, fixed), *pick(cotangents, given)])
    outs = arrays.conform_all(outs, backward.result_avals())
    return [None, *place(outs, reached, [None] * len(reached))]


def _pull(branch: Jaxpr, linear: Sequence[bool], given: Sequence[bool], *args: Any) -> list[Any]:
    """The cotangents of the `linear` operands, from the other operands and the `given` cotangents."""
    count = linear.count(False)
    operands = place(args[:count], [not flag for flag in linear], [None] * len(linear))

    def of_linear(*xs: Any) -> list[Any]:
        return pick(jaxprs.run(branch, *place(xs, linear, operands)), given)

    transposed = jax.linear_transpose(of_linear, *map(arrays.zeros, pick(branch.in_avals, linear)))
    return list(transposed(list(args[count:])))
