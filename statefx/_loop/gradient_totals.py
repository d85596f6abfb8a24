"""Adds a trip's gradients to running totals, touching only the rows that the trip read.

Adding the whole gradient of `xs[i]` on every trip would make the backward pass quadratic in the length of `xs`.
"""

from collections.abc import Sequence

import jax
from jax.extend.core import Literal, Var

from statefx._compat import jax_core
from statefx._compat.jax_core import Atom, Eqn, Jaxpr
from statefx._jaxpr import analysis, arrays, fragments, jaxprs
from statefx._lanes import additions, buffers, totals
from statefx._lanes.additions import Addition
from statefx._lanes.totals import Total


def run_adding(jaxpr: Jaxpr, args: Sequence[jax.Array], so_far: Sequence[jax.Array]) -> list[jax.Array]:
    """The outputs of the jaxpr, with the first ones added to `so_far`."""
    jaxpr = fragments.inlined(jaxpr, lambda eqn: any(map(buffers.is_buffer, map(jax_core.aval_of, eqn.outvars))))
    # Run once for all variables. Dead code elimination then drops the dense arrays that nothing reads.
    variables = [*jaxpr.jaxpr.invars, *jaxpr.jaxpr.constvars, *jaxprs.producers(jaxpr)]
    values = dict(zip(variables, jaxprs.run(jax_core.with_signature(jaxpr, jaxpr.jaxpr.invars, variables), *args)))
    zeros = analysis.zero_values(jaxpr)
    unbuilt: dict[Var, Total] = {}

    def read(atom: Atom) -> jax.Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    def total(atom: Atom) -> Total:
        if analysis.is_zero(atom, zeros):
            return Total(jax_core.aval_of(atom))
        return unbuilt[atom] if isinstance(atom, Var) and atom in unbuilt else totals.known(read(atom))

    summed, others = jaxpr.jaxpr.outvars[: len(so_far)], jaxpr.jaxpr.outvars[len(so_far) :]
    for eqn, addition in _additions_behind(summed, jaxpr, zeros):
        operands = [total(atom) if flag else read(atom) for atom, flag in zip(eqn.invars, addition.takes_total)]
        unbuilt[eqn.outvars[0]] = addition.run(operands)
    return [*(total(atom).added_to(x) for atom, x in zip(summed, so_far)), *map(read, others)]


def _additions_behind(outputs: Sequence[Atom], jaxpr: Jaxpr, zeros: set[Var]) -> list[tuple[Eqn, Addition]]:
    """The additions, in order, from which only additions lead to these outputs."""
    wanted, found = set(jaxprs.variables(outputs)), []
    for eqn in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(eqn.outvars) and (addition := additions.of(eqn, zeros)):
            wanted.update(jaxprs.variables(arrays.pick(eqn.invars, addition.takes_total)))
            found.append((eqn, addition))
    return found[::-1]
