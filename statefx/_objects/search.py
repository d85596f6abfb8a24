"""Notes what the objects of a model hold, and tells later which of them hold anything else.

From a module the search goes through its attributes to a list, to the layers in that, and so on, with no limit. It
keeps the entry through which it first met each object, which gives that object a name ("model.layers.0"). What a
function or a class refers to is not part of the model, and is left to `Approach`.
"""

import bisect
import collections
import copy
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from statefx._objects import containers, references
from statefx._objects.approach import Approach
from statefx._objects.containers import Contents, Items, Layout, Link

Layouts = Mapping[type, Layout | None]  # None stands for a type that is not looked into.
S = TypeVar("S", bound="Search")

NUMPY = containers.empty()  # The numbers in an array are the concern of `host_arrays`.
_CODE = containers.empty()
_FUNCTIONS = (types.FunctionType, types.MethodType)
_LAYOUTS: Layouts = {
    **dict.fromkeys(references.ATOMS),
    **containers.BUILT_IN,
    np.ndarray: NUMPY,
    **dict.fromkeys((*_FUNCTIONS, functools.partial, *set(references.INDIRECT) - {np.ndarray}), _CODE),
}


class _Batch(NamedTuple):
    """Objects of one layout that were read together. Entries are numbered through all batches."""

    layout: Layout
    objects: list[Any]
    contents: Contents
    first_entry: int


class Search:
    """Meets each object once, nearest first.

    Args:
        roots: Where to start, by name.
        model: The framework's types and their layouts.
        skip: Objects that are not looked into.
    """

    def __init__(self, roots: Items, model: Layouts, *, skip: Iterable[object] = ()) -> None:
        self.roots, self._model = roots, model
        self.approach: Approach | None = None  # What led to the roots, if `reached_from` made this search.
        self._entrances: set[int] = set()  # The identities of the objects at which that entered the model.
        self._layouts: dict[type, Layout | None] = {}
        self._batches: list[_Batch] = []
        self._first_entries = dict.fromkeys(map(id, (roots, *skip)), -1)  # By the identity of an object.
        self._links: list[int] = []  # The entries that hold anything but an atom.
        self._holders: dict[int, list[Link]] = {}
        self._size = 0
        queue = collections.deque([(containers.DICT, [roots])])
        while queue:
            queue += self._read(*queue.popleft())

    def layout(self, kind: type) -> Layout | None:
        """None for what is not looked into."""
        if kind not in self._layouts:
            known = (*self._model.items(), *_LAYOUTS.items())
            self._layouts[kind] = next((found for base, found in known if issubclass(kind, base)), containers.FIELDS)
        return self._layouts[kind]

    def _read(self, layout: Layout, objects: list[Any]) -> Iterator[tuple[Layout, list[Any]]]:
        """Notes what some objects hold, and gives what is new among that."""
        contents, first = layout.read(objects), self._size
        self._batches.append(_Batch(layout, objects, contents, first))
        self._size += len(contents.values)

        kinds = list(map(type, contents.values))
        is_link = list(map(set(filter(self.layout, set(kinds))).__contains__, kinds))
        entries, values = list(containers.where(is_link, first)), list(itertools.compress(contents.values, is_link))
        self._links += entries
        is_new = map(operator.eq, map(self._first_entries.setdefault, map(id, values), entries), entries)
        new = list(itertools.compress(values, is_new))

        groups = collections.defaultdict(set)
        for kind in dict.fromkeys(map(type, new)):
            groups[self._layouts[kind]].add(kind)
        return ((each, containers.of_kinds(new, group)) for each, group in groups.items() if each is not None)

    def reread(self) -> Self | None:
        """A search as of now, at the cost of one comparison. None if more than numbers and arrays were replaced."""
        later = copy.copy(self)
        later._batches = list(self._batches)
        for b, batch in enumerate(self._batches):
            if batch.layout.write is None:
                continue
            then, now = batch.contents, batch.layout.read(batch.objects)
            if (then.starts, then.keys) != (now.starts, now.keys):
                return None
            for i in containers.where(map(operator.is_not, then.values, now.values)):
                if self.layout(type(then.values[i])) or self.layout(type(now.values[i])):
                    return None
            later._batches[b] = batch._replace(contents=now)
        return later

    def exits(self) -> list[tuple[str, Any]]:
        """What in the model may lead out of it, by name."""
        objects = [*self.found(_CODE), *self.found(containers.FIELDS), *filter(self._layouts.get, self._layouts)]
        objects += filter(operator.attrgetter("dtype.hasobject"), self.found(NUMPY))
        return [((x if issubclass(type(x), type) else type(x)).__name__, x) for x in objects]

    def found(self, layout: Layout) -> list[Any]:
        """The objects that have a layout."""
        return list(itertools.chain.from_iterable(b.objects for b in self._batches if b.layout is layout))

    def values(self) -> Iterator[Any]:
        """All that the objects held, arrays and numbers too."""
        return itertools.chain.from_iterable(batch.contents.values for batch in self._batches)

    def has_found(self, value: object) -> bool:
        return id(value) in self._first_entries

    def changed(self) -> Iterator[tuple[Any, Items]]:
        """Each object that holds anything else now, and what it held."""
        for batch in self._batches:
            if batch.layout.write is not None:
                for i in batch.contents.differences(batch.layout.read(batch.objects)):
                    yield batch.objects[i], batch.contents.items(i)

    def items(self, container: object) -> Items:
        """What a container holds now."""
        return (self.layout(type(container)) or containers.empty()).items(container)

    def write(self, container: object, items: Items) -> None:
        layout = self.layout(type(container))
        if layout is not None and layout.write is not None:
            layout.write(container, items)

    def trail(self, value: object) -> list[Link]:
        """The entries on a shortest way from the roots to something found."""
        entries: list[Link] = []
        while value is not self.roots:
            entries.insert(0, self._entry(self._first_entries[id(value)]))
            value = entries[0].holder
        if (approach := self.approach) is None:
            return entries
        entrances = (i for i, entry in enumerate(entries) if id(entry.value) in self._entrances)
        return min((approach.trail(entries[i].value) + entries[i + 1 :] for i in entrances), key=len, default=entries)

    def name(self, value: object) -> str:
        """The way to something found, from a root or from the last variable of a function on the way."""
        parts: list[str] = []
        for entry in self.trail(value):
            if issubclass(type(entry.holder), _FUNCTIONS):
                parts.clear()
            parts.append(str(entry.key))
        return ".".join(parts)

    def entries_holding(self, value: object) -> list[Link]:
        """Every entry that held something found. The first call takes time for all that was found."""
        if not self._holders:
            for entry in map(self._entry, self._links):
                self._holders.setdefault(id(entry.value), []).append(entry)
        return self._holders.get(id(value), [])

    def _entry(self, number: int) -> Link:
        batch = self._batches[bisect.bisect_right(self._batches, number, key=operator.attrgetter("first_entry")) - 1]
        contents, entry = batch.contents, number - batch.first_entry
        container = contents.container_of(entry)
        position = entry - contents.starts[container]
        key = contents.keys[entry] if contents.keys else position
        return Link(batch.objects[container], key, contents.values[entry], position)


def reached_from(roots: Items, model: Layouts, search: Callable[[Items], S], *, closed: tuple[type, ...] = ()) -> S:
    """A search of all the framework objects that some functions and values lead to.

    `search` makes one from the outermost of them. The way to them leads through no type that is `closed`.
    """
    kinds = tuple(kind for kind, layout in model.items() if layout is not None)
    approach = Approach(kinds, (*closed, *model))
    outermost = approach.follow(roots.items())
    while True:
        found = search(dict(enumerate(outermost)))
        further = list(itertools.filterfalse(found.has_found, approach.follow(found.exits())))
        if not further:
            found.approach, found._entrances = approach, set(map(id, outermost))
            return found
        outermost += further
