"""One trip of all lanes, which keeps the carries of those that have finished.

A finished lane holds a carry that `cond_fun` turned down, and the body may hang on it. So a statefx loop in
the body starts with its flag down on that lane, and any other hazard gets the operands of a live lane:

    y = svd(x)        ->        y = svd(x if live else the x of a live lane)
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, Var

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import analysis, arrays, fragments, interpreter, jaxprs, table
from statefx._jaxpr.table import Kind
from statefx._lanes.in_place import buffers, masks
from statefx._lanes.operation import LANES
from statefx._lanes.running import cross_lane
from statefx._loop.loop import Loop
from statefx._mesh import casts

State = list[jax.Array]  # A flag for each lane, of any dtype, and then the carry.


def start(loop: Loop, going: jax.Array, init: Sequence[jax.Array]) -> State:
    return [going, *arrays.conform_all(init, loop.result_avals())]


def over_lanes(loop: Loop) -> Callable[[Sequence[jax.Array], State], State]:
    """One trip, from the constants and the state. Some lane must be live."""
    (level,) = loop.lanes
    body, own = _opened(loop)

    def safely(*args: jax.Array) -> list[jax.Array]:
        *operands, live = args
        return loop.typed(interpreter.run(body, operands, lambda eqn, values: _made_safe(body, own, live, eqn, values)))

    safe = jax_core.trace(safely, [*loop.in_avals, loop.body.out_avals[0]])
    aliases = _aliases(loop, body, own)

    def one_lane(live: jax.Array, *operands: jax.Array) -> State:
        going, *carry = masks.if_live(safe, live, [*operands, live], aliases)
        return [live & going, *carry]

    def trip(consts: Sequence[jax.Array], state: State) -> State:
        each = jax.vmap(one_lane, (0, *level.in_axes), axis_name=LANES)
        return arrays.conform_all(each(state[0].astype(bool), *consts, *state[1:]), list(map(jax.typeof, state)))

    return trip


def aliases(loop: Loop) -> buffers.Aliases:
    """For each output of the body, the operand that a masked pass has to choose on a finished lane."""
    return _aliases(loop, *_opened(loop))


def _opened(loop: Loop) -> tuple[Jaxpr, set[Var]]:
    """The body with its hazards out of their `jit`s, and its values that may differ between lanes."""
    # Every derivative has been taken by now, so custom rules are only calls.
    body = fragments.inlined(loop.body, lambda eqn: _is_hazard(loop.body, eqn), {Kind.CALL, *table.CUSTOM_RULES})
    return body, analysis.per_lane(body, loop.lanes[0].in_mapped)


def _is_hazard(body: Jaxpr, eqn: Eqn) -> bool:
    return analysis.hazard(jax_core.with_body(body, eqns=[eqn])) is not None


def _skips_finished_lanes(eqn: Eqn, own: set[Var]) -> bool:
    """Whether this is a statefx loop whose lanes end apart in any case, so that it can skip finished ones too."""
    if table.kind(eqn) is not Kind.LOOP:
        return False
    _, steers = Loop(**eqn.params).pruned([False] * len(eqn.outvars))
    return not own.isdisjoint(jaxprs.variables(arrays.pick(eqn.invars, [True, *steers])))


def _aliases(loop: Loop, body: Jaxpr, own: set[Var]) -> buffers.Aliases:
    """A carry needs no choice if only loops that skip finished lanes change it."""
    origin = {var: i for i, var in enumerate(body.jaxpr.invars)}
    for eqn in body.eqns:
        if _skips_finished_lanes(eqn, own):
            for before, after in zip(eqn.invars[::-1], eqn.outvars[::-1]):
                if not isinstance(before, Literal) and before in origin:
                    origin[after] = origin[before]
    return [
        None if not isinstance(out, Literal) and origin.get(out) == alias else alias
        for out, alias in zip(body.jaxpr.outvars, loop.aliases)
    ]


def _made_safe(
    body: Jaxpr, own: set[Var], live: jax.Array, eqn: Eqn, values: list[jax.Array]
) -> list[jax.Array] | None:
    if _skips_finished_lanes(eqn, own):
        going = jnp.asarray(values[0])
        return interpreter.bind(eqn, [masks.choose(live, going, jnp.zeros_like(going)), *values[1:]])
    # An inner loop whose lanes end together has the trips of a live lane on every lane, so only its body can do harm.
    is_safe_loop = table.kind(eqn) is Kind.LOOP and analysis.hazard(eqn.params["body"]) is None
    if is_safe_loop or not _is_hazard(body, eqn):
        return None
    is_own = [not isinstance(atom, Literal) and atom in own for atom in eqn.invars]
    return interpreter.bind(eqn, [_stand_in(live, x) if flag else x for x, flag in zip(values, is_own)])


def _stand_in(live: jax.Array, x: jax.Array) -> jax.Array:
    def of_first_live(flags: jax.Array, lanes: jax.Array) -> jax.Array:
        first = casts.retype(flags.argmax(), jax.typeof(lanes))
        return arrays.row(lanes, first)

    return masks.choose(live, x, cross_lane.combine(of_first_live, [], [live, x], jax.typeof(x)))
