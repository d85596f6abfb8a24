"""Reaches the loop of a Lineax solver.

Lineax binds one primitive, and calls `solver.compute` only when that is lowered. The solver is in a pytree that the
equation describes, so a wrapper with the same leaves can take its place. Lineax's own derivative rules then use it too.
"""

import dataclasses
import functools
from typing import Any

import jax

from statefx._compat.jax_core import Eqn
from statefx._compat.jax_custom_rules import Through
from statefx._jaxpr import table

_SOLVER = 4  # After the operator, the state, the vector and the options.


@functools.partial(jax.tree_util.register_dataclass, data_fields=["solver"], meta_fields=["through"])
@dataclasses.dataclass(frozen=True)
class _Solver:
    solver: Any
    through: Through

    def compute(self, *args: Any) -> Any:
        return self.through(self.solver.compute, *args)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "solver"), name)


def is_solve(eqn: Eqn) -> bool:
    if eqn.primitive.name != table.LINEAX_SOLVE or "treedef" not in eqn.params:
        return False
    nodes = [part.node_data() for part in eqn.params["treedef"].children()]
    return len(nodes) > _SOLVER and nodes[_SOLVER] is not None and hasattr(nodes[_SOLVER][0], "compute")


def with_solver_called(eqn: Eqn, through: Through) -> Eqn:
    parts = eqn.params["treedef"].children()
    wrapper = jax.tree.structure(_Solver(0, through))
    parts[_SOLVER] = wrapper.compose(parts[_SOLVER])
    return eqn.replace(params=eqn.params | {"treedef": jax.tree_util.treedef_tuple(parts)})
