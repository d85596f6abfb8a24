"""The branches of a conditional, or the body of a loop, as functions of all its lanes."""

import jax

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import arrays, jaxprs
from statefx._lanes import operation
from statefx._lanes.operation import LANES
from statefx._mesh import local_code


def on_all_lanes(eqn: Eqn) -> list[Jaxpr]:
    """Each jaxpr of one of statefx's equations, as plain `vmap` would run it."""
    op = operation.of(eqn)
    split = {axis for level in op.lanes for axis in arrays.mesh_names(level.mesh_axis)}
    op = op.replace(lanes=tuple(level._replace(mesh_axis=None) for level in op.lanes))
    op = op.with_bodies(lambda body: local_code.without_axes(body, split))

    def batched(body: Jaxpr) -> Jaxpr:
        fun = lambda *xs: jaxprs.run(body, *xs)
        for level in op.lanes[::-1]:
            fun = jax.vmap(fun, level.in_axes, axis_name=LANES, axis_size=level.size)
        return jax_core.trace(fun, op.operand_avals())

    with jax_core.surroundings(eqn), op.call_context():
        return list(map(batched, op.bodies))
