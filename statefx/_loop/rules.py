"""What JAX asks of a loop, and which function answers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from statefx._compat import jax_core, jax_rules
from statefx._compat.jax_core import Eqn
from statefx._jaxpr import arrays, interpreter, structure
from statefx._lanes import lowering_rule
from statefx._lanes.in_place import scanned_buffers, write_order
from statefx._lanes.lowering import Lowering
from statefx._lanes.summing import sums
from statefx._loop import batching_rule, jvp_rule, partial_eval_rules, reverse_rules, serial, sum_rule
from statefx._loop.loop import Loop


def register(lowerings: Sequence[Lowering]) -> None:
    primitive, rule = Loop.primitive, Loop.rule
    primitive.def_impl(rule(_evaluate))
    lowering_rule.register(Loop, lowerings, _lower, Loop.as_written)
    batching.fancy_primitive_batchers[primitive] = rule(batching_rule.batch)
    ad.primitive_jvps[primitive] = rule(jvp_rule.jvp)
    jax_rules.register_reverse_linearization(primitive, rule(reverse_rules.linearize))
    ad.primitive_transposes[primitive] = rule(reverse_rules.transpose)
    jax_rules.register_staging(
        primitive,
        rule(partial_eval_rules.partial_eval),
        rule(partial_eval_rules.under_checkpoint),
        rule(partial_eval_rules.rematerialize),
    )
    jax_rules.register_dce(primitive, _dce)
    interpreter.register(primitive, _reopen)
    sums.register(primitive, sum_rule.summed, sum_rule.gains)


def _lower(loop: Loop, ctx: mlir.LoweringRuleContext, lowerings: Sequence[Lowering], *args: ir.Value) -> list[ir.Value]:
    loop = loop.replace(body=write_order.with_reads_first(scanned_buffers.carried(loop.body), loop.aliases))
    if loop.is_inner_part and not loop.lanes:  # There is nothing to choose, and no report need list it.
        return lowering_rule.emit(ctx, loop, serial.alone, *args)
    decision = lowering_rule.decide(ctx, loop, lowerings, lowering_rule.target_of(ctx, loop, args))
    return lowering_rule.emit(ctx, decision.op, decision.choice.lowering.emitter(decision.op, decision.target), *args)


def _evaluate(loop: Loop, going: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    """Outside `jit`, each call traces its body afresh. Bodies that are alike share one compiled loop."""
    with jax.disable_jit(False):
        return _compiled(structure.Alike(vars(loop)))(going, operands)


@functools.lru_cache(maxsize=128)
def _compiled(params: structure.Alike) -> Callable[..., list[jax.Array]]:
    return jax.jit(lambda going, operands: Loop(**params.value).apply(going, operands))


def _dce(wanted: list[bool], eqn: Eqn) -> tuple[list[bool], Eqn | None]:
    if not any(wanted) and not any(map(jax_core.is_observable, eqn.effects)):
        return [False] * len(eqn.invars), None
    whole = Loop(**eqn.params)
    loop, used = whole.pruned(wanted)
    args, results = arrays.pick(eqn.invars, [True, *used]), arrays.pick(eqn.outvars, whole.split(used)[1])
    return [True, *used], loop.as_eqn(eqn, args, results)


def _reopen(eqn: Eqn, values: list[Any], opened: interpreter.Opener) -> list[Any]:
    """What the new body closes over becomes constants that the lanes share."""
    going, *operands = values
    loop = Loop(**eqn.params)
    body, extra = jax_core.trace_open(opened(loop.body), loop.in_avals_for(operands), "a loop's body")
    origins = [*[None] * len(extra), *range(len(operands))]
    return loop.with_operands(body, origins).apply(going, [*extra, *operands])
