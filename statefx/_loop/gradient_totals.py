"""Adds a trip's gradients to running totals, touching only the rows that the trip read.

Adding the whole gradient of `xs[i]` on every trip would make the backward pass quadratic in the length of `xs`.
An inner loop or conditional would return such a gradient, so it is handed the running total to add to.
"""

import collections
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Literal, Var

from statefx._compat import jax_core
from statefx._compat.jax_core import Atom, Eqn, Jaxpr
from statefx._cond.conditional import Conditional
from statefx._jaxpr import analysis, arrays, fragments, interpreter, jaxprs, table
from statefx._jaxpr.table import Kind
from statefx._lanes.in_place import buffers
from statefx._lanes.summing import additions, totals
from statefx._lanes.summing.additions import Addition
from statefx._lanes.summing.totals import Total
from statefx._loop import running_totals
from statefx._loop.loop import Loop


def run_adding(jaxpr: Jaxpr, args: Sequence[jax.Array], so_far: Sequence[jax.Array]) -> list[jax.Array]:
    """The outputs of the jaxpr, with the first ones added to `so_far`."""
    jaxpr = additions.with_buffers_in_sight(jaxpr)
    summed, others = jaxpr.jaxpr.outvars[: len(so_far)], jaxpr.jaxpr.outvars[len(so_far) :]
    zeros, so_far = analysis.zero_values(jaxpr), list(so_far)
    terms = _terms(jaxpr, so_far)

    def with_totals_inside(eqn: Eqn, values: list[Any]) -> list[Any] | None:
        own = {j: terms[var] for j, var in enumerate(eqn.outvars) if var in terms and _can_add_inside(eqn, j, zeros)}
        if not own or len(set(own.values())) < len(own):
            return None
        results = _add_inside(eqn, values, {j: so_far[k] for j, k in own.items()})
        for j, k in own.items():
            so_far[k], results[j] = results[j], arrays.zeros(jax_core.aval_of(eqn.outvars[j]))
            zeros.add(eqn.outvars[j])
        return results

    # Run once for all variables. Dead code elimination then drops the dense arrays that nothing reads.
    variables = [*jaxpr.jaxpr.invars, *jaxpr.jaxpr.constvars, *jaxprs.producers(jaxpr)]
    everything = jax_core.with_signature(jaxpr, jaxpr.jaxpr.invars, variables)
    values = dict(zip(variables, interpreter.run(everything, args, with_totals_inside)))
    unbuilt: dict[Var, Total] = {}

    def read(atom: Atom) -> jax.Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    def total(atom: Atom) -> Total:
        if analysis.is_zero(atom, zeros):
            return Total(jax_core.aval_of(atom))
        return unbuilt[atom] if isinstance(atom, Var) and atom in unbuilt else totals.known(read(atom))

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


def _terms(jaxpr: Jaxpr, so_far: Sequence[jax.Array]) -> dict[Var, int]:
    """The buffers whose only use is to be added to one of the first outputs, each with the position of that."""
    atoms = [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.jaxpr.outvars]
    uses, producers = collections.Counter(jaxprs.variables(atoms)), jaxprs.producers(jaxpr)
    found = {}
    for k, total in enumerate(so_far):
        aval = jax.typeof(total)
        waiting = jaxprs.variables([jaxpr.jaxpr.outvars[k]]) if buffers.is_buffer(aval) else []
        while waiting:
            if uses[var := waiting.pop()] == 1 and var in producers and jax_core.aval_of(var) == aval:
                found[var] = k
                count = {Kind.ADD: 2, Kind.SCATTER_ADD: 1}.get(table.kind(producers[var]), 0)
                waiting += jaxprs.variables(producers[var].invars[:count])
    return found


def _can_add_inside(eqn: Eqn, result: int, zeros: set[Var]) -> bool:
    if eqn.primitive is Conditional.primitive:
        cond = Conditional(**eqn.params)
        return None not in cond.outputs[result].axes and not cond.saved
    return running_totals.is_result(eqn, result) and analysis.is_zero(eqn.invars[result - len(eqn.outvars)], zeros)


def _add_inside(eqn: Eqn, values: list[Any], so_far: dict[int, jax.Array]) -> list[Any]:
    """The equation's results, with these added to some of them."""
    if eqn.primitive is Loop.primitive:
        first = len(values) - len(eqn.outvars)
        return interpreter.bind(eqn, [so_far.get(i - first, x) for i, x in enumerate(values)])
    cond, count = Conditional(**eqn.params), len(eqn.invars) - 1
    order = [*so_far, *(j for j in range(len(eqn.outvars)) if j not in so_far)]

    def adding(branch: Jaxpr) -> Jaxpr:
        def run(*args: jax.Array) -> list[jax.Array]:
            outvars = [branch.jaxpr.outvars[j] for j in order]
            reordered = jax_core.with_signature(branch, branch.jaxpr.invars, outvars)
            results = dict(zip(order, run_adding(reordered, args[:count], args[count:])))
            return arrays.conform_all([results[j] for j in sorted(results)], cond.out_avals)

        traced = jax_core.trace(run, [*cond.in_avals, *(cond.out_avals[j] for j in so_far)])
        return fragments.with_outputs(traced, traced.jaxpr.outvars)  # The dense arrays would count in its price.

    lanes = (level._replace(in_axes=(*level.in_axes, *(level.out_axes[j] for j in so_far))) for level in cond.lanes)
    with cond.call_context():
        new = cond.with_bodies(adding).replace(lanes=tuple(lanes))
    return new.apply(values[0], [*values[1:], *so_far.values()])
