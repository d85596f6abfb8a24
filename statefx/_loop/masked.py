"""The lowering that runs each trip on all lanes, and keeps the carries of those that have finished.

A finished lane holds a carry that `cond_fun` turned down, and the body may hang on it. So a statefx loop in
the body starts with its flag down on that lane, and any other hazard gets the operands of a live lane:

    y = while_loop[...] x        becomes        y = while_loop[...] (x if live else x of a live lane)
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from statefx._jaxpr import analysis, arrays, compat, interpreter, jaxprs, table
from statefx._jaxpr.compat import Eqn, Jaxpr
from statefx._jaxpr.table import Kind
from statefx._lanes.batch import LANES
from statefx._loop.loop import Loop
from statefx._loop.primitive import prune


def to_the_end(loop: Loop, going: jax.Array, operands: Sequence[Any]) -> list[Any]:
    consts, init = loop.split(operands)
    trip = over_lanes(loop)
    return lax.while_loop(lambda state: state[0].any(), lambda state: trip(consts, state), start(loop, going, init))[1:]


def start(loop: Loop, going: jax.Array, init: Sequence[Any]) -> list[Any]:
    return [going, *arrays.conform_all(init, loop.result_avals())]


def over_lanes(loop: Loop) -> Callable[[Sequence[Any], Sequence[Any]], list[Any]]:
    """One trip, `(consts, [going, *carry]) -> [going, *carry]`. Some lane must be live."""
    (level,) = loop.lanes
    body = jaxprs.inlined(loop.body) if loop.hazard() else loop.body
    own = _own_variables(body, level.in_mapped)
    held = _held_by_inner_loops(loop, body, own)

    def one_lane(live: jax.Array, *operands: Any) -> list[Any]:
        outs = interpreter.run(body, operands, lambda eqn, values: _made_safe(body, own, live, eqn, values))
        carry = arrays.conform_all(outs[1:], loop.out_avals)
        return [
            live & outs[0],
            *(x if h else arrays.where(live, x, old) for x, old, h in zip(carry, loop.split(operands)[1], held)),
        ]

    def trip(consts: Sequence[Any], state: Sequence[Any]) -> list[Any]:
        each = jax.vmap(one_lane, (0, *level.in_axes), axis_name=LANES)
        return arrays.conform_all(each(state[0].astype(bool), *consts, *state[1:]), list(map(jax.typeof, state)))

    return trip


def _own_variables(body: Jaxpr, mapped: Sequence[bool]) -> set[Any]:
    """The variables that may differ between lanes."""
    own = set(arrays.pick(body.jaxpr.invars, mapped))
    for eqn in body.eqns:
        if not own.isdisjoint(jaxprs.variables(eqn.invars)):
            own.update(eqn.outvars)
    return own


def _can_rest(eqn: Eqn, own: set[Any]) -> bool:
    """Whether this is a statefx loop whose lanes end apart in any case, so that more may as well sit it out."""
    if table.kind(eqn) is not Kind.LOOP:
        return False
    _, steer = prune(Loop(**eqn.params), [False] * len(eqn.outvars))
    return not own.isdisjoint(jaxprs.variables(arrays.pick(eqn.invars, [True, *steer])))


def _held_by_inner_loops(loop: Loop, body: Jaxpr, own: set[Any]) -> list[bool]:
    """Which carries only inner loops change. A finished lane's come through as they were, with no select."""
    origin = {var: var for var in body.jaxpr.invars}
    for eqn in body.eqns:
        if _can_rest(eqn, own):
            for before, after in zip(eqn.invars[::-1], eqn.outvars[::-1]):
                if not isinstance(before, Literal) and before in origin:
                    origin[after] = origin[before]
    _, inputs = loop.split(body.jaxpr.invars)
    return [
        any(origin.get(x) is var for x in jaxprs.variables([out])) for var, out in zip(inputs, body.jaxpr.outvars[1:])
    ]


def _made_safe(body: Jaxpr, own: set[Any], live: jax.Array, eqn: Eqn, values: list[Any]) -> list[Any] | None:
    if _can_rest(eqn, own):
        return interpreter.bind(eqn, [arrays.where(live, values[0], jnp.zeros_like(values[0])), *values[1:]])
    if analysis.hazard(compat.with_body(body, eqns=[eqn])) is None:
        return None
    first_live = lax.all_gather(live, LANES).argmax()

    def stand_in(x: Any) -> Any:
        lanes = lax.all_gather(x, LANES)
        return arrays.where(live, x, lax.dynamic_index_in_dim(lanes, first_live, keepdims=False))

    is_own = [not own.isdisjoint(jaxprs.variables([atom])) for atom in eqn.invars]
    return interpreter.bind(eqn, [stand_in(x) if flag else x for x, flag in zip(values, is_own)])
