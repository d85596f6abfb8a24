"""Finds the framework objects that some functions and values lead to, however far away they are.

From `{"true_fun": lambda: trainer.model(x)}` it goes through the closure to `trainer`, and from there to the model,
where it stops. Every conditional does this, and the way may lead past a whole data set. So the garbage collector lists
what plain data refers to, with no Python for each item. The way gets its names only when one is asked for.
"""

import collections
import gc
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from statefx._objects import containers, packages, references
from statefx._objects.containers import Link


class Approach:
    """Meets each object once, nearest first.

    Args:
        kinds: The types to find.
        closed: Further types that are not looked into.
    """

    def __init__(self, kinds: tuple[type, ...], closed: tuple[type, ...] = ()) -> None:
        self._kinds, self._closed = kinds, (*references.ATOMS, *closed)
        self._roots: list[tuple[Any, Any]] = []
        self._met: dict[int, Any] = {}
        self._names: set[str] = set()  # All that the functions met so far mention.
        self._modules: list[types.ModuleType] = []
        self._links: dict[int, Link] = {}
        self._naming = self._named_walk()

    def follow(self, roots: Iterable[tuple[Any, Any]]) -> list[Any]:
        """Goes on from some named values. Returns the objects that only they lead to."""
        known = len(self._roots)
        self._roots += roots
        found: list[Any] = []
        level = self._new([value for _, value in self._roots[known:]])
        while level:
            kinds = set(map(type, level))
            wanted = {kind for kind in kinds if issubclass(kind, self._kinds)}
            indirect = {kind for kind in kinds - wanted if issubclass(kind, references.INDIRECT)}
            found += containers.of_kinds(level, wanted)
            following = gc.get_referents(*containers.of_kinds(level, kinds - wanted - indirect))
            for value in containers.of_kinds(level, indirect):
                if issubclass(type(value), types.ModuleType):
                    self._modules.append(value)
                    continue
                self._names.update(references.names_in(value) if type(value) is types.FunctionType else ())
                following += references.of(value).values()
            # Which attributes of a Python module matter is known only once the code that may use it has been seen.
            level = self._new(following) or self._new(
                [x for each in self._modules for x in self._entries(each).values()]
            )
        return found

    def editable(self) -> list[Any]:
        """The dicts, lists and the like on the way."""
        met = list(self._met.values())
        editable = dict | list | set | collections.deque
        return containers.of_kinds(met, {kind for kind in set(map(type, met)) if issubclass(kind, editable)})

    def trail(self, value: object) -> list[Link]:
        """The entries on a shortest way from a root to something found."""
        while id(value) not in self._links and next(self._naming, False):
            pass
        # A branch may have taken it out of its holder since.
        entries = [self._links.get(id(value)) or Link(None, f"<{type(value).__name__}>", value, 0)]
        while entries[-1].holder is not None:
            entries.append(self._links[id(entries[-1].holder)])
        return entries[::-1]

    def _new(self, values: list[Any]) -> list[Any]:
        """Those that are met for the first time, and may lead anywhere."""
        values = containers.of_kinds(values, set(filter(self._is_open, set(map(type, values)))))
        by_identity = dict(zip(map(id, values), values))
        new = list(map(by_identity.get, itertools.filterfalse(self._met.__contains__, by_identity)))
        self._met.update(by_identity)
        return new

    def _is_open(self, kind: type) -> bool:
        return issubclass(kind, self._kinds) or not (issubclass(kind, self._closed) or packages.is_machinery(kind))

    def _entries(self, value: Any) -> containers.Items:
        if issubclass(type(value), types.ModuleType):
            return references.of_module(value, self._names)
        return {} if issubclass(type(value), self._kinds) else references.of(value)

    def _named_walk(self) -> Iterator[bool]:
        """The same way again, one object at a time, noting the entry through which each is first met."""
        queue: collections.deque[Any] = collections.deque([None])
        while queue:
            holder = queue.popleft()
            for position, (key, value) in enumerate(self._roots if holder is None else self._entries(holder).items()):
                if id(value) in self._met and id(value) not in self._links:
                    self._links[id(value)] = Link(holder, key, value, position)
                    queue.append(value)
            yield True
