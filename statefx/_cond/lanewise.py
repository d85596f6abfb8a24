"""A conditional's branches as functions of all its lanes, for reports."""

import jax

from statefx._cond.conditional import Conditional
from statefx._jaxpr import compat, jaxprs
from statefx._jaxpr.compat import Eqn, Jaxpr
from statefx._lanes.batch import LANES


def on_all_lanes(eqn: Eqn) -> list[Jaxpr]:
    """Each branch of a conditional as plain `vmap` would run it, for reports."""
    cond = Conditional(**eqn.params)

    def batched(branch: Jaxpr) -> Jaxpr:
        fun = lambda *xs: jaxprs.run(branch, *xs)
        for level in cond.lanes[::-1]:
            fun = jax.vmap(fun, level.in_axes, axis_name=LANES, axis_size=level.size)
        return compat.trace(fun, cond.operand_avals())

    with compat.surroundings(eqn):
        return list(map(batched, cond.branches))
