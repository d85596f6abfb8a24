"""What JAX asks of a conditional, and which function answers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from statefx._compat import jax_core, jax_rules
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._cond import (
    batching_rule,
    eager_rule,
    jvp_rules,
    lowering_rule,
    partial_eval_rules,
    sum_rule,
    transpose_rule,
)
from statefx._cond.conditional import Conditional, Port
from statefx._jaxpr import arrays, interpreter, jaxprs
from statefx._lanes import lowering_rule as shared_lowering_rule
from statefx._lanes import operation
from statefx._lanes.lowering import Lowering
from statefx._lanes.operation import Emitter
from statefx._lanes.summing import sums
from statefx._mesh import casts


def register(
    kind: type[Conditional],
    lowerings: Sequence[Lowering],
    eagerly: Emitter,
    lower: Callable[..., Any] = lowering_rule.lower,
) -> None:
    """`eagerly` runs one level of lanes outside `jit`."""
    primitive, rule = kind.primitive, kind.rule
    primitive.def_impl(rule(functools.partial(eager_rule.evaluate, lanes=eagerly)))
    shared_lowering_rule.register(kind, lowerings, lower, kind.as_written)
    batching.fancy_primitive_batchers[primitive] = rule(batching_rule.batch)
    jax_rules.register_derivatives(primitive, rule(jvp_rules.jvp), rule(jvp_rules.linearize))
    ad.primitive_transposes[primitive] = rule(transpose_rule.transpose)
    jax_rules.register_staging(
        primitive,
        rule(partial_eval_rules.partial_eval),
        rule(partial_eval_rules.by_policy),
        rule(partial_eval_rules.rematerialize),
    )
    jax_rules.register_dce(primitive, _dce)
    jax_rules.borrow_cond_rules(primitive)
    jax_rules.register_sparse(primitive, rule(_sparse))
    interpreter.register(primitive, _reopen)
    sums.register(primitive, sum_rule.summed)


def _dce(wanted: list[bool], eqn: Eqn) -> tuple[list[bool], Eqn | None]:
    if not any(wanted) and not any(map(jax_core.is_observable, eqn.effects)):
        return [False] * len(eqn.invars), None
    if any(map(jax_core.is_ref_effect, eqn.effects)):
        return [True] * len(eqn.invars), eqn  # Its effects name its operands, so all of them stay.
    cond, used = operation.of(eqn).pruned(wanted)
    used = [True, *used]
    return used, cond.as_eqn(eqn, arrays.pick(eqn.invars, used), arrays.pick(eqn.outvars, wanted))


def _sparse(cond: Conditional, sparsified: Callable[[Jaxpr], Callable[..., Any]], index: Any, *operands: Any) -> Any:
    """Sparse operands are pytrees of arrays, which `lax.switch` takes. Lanes need them dense."""
    if cond.lanes:
        return cond.apply(index, [x.todense() if hasattr(x, "todense") else x for x in operands])
    return lax.switch(jnp.asarray(cond.branch_of(index), jnp.int32), list(map(sparsified, cond.branches)), *operands)


def _reopen(eqn: Eqn, values: list[Any], opened: interpreter.Opener) -> list[Any]:
    """Builds a conditional again around other branches, which may close over new values."""
    cond, (index, *operands) = operation.of(eqn), values
    avals = cond.in_avals_for(operands)
    traced = [jax_core.trace_open(opened(branch), avals, "a branch") for branch in cond.branches]
    # What any branch closes over becomes an operand of all, and is shared by the lanes.
    extra = list({id(x): x for _, consts in traced for x in consts}.values())
    slots = {id(x): i for i, x in enumerate(extra)}
    # Like every operand, they are typed as differing between the devices that the index differs between.
    extra = [arrays.vary(x, jax_core.varying(jax.typeof(index))) for x in extra]

    def widened(jaxpr: Jaxpr, consts: Sequence[Any]) -> Jaxpr:
        def branch(*args: Any) -> list[Any]:
            own = [casts.retype(args[slots[id(x)]], jax.typeof(x)) for x in consts]
            return jaxprs.run(jaxpr, *own, *args[len(extra) :])

        return jax_core.trace(branch, [*map(jax.typeof, extra), *avals])

    inputs = [*(Port(jax.typeof(x), (None,) * len(cond.lanes)) for x in extra), *cond.inputs]
    return cond.rewired([widened(*pair) for pair in traced], inputs, cond.outputs).bind(index, [*extra, *operands])
