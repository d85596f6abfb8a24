"""The primitive, its types, and the removal of what a loop does not need."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Primitive

from statefx._compat import jax_core, jax_loops, jax_rules
from statefx._compat.jax_core import Aval, Eqn
from statefx._jaxpr import arrays, interpreter
from statefx._lanes import operation
from statefx._loop.loop import Loop, either, positions

loop_p = Primitive("statefx_loop")
loop_p.multiple_results = True


def apply(loop: Loop, going: Any, operands: Sequence[Any]) -> list[Any]:
    return list(loop_p.bind(going, *operands, **vars(loop)))


def prune(loop: Loop, wanted: Sequence[bool]) -> tuple[Loop, list[bool]]:
    """The loop with only the carries that the flag and the wanted ones depend on, and which operands it takes."""
    kept = list(wanted)
    while True:
        body, used = jax_core.dce(loop.body, [True, *kept], keep=[False] * loop.const_count + kept)
        if loop.split(used)[1] == kept:
            return loop if all(used) else loop.with_operands(body, positions(used)), used
        kept = either(kept, loop.split(used)[1])


def as_eqn(eqn: Eqn, loop: Loop, takes: Sequence[bool], gives: Sequence[bool]) -> Eqn:
    """An equation for `loop`, over some of the arguments and results of another."""
    return eqn.replace(
        invars=arrays.pick(eqn.invars, takes),
        outvars=arrays.pick(eqn.outvars, gives),
        params=dict(vars(loop)),
        effects=jax_core.caller_effects([loop.body]),
    )


def _types(*_: Aval, **params: Any) -> tuple[list[Aval], set[Any]]:
    loop = Loop(**params)
    what = "The body" if loop.role == "forward" else "The derivative of the body"
    operation.refuse_collectives([loop.body], loop.site, loop.lanes, f"{what} of the loop", "what cond_fun returns")
    return loop.result_avals(), jax_core.caller_effects([loop.body])


def _dce(wanted: list[bool], eqn: Eqn) -> tuple[list[bool], Eqn | None]:
    if not any(wanted) and not any(map(jax_core.is_observable, eqn.effects)):
        return [False] * len(eqn.invars), None
    whole = Loop(**eqn.params)
    loop, used = prune(whole, wanted)
    return [True, *used], as_eqn(eqn, loop, [True, *used], whole.split(used)[1])


def _reopen(eqn: Eqn, values: list[Any], opened: interpreter.Opener) -> list[Any]:
    """What the new body closes over becomes constants that the lanes share."""
    going, *operands = values
    loop = Loop(**eqn.params)
    body, extra = jax_core.trace_open(opened(loop.body), loop.in_avals, "a loop's body")
    origins = [*[None] * len(extra), *range(len(operands))]
    return apply(loop.with_operands(body, origins), going, [*extra, *operands])


loop_p.def_effectful_abstract_eval(_types)
jax_rules.register_dce(loop_p, _dce)
jax_loops.register_hijax(loop_p)
interpreter.register(loop_p, _reopen)
