"""Builds a conditional again around other branches, which may close over new values."""

from collections.abc import Sequence
from typing import Any

import jax

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._cond.conditional import Conditional, Port
from statefx._cond.primitive import bind, branch_p
from statefx._jaxpr import interpreter, jaxprs


def _reopen(eqn: Eqn, values: list[Any], opened: interpreter.Opener) -> list[Any]:
    index, *operands = values
    cond = Conditional(**eqn.params)
    traced = [jax_core.trace_open(opened(branch), cond.in_avals, "a branch") for branch in cond.branches]
    # What any branch closes over becomes an operand of all, and is shared by the lanes.
    extra = list({id(x): x for _, consts in traced for x in consts}.values())
    slots = {id(x): i for i, x in enumerate(extra)}

    def widened(jaxpr: Jaxpr, consts: Sequence[Any]) -> Jaxpr:
        def branch(*args: Any) -> list[Any]:
            own = [args[slots[id(x)]] for x in consts]
            return jaxprs.run(jaxpr, *own, *args[len(extra) :])

        return jax_core.trace(branch, [*map(jax.typeof, extra), *cond.in_avals])

    inputs = [*(Port(jax.typeof(x), (None,) * len(cond.lanes)) for x in extra), *cond.inputs]
    cond = cond.rewired([widened(*pair) for pair in traced], inputs, cond.outputs)
    return bind(cond, index, [*extra, *operands])


interpreter.register(branch_p, _reopen)
