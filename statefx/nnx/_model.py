"""The NNX objects that a conditional can reach.

Each conditional compares them all after each branch. Finding them costs several times as much, so a large model that
is being traced is searched once, and its next conditional only checks that the search still holds.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from statefx._objects import containers
from statefx._objects.containers import Items
from statefx._objects.search import Search, reached_from
from statefx.nnx import _compat as nnx_private

LARGE = 500  # Modules and Variables. Finding fewer takes less time than tracing a branch.


class Model(Search):
    """A search from some modules and Variables, with their guards."""

    def __init__(self, outermost: Items) -> None:
        super().__init__(outermost, nnx_private.LAYOUTS)
        variables, nodes = self.found(nnx_private.VARIABLE), self.found(nnx_private.NODE)
        self.bridges = containers.of_kinds(nodes, set(filter(nnx_private.is_bridge, set(map(type, nodes)))))
        self.guards = nnx_private.Guards(variables, nodes)
        # A shared guard keeps this search, and so old values, until the garbage collector runs. Tracers cost nothing.
        if len(variables) + len(nodes) >= LARGE and _is_traced(variables) and self.guards.can_share():
            self.guards.share(self)


def find(roots: Mapping[str, Any]) -> Model:
    """The objects that some operands and functions lead to."""
    return reached_from(dict(roots), nnx_private.LAYOUTS, _searched)


def _searched(outermost: Items) -> Model:
    earlier = nnx_private.search_of(outermost[0]) if outermost else None
    if earlier is not None and earlier.guards.is_idle() and all(map(earlier.has_found, outermost.values())):
        return earlier.reread() or Model(outermost)
    return Model(outermost)


def _is_traced(variables: Sequence[Any]) -> bool:
    values = nnx_private.VARIABLE.read(variables).values
    tracers = itertools.compress(values, map(isinstance, values, itertools.repeat(jax.core.Tracer)))
    return any(tracer.to_concrete_value() is None for tracer in itertools.islice(tracers, 1))
