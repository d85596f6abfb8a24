"""The NNX objects that a conditional can reach, and how it learns which of them a branch changed.

Ordinarily each conditional searches them, and compares them all after each branch. With `self` as the operand that is
quadratic in the depth of the model. So a large model that is being traced is searched once. Its objects then share one
guard, which NNX asks before it assigns to any of them, and only those that it asked about are compared.
"""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from statefx._state import containers
from statefx._state.containers import Items
from statefx._state.search import Link, Search
from statefx.nnx import _compat as nnx_private

LARGE = 500  # Modules and Variables. Comparing fewer takes less time than tracing a branch.

_OUTERMOST = containers.empty()


def find(roots: Mapping[str, Any]) -> "Model":
    """The objects that some operands and functions lead to."""
    approach = Search(dict(roots), dict.fromkeys(nnx_private.KINDS, _OUTERMOST))
    outermost = approach.found(_OUTERMOST)
    journal = nnx_private.listener_of(outermost[0]) if outermost else None
    if journal is not None and journal.is_usable() and all(map(journal.model.has_found, outermost)):
        journal.restart()
        model = journal.model
    else:
        model = Model(outermost)
    model.approach = approach
    return model


class Model(Search):
    """A search from some modules and Variables, which may serve one conditional after another."""

    approach: Search  # The search that led the present conditional to them, and gives them their names.

    def __init__(self, outermost: Sequence[Any]) -> None:
        super().__init__(dict(enumerate(outermost)), nnx_private.LAYOUTS)
        variables, nodes = self.found(nnx_private.VARIABLE), self.found(nnx_private.NODE)
        self.guards = nnx_private.Guards(variables, nodes)
        self._journal: _Journal | None = None
        # A shared guard keeps this search, and so old values, until the garbage collector runs. Tracers cost nothing.
        if len(variables) + len(nodes) >= LARGE and _is_traced(variables) and self.guards.can_share():
            self._journal = _Journal(self)
            self.guards.share(self._journal)

    def changed(self) -> Iterator[tuple[Any, Items]]:
        return super().changed() if self._journal is None else self._journal.changed()

    def write(self, container: object, items: Items) -> None:
        if self._journal is not None:
            self._journal.before_change(container)
        super().write(container, items)

    def trail(self, value: object) -> list[Link]:
        inside = super().trail(value)
        ways = (
            self.approach.trail(entry.value) + inside[i + 1 :]
            for i, entry in enumerate(inside)
            if self.approach.has_found(entry.value)
        )
        return min(ways, key=len, default=inside)


class _Journal:
    """Tells what has changed in a model from what NNX asks its guard, and from a glance at what NNX does not guard."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._nodes = model.found(nnx_private.NODE)
        self._positions = dict(zip(map(id, self._nodes), itertools.count()))
        # These stay true while the journal is in use, since any lasting change to a module ends that.
        self._attributes = nnx_private.NODE.read(self._nodes)
        self._dicts: list[Any] = list(map(vars, self._nodes))
        self._sizes, self._states = list(map(len, self._dicts)), list(nnx_private.node_states(self._dicts))

        metadata = set(map(id, map(nnx_private.metadata, model.found(nnx_private.VARIABLE))))
        layouts = containers.DICT, containers.SEQUENCE, containers.FIELDS
        self._containers = [(layout, [x for x in model.found(layout) if id(x) not in metadata]) for layout in layouts]
        self.restart()

    def restart(self) -> None:
        """Makes the present what changes are measured from."""
        self._asked_nodes: set[int] = set()
        self._asked_variables: dict[int, tuple[Any, Items]] = {}  # With their metadata, and what each held.
        self._contents = [layout.read(objects) for layout, objects in self._containers]

    def before_change(self, value: Any) -> None:
        if id(value) in self._positions:
            self._asked_nodes.add(self._positions[id(value)])
        elif nnx_private.is_variable(value) and id(value) not in self._asked_variables and self.model.has_found(value):
            for each in value, nnx_private.metadata(value):
                self._asked_variables[id(each)] = each, self.model.items(each)

    def changed(self) -> Iterator[tuple[Any, Items]]:
        # NNX does not ask before it deletes an attribute, or before a transform rebuilds a module from its result.
        resized = containers.where(map(operator.ne, map(len, self._dicts), self._sizes))
        rebuilt = containers.where(map(operator.is_not, nnx_private.node_states(self._dicts), self._states))
        nodes = [(self._nodes[i], self._attributes.items(i)) for i in sorted({*self._asked_nodes, *resized, *rebuilt})]
        for value, then in (*nodes, *self._asked_variables.values()):
            now = self.model.items(value)
            if now.keys() != then.keys() or any(now[key] is not old for key, old in then.items()):
                yield value, then
        for (layout, objects), contents in zip(self._containers, self._contents):
            yield from ((objects[i], contents.items(i)) for i in contents.differences(layout.read(objects)))

    def is_usable(self) -> bool:
        """Whether the search can serve a conditional here: no more has changed than the arrays in Variables."""
        if not self.model.guards.is_idle():
            return False
        return not any(
            id(value) in self._positions or self._links(then) != self._links(self.model.items(value))
            for value, then in self.changed()
        )

    def _links(self, items: Items) -> dict[Any, int]:
        """What a search would go on to."""
        return {key: id(x) for key, x in items.items() if self.model.layout(type(x)) is not None}


def _is_traced(variables: Sequence[Any]) -> bool:
    values = nnx_private.VARIABLE.read(variables).values
    tracers = itertools.compress(values, map(isinstance, values, itertools.repeat(jax.core.Tracer)))
    return any(tracer.to_concrete_value() is None for tracer in itertools.islice(tracers, 1))
