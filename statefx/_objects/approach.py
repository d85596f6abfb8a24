"""Finds the framework objects that some functions and values lead to, however far away they are.

From `{"true_fun": lambda: trainer.model(x)}` it goes through the closure to `trainer`, and from there to the model,
where it stops. It keeps the entry through which it first met each object, which gives that object a name.
"""

import collections
import gc
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from statefx._objects import containers, references
from statefx._objects.containers import Items, Link

# Past this many objects, such as in a data set, the way is no longer named, which is about fifty times as fast.
_NAMED = 4096


class Approach:
    """Meets each object once, nearest first.

    Args:
        kinds: The types to find.
        closed: Further types that are not looked into.
    """

    def __init__(self, kinds: tuple[type, ...], closed: tuple[type, ...] = ()) -> None:
        self.found: list[Any] = []
        self.containers: list[Any] = []  # The dicts, lists and the like on the named part of the way.
        self._kinds, self._closed = kinds, (*references.ATOMS, *closed)
        self._is_closed: dict[type, bool] = {}
        self._links: dict[int, Link] = {}
        self._sifted: set[int] = set()
        self._names: set[str] = set()  # All that the functions met so far mention.
        self._modules: list[types.ModuleType] = []

    def follow(self, roots: Iterable[tuple[Any, Any]]) -> list[Any]:
        """Goes on from some named values. Returns the objects that only they lead to."""
        known, level = len(self.found), self._meet(None, roots)
        while level:
            while level:
                level = self._step(level)
            # Which attributes of a Python module matter is known only once the code that may use it has been seen.
            for module in self._modules:
                level += self._meet(module, references.of_module(module, self._names).items())
        return self.found[known:]

    def trail(self, value: object) -> list[Link]:
        """The entries on a shortest way from a root to something found."""
        entries = [self._links[id(value)]]
        while entries[-1].holder is not None:
            entries.append(self._links[id(entries[-1].holder)])
        return entries[::-1]

    def _step(self, level: list[Any]) -> list[Any]:
        following, bulk = [], []
        for value in level:
            kind = type(value)
            if issubclass(kind, self._kinds):
                self.found.append(value)
            elif issubclass(kind, types.ModuleType):
                self._modules.append(value)
            elif issubclass(kind, references.INDIRECT):
                self._names.update(references.names_in(value) if kind is types.FunctionType else ())
                following += self._meet(value, references.of(value).items())
            elif len(self._links) > 2 * _NAMED:
                bulk.append(value)
            else:
                if issubclass(kind, dict | list | set | collections.deque):
                    self.containers.append(value)
                if issubclass(kind, tuple(containers.BUILT_IN)) and len(value) > _NAMED:
                    following += self._meet(value, self._sift([value]))
                else:
                    following += self._meet(value, references.of(value).items())
        return following + (self._meet(None, self._sift(bulk)) if bulk else [])

    def _meet(self, holder: Any, entries: Iterable[tuple[Any, Any]]) -> list[Any]:
        """What is new among some entries."""
        new = []
        for position, (key, value) in enumerate(entries):
            if id(value) not in self._links and not self._closes(type(value)):
                self._links[id(value)] = Link(holder, key, value, position)
                new.append(value)
        return new

    def _closes(self, kind: type) -> bool:
        if kind not in self._is_closed:
            self._is_closed[kind] = issubclass(kind, self._closed) and not issubclass(kind, self._kinds)
        return self._is_closed[kind]

    def _sift(self, level: list[Any]) -> Iterator[tuple[str, Any]]:
        """The framework objects and the code under some plain data. No Python runs for each item."""
        while level:
            # What the collector does not track, such as a tuple of numbers, holds no instance of a class.
            level = list(filter(gc.is_tracked, gc.get_referents(*level)))
            kinds = set(itertools.filterfalse(self._closes, set(map(type, level))))
            level = containers.of_kinds(level, kinds)
            by_identity: Items = dict(zip(map(id, level), level))
            level = list(map(by_identity.get, itertools.filterfalse(self._sifted.__contains__, by_identity)))
            self._sifted.update(by_identity)
            special = {kind for kind in kinds if issubclass(kind, (*self._kinds, *references.INDIRECT))}
            yield from ((f"<{type(x).__name__}>", x) for x in containers.of_kinds(level, special))
            level = containers.of_kinds(level, kinds - special)
