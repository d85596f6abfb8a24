"""Makes a conditional out of branches that were each derived alone.

The branches of a switch share all its operands, but each reads a few. Differentiating each over all of them
would take quadratic time. So a rule works on a branch's own operands, and says which those are.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval, Jaxpr
from statefx._cond.conditional import Conditional, Port
from statefx._jaxpr import analysis, arrays, jaxprs
from statefx._mesh import casts


class Part(NamedTuple):
    """One branch, over only what it uses."""

    jaxpr: Jaxpr
    reads: Sequence[int]  # For each of its inputs, the conditional's operand.
    gives: Sequence[int | None]  # For each of its outputs, the conditional's result, or None to drop it.


def own_part(branch: Jaxpr) -> Part:
    narrow, used = jaxprs.narrowed(branch)
    return Part(narrow, arrays.pick(range(len(used)), used), range(len(branch.out_avals)))


def assemble(cond: Conditional, parts: Sequence[Part], inputs: Sequence[Port], outputs: Sequence[Port]) -> Conditional:
    """A conditional on the index of `cond`. A branch gives zeros for the results that its part lacks."""
    in_avals, out_avals = [port.aval for port in inputs], [port.aval for port in outputs]
    return cond.rewired([_branch(part, in_avals, out_avals) for part in parts], inputs, outputs)


def without_zeros(parts: Sequence[Part], count: int, keep: int = 0) -> tuple[list[Part], list[bool]]:
    """Drops those of `count` results, after the first `keep`, that are zero in every branch. Says which stay."""
    stays = [j < keep for j in range(count)]
    for part in parts:
        for j, is_zero in zip(part.gives, analysis.zero_outputs(part.jaxpr)):
            if j is not None and not is_zero:
                stays[j] = True
    moved: dict[int | None, int] = {j: new for new, j in enumerate(arrays.pick(range(count), stays))}
    return [part._replace(gives=[moved.get(j) for j in part.gives]) for part in parts], stays


def _branch(part: Part, in_avals: Sequence[Aval], out_avals: Sequence[Aval]) -> Jaxpr:
    jaxpr, reads, gives = part
    if None in gives:
        jaxpr = jax_core.dce(jaxpr, [j is not None for j in gives], keep=True)[0]
        gives = [j for j in gives if j is not None]
    distinct = list(dict.fromkeys(reads))
    given_avals = [in_avals[i] for i in distinct]
    if jaxpr.in_avals != given_avals or jaxpr.out_avals != list(out_avals) or list(gives) != list(range(len(gives))):

        def fitted(*args: Any) -> list[Any]:
            given = dict(zip(distinct, args))
            outs = dict(
                zip(gives, jaxprs.run(jaxpr, *(casts.retype(given[i], a) for i, a in zip(reads, jaxpr.in_avals))))
            )
            zeros = functools.cache(arrays.zeros)
            return [arrays.conform(outs[j], aval) if j in outs else zeros(aval) for j, aval in enumerate(out_avals)]

        branch = jax_core.trace(fitted, given_avals)
    else:
        branch = jaxpr
    own = dict(zip(distinct, branch.jaxpr.invars))
    return jax_core.with_inputs(branch, [own[i] if i in own else Var(aval) for i, aval in enumerate(in_avals)])
