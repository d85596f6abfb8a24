"""Notes what the objects of a model hold, and tells later which of them hold anything else.

From a module the search goes through its attributes to a list, to the layers in that, and so on. It
keeps the entry through which it first met each object, which gives that object a name ("model.layers.0"). What a
function or a class refers to is not part of the model, and is left to `Reach`.
"""

import bisect
import collections
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from statefx._objects import containers, reach
from statefx._objects.containers import Contents, Items, Layout, Link

Layouts = Mapping[type, Layout | None]  # None stands for a type that is not looked into.

NUMPY = containers.empty()  # The numbers in an array are the concern of `host_arrays`.
_CODE = containers.empty()
_FUNCTIONS = (types.FunctionType, types.MethodType)
_LAYOUTS: Layouts = {
    **dict.fromkeys(reach.ATOMS),
    **containers.BUILT_IN,
    np.ndarray: NUMPY,
    **dict.fromkeys(reach.CODE, _CODE),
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
        is_data: Whether an attribute of one of the framework's objects is traced. Any other may hold a data set, which
            is not looked into.
    """

    def __init__(
        self,
        roots: Items,
        model: Layouts,
        *,
        skip: Iterable[object] = (),
        is_data: Callable[[Any, Any], bool] | None = None,
    ) -> None:
        self.roots, self._model, self._is_data = roots, model, is_data
        self._kinds = tuple(kind for kind, layout in model.items() if layout is not None)
        self._reach: reach.Reach | None = None  # What led to the roots, if `reached_from` made this search.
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
        if self._is_data and layout in containers.BUILT_IN.values() and max(map(len, objects)) > reach.DATA_SET:
            objects = list(itertools.filterfalse(self._is_data_set, objects))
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

    def _is_data_set(self, container: Any) -> bool:
        if container is self.roots or len(container) <= reach.DATA_SET:
            return False
        attributes = [entry for entry in self.trail(container) if issubclass(type(entry.holder), self._kinds)]
        is_static = self._is_data and attributes and not self._is_data(attributes[-1].holder, attributes[-1].key)
        return bool(is_static) and not reach.starts_like_a_model(container, self._kinds)

    def _exits(self) -> list[tuple[str, Any]]:
        """The functions and classes of the model, which may lead to other modules, by name."""
        objects = [*self.found(_CODE), *filter(self._layouts.get, self._layouts)]
        return [((x if issubclass(type(x), type) else type(x)).__name__, x) for x in objects]

    def found(self, layout: Layout) -> list[Any]:
        """The objects that have a layout."""
        return list(itertools.chain.from_iterable(b.objects for b in self._batches if b.layout is layout))

    def values(self) -> Iterator[Any]:
        """All that the objects held, arrays and numbers too."""
        return itertools.chain.from_iterable(batch.contents.values for batch in self._batches)

    def has_found(self, value: object) -> bool:
        return id(value) in self._first_entries

    def get(self, identity: int) -> Any:
        """The object with this identity, or None if it was not found."""
        entry = self._first_entries.get(identity, -1)
        return None if entry < 0 else self._entry(entry).value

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
        if (way := self._reach) is None:
            return entries
        entrances = (i for i, entry in enumerate(entries) if id(entry.value) in self._entrances)
        return min((way.trail(entries[i].value) + entries[i + 1 :] for i in entrances), key=len, default=entries)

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


def reached_from(
    roots: Items,
    model: Layouts,
    *,
    closed: tuple[type, ...] = (),
    is_data: Callable[[Any, Any], bool] = lambda owner, key: False,
) -> Search:
    """A search of the framework objects that some functions and values lead to, through no type that is `closed`."""
    way = reach.Reach(tuple(kind for kind, layout in model.items() if layout is not None), (*closed, *model))
    outermost = way.follow(roots.items())
    while True:
        search = Search(dict(enumerate(outermost)), model, is_data=is_data)
        further = list(itertools.filterfalse(search.has_found, way.follow(search._exits())))
        if not further:
            search._reach, search._entrances = way, set(map(id, outermost))
            return search
        outermost += further
