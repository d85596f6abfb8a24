"""Reads and refills Python containers, many at a time.

Every conditional looks at all the state that it can reach, so this work grows with layers times conditionals. It
stays small because built-ins do it: no Python runs for each container, and what many containers hold goes into a few
flat lists, where a copy of each would keep the garbage collector busy. `[{"a": 1, "b": 2}, {}, {"c": 3}]` reads as

    Contents(starts=[0, 2, 2, 3], keys=["a", "b", "c"], values=[1, 2, 3])
"""

import bisect
import collections
import itertools
import operator
import types
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

Items = dict[Any, Any]  # What one container holds, by key, position or attribute name.

_join = itertools.chain.from_iterable


def where(flags: Iterable[object], start: int = 0) -> Iterator[int]:
    """The positions of the true flags."""
    return itertools.compress(itertools.count(start), flags)


def of_kinds(values: Sequence[Any], kinds: Container[type]) -> list[Any]:
    """The values of exactly these types."""
    return list(itertools.compress(values, map(kinds.__contains__, map(type, values)))) if kinds else []


def refill(container: Any, contents: Any) -> None:
    """Makes a dict, list, deque or set hold what another does."""
    if isinstance(container, dict) and list(container) == list(contents):
        dict.update(container, contents)  # It is never empty, so another thread can go on reading it.
        return
    container.clear()
    if isinstance(container, dict | set):
        container.update(contents)
    else:
        container.extend(contents)


class Link(NamedTuple):
    """`holder` held `value` under `key`, at this `position` among its entries."""

    holder: Any
    key: Any
    value: Any
    position: int


class Contents(NamedTuple):
    """What some containers held at one moment. Container `i` has the entries from `starts[i]` to `starts[i + 1]`."""

    starts: list[int]
    keys: list[Any]  # Empty for sequences, whose keys are positions.
    values: list[Any]

    def container_of(self, entry: int) -> int:
        return bisect.bisect_right(self.starts, entry) - 1

    def items(self, container: int) -> Items:
        span = slice(self.starts[container], self.starts[container + 1])
        return dict(zip(self.keys[span], self.values[span]) if self.keys else enumerate(self.values[span]))

    def differences(self, later: "Contents") -> list[int]:
        """The containers that hold any other object in a later reading."""
        resized = [] if self.starts == later.starts else list(where(map(operator.ne, self._sizes(), later._sizes())))
        found, first = set(resized), 0
        # Between two resized containers, the entries of the two readings line up.
        for stop in (*resized, len(self.starts) - 1):
            old, new = slice(self.starts[first], self.starts[stop]), slice(later.starts[first], later.starts[stop])
            replaced = list(where(map(operator.is_not, self.values[old], later.values[new]), old.start))
            if self.keys[old] != later.keys[new]:
                replaced += where(map(operator.ne, self.keys[old], later.keys[new]), old.start)
            found.update(map(self.container_of, replaced))
            first = stop + 1
        return sorted(found)

    def _sizes(self) -> Iterator[int]:
        return map(operator.sub, self.starts[1:], self.starts)


class Layout(NamedTuple):
    """Where the objects of some type keep what they hold."""

    read: Callable[[Sequence[Any]], Contents]
    write: Callable[[Any, Items], None] | None = None  # None if they cannot change, or if their changes do not count.

    def items(self, container: object) -> Items:
        return self.read([container]).items(0)


def _starts(containers: Iterable[Any]) -> list[int]:
    return list(itertools.accumulate(map(len, containers), initial=0))


def _read_dicts(dicts: Sequence[Any]) -> Contents:
    while True:  # Another thread may resize one between the three passes.
        starts, keys = _starts(dicts), list(_join(dicts))
        values = list(_join(map(operator.methodcaller("values"), dicts)))
        if starts[-1] == len(keys) == len(values):
            return Contents(starts, keys, values)


def _read_sequences(sequences: Sequence[Any]) -> Contents:
    return Contents(_starts(sequences), [], list(_join(sequences)))


def _set_attributes(instance: object, items: Items) -> None:
    for name, value in items.items():
        object.__setattr__(instance, name, value)  # The class has accepted this value once already.


def through(items_of: Callable[[Any], Items], write: Callable[[Any, Items], None] | None = None) -> Layout:
    """The layout of objects whose contents a function lists."""
    return Layout(lambda objects: _read_dicts(list(map(items_of, objects))), write)


def empty() -> Layout:
    """A new layout for objects that are to be found, but not looked into."""
    return Layout(lambda objects: Contents([0] * (len(objects) + 1), [], []))


def slot(name: str) -> Layout:
    """The layout of objects that keep all that matters in one attribute."""

    def read(objects: Sequence[Any]) -> Contents:
        values = list(map(operator.attrgetter(name), objects))
        return Contents(list(range(len(values) + 1)), [name] * len(values), values)

    return Layout(read, _set_attributes)


def attributes(instance: object) -> Items:
    """The live `__dict__`, if any. This runs none of the class's code, which may be a proxy's."""
    try:
        found = object.__getattribute__(instance, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def fields(instance: object) -> Items:
    """The attributes of any object, in its `__dict__` or in the slots of its classes."""
    found = dict(attributes(instance))
    for base in type(instance).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                try:
                    found[name] = slot.__get__(instance)
                except AttributeError:  # The slot is not assigned yet.
                    continue
    return found


def _write_fields(instance: object, items: Items) -> None:
    for name in fields(instance).keys() - items.keys():
        object.__delattr__(instance, name)
    in_dict = attributes(instance)
    in_dict.update({name: value for name, value in items.items() if name in in_dict})
    _set_attributes(instance, {name: value for name, value in items.items() if name not in in_dict})


DICT = Layout(_read_dicts, refill)
SEQUENCE = Layout(_read_sequences, lambda sequence, items: refill(sequence, items.values()))
TUPLE = Layout(_read_sequences)
ATTRIBUTES = through(vars, lambda instance, items: refill(vars(instance), items))
FIELDS = through(fields, _write_fields)  # This is slower than ATTRIBUTES, but reads slots too.

BUILT_IN: dict[type, Layout] = {
    dict: DICT,
    types.MappingProxyType: Layout(_read_dicts),
    list: SEQUENCE,
    set: SEQUENCE,
    collections.deque: SEQUENCE,
    tuple: TUPLE,
    frozenset: TUPLE,
}


def built_in_layout(kind: type) -> Layout | None:
    """The layout of one of Python's containers, or of a subclass."""
    return BUILT_IN.get(kind) or next((layout for base, layout in BUILT_IN.items() if issubclass(kind, base)), None)
