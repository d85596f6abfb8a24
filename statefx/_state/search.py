"""Finds the objects that some functions and values can reach, and notes what each of them holds.

From `{"true_fun": lambda: model.layers[0](x)}` the search goes through the closure to `model`, through its attributes
to the list, and so on. It keeps the entry through which it first met each object, which gives that object a name
("model.layers.0"), and it can tell later which of the objects hold anything else.
"""

import bisect
import collections
import functools
import itertools
import operator
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from statefx._state import containers
from statefx._state.containers import Contents, Items, Layout

_ATOMS: tuple[type, ...] = (
    *(type(None), bool, int, float, complex, str, bytes, type, types.ModuleType),
    *(np.generic, np.dtype, jax.Array, jax.core.Tracer),
)
_LIBRARIES = frozenset({"jax", "jaxlib", "flax", "haiku", "optax", "numpy", "statefx"})
_HOPS = 4  # How many objects in a row may be neither containers nor the framework's. They may lead anywhere.
_LONG = 4096  # Outside the model, a longer container is a data set, unless it starts with a part of the model.


def is_from_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _captured(fun: Any) -> Items:
    """What a function can use besides its arguments."""
    if isinstance(fun, types.MethodType):
        return {"self": fun.__self__, "method": fun.__func__}
    found: Items = {}
    # Globals come first, since a local of the same name hides one.
    if not is_from_library(fun.__globals__.get("__name__")):
        found |= {name: fun.__globals__[name] for name in _names(fun.__code__) if name in fun.__globals__}
    for name, cell in zip(fun.__code__.co_freevars, fun.__closure__ or ()):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    parameters = fun.__code__.co_varnames[: fun.__code__.co_argcount]
    defaults = dict(zip(reversed(parameters), reversed(fun.__defaults__ or ())))
    return found | defaults | (fun.__kwdefaults__ or {})


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            yield from _names(const)


_FUNCTIONS = (types.FunctionType, types.MethodType)
_FUNCTION = containers.through(_captured)
_PARTIAL = containers.through(lambda f: {"func": f.func, "args": f.args, "keywords": f.keywords, **vars(f)})
NUMPY = containers.empty()  # The numbers in an array are the concern of `host_arrays`.
_LAYOUTS: dict[type, Layout] = {
    **containers.BUILT_IN,
    **dict.fromkeys(_FUNCTIONS, _FUNCTION),
    functools.partial: _PARTIAL,
    np.ndarray: NUMPY,
}


class Link(NamedTuple):
    """`holder` held `value` under `key`, at this `position` among its entries."""

    holder: Any
    key: Any
    value: Any
    position: int


class _Batch(NamedTuple):
    """Objects of one layout that were read together. Entries are numbered through all batches."""

    layout: Layout
    objects: list[Any]
    contents: Contents
    first_entry: int


class _Pending(NamedTuple):
    layout: Layout
    objects: list[Any]
    hops: int  # How many are left.
    in_model: bool


class Search:
    """Meets each object once, nearest first.

    Args:
        roots: Where to start, by name.
        model: The framework's types and their layouts. None stands for a type that is not looked into.
        in_model: Whether the roots are state themselves, rather than ways to it.
        skip: Objects that are not looked into.
    """

    def __init__(
        self, roots: Items, model: Mapping[type, Layout | None], *, in_model: bool = False, skip: Iterable[object] = ()
    ) -> None:
        self.roots, self._model = roots, model
        self._layouts: dict[type, Layout | None] = {}
        self._batches: list[_Batch] = []
        self._first_entries = dict.fromkeys(map(id, (roots, *skip)), -1)  # By the identity of an object.
        self._links: list[int] = []  # The entries that hold anything but an atom.
        self._size = 0
        queue = collections.deque([_Pending(containers.DICT, [roots], _HOPS, in_model)])
        while queue:
            queue += self._read(queue.popleft())

    def layout(self, kind: type) -> Layout | None:
        """None for what is not looked into."""
        if kind not in self._layouts:
            known = (*self._model.items(), *dict.fromkeys(_ATOMS).items(), *_LAYOUTS.items())
            self._layouts[kind] = next((found for base, found in known if issubclass(kind, base)), containers.FIELDS)
        return self._layouts[kind]

    def _read(self, pending: _Pending) -> Iterator[_Pending]:
        """Notes what some objects hold, and gives what is new among that."""
        contents, first = pending.layout.read(pending.objects), self._size
        self._batches.append(_Batch(pending.layout, pending.objects, contents, first))
        self._size += len(contents.values)

        kinds = list(map(type, contents.values))
        is_link = list(map(set(filter(self.layout, set(kinds))).__contains__, kinds))
        entries, values = list(containers.where(is_link, first)), list(itertools.compress(contents.values, is_link))
        self._links += entries
        is_new = map(operator.eq, map(self._first_entries.setdefault, map(id, values), entries), entries)
        new = list(itertools.compress(values, is_new))

        new_kinds = list(map(type, new))
        groups = collections.defaultdict(set)
        for kind in dict.fromkeys(new_kinds):
            groups[self._layouts[kind], issubclass(kind, tuple(self._model))].add(kind)
        for (layout, is_model), group in groups.items():
            assert layout is not None
            objects = list(itertools.compress(new, map(group.__contains__, new_kinds)))
            if is_model:
                yield _Pending(layout, objects, _HOPS, True)
            elif layout is _FUNCTION:
                yield _Pending(layout, objects, pending.hops, False)
            elif layout is containers.FIELDS or layout is _PARTIAL:
                if pending.hops:
                    yield _Pending(layout, objects, pending.hops - 1, pending.in_model)
            elif pending.in_model or layout is NUMPY:
                yield _Pending(layout, objects, pending.hops, pending.in_model)
            else:
                yield _Pending(layout, list(filter(self._may_hold_model, objects)), pending.hops, False)

    def _may_hold_model(self, container: Any) -> bool:
        if len(container) <= _LONG:
            return True
        values = container.values() if isinstance(container, Mapping) else container
        return issubclass(type(next(iter(values))), tuple(self._model))

    def found(self, layout: Layout) -> list[Any]:
        """The objects that have a layout."""
        return list(itertools.chain.from_iterable(b.objects for b in self._batches if b.layout is layout))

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
        entries = []
        while value is not self.roots:
            entries.append(self._entry(self._first_entries[id(value)]))
            value = entries[-1].holder
        return entries[::-1]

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
        return self._holders.get(id(value), [])

    @functools.cached_property
    def _holders(self) -> dict[int, list[Link]]:
        holders = collections.defaultdict(list)
        for entry in map(self._entry, self._links):
            holders[id(entry.value)].append(entry)
        return holders

    def _entry(self, number: int) -> Link:
        batch = self._batches[bisect.bisect_right(self._batches, number, key=operator.attrgetter("first_entry")) - 1]
        contents, entry = batch.contents, number - batch.first_entry
        container = contents.container_of(entry)
        position = entry - contents.starts[container]
        key = contents.keys[entry] if contents.keys else position
        return Link(batch.objects[container], key, contents.values[entry], position)
