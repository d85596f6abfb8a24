"""Finds the framework objects that functions and operands can reach."""

import collections
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from statefx._state.ledger import Dict, Ledger

_ATOMS = (type(None), bool, int, float, complex, str, bytes, type, types.ModuleType, np.ndarray, np.generic, np.dtype)
_LIBRARIES = frozenset({"jax", "jaxlib", "flax", "haiku", "optax", "numpy", "statefx"})
_HOPS = 4  # Through objects that are not the framework's, which may lead anywhere.
_LONG = 4096  # A longer container is a data set, unless it starts with one of the framework's objects.
_FUNCTIONS = (types.FunctionType, types.MethodType)
_CONTAINERS = (dict, list, tuple, set, frozenset)


class Search:
    """Finds each instance of `kinds` once, nearest first.

    `inside` gives what one of them holds, or None. Instances of `opaque` are not looked into.
    """

    def __init__(
        self, roots: Dict, kinds: tuple[type, ...], inside: Callable[[Any], Dict | None], opaque: tuple[type, ...] = ()
    ) -> None:
        self.found: list[Any] = []
        self._kinds, self._inside = kinds, inside
        self._ledger = ledger = Ledger()
        self._owners: list[Any] = []  # The object behind each of the ledger's dicts.
        self._entries: dict[int, int] = {}  # Where each object was first seen.
        atoms = (*_ATOMS, jax.Array, jax.core.Tracer, *opaque)
        queue = collections.deque([([None], [roots], _HOPS)])
        while queue:
            owners, holdings, hops = queue.popleft()
            self._owners += owners
            queue += self._open(ledger.holding(lambda kind: not issubclass(kind, atoms), ledger.add(holdings)), hops)

    def _open(self, entries: list[int], hops: int) -> list[tuple[list[Any], list[Dict], int]]:
        """The objects not yet seen and what they hold, grouped by the hops that are left."""
        groups: dict[int, tuple[list[Any], list[Dict]]] = collections.defaultdict(lambda: ([], []))
        values, seen = self._ledger.values, self._entries
        for entry in entries:
            if seen.setdefault(id(value := values[entry]), entry) != entry:
                continue
            if issubclass(kind := type(value), self._kinds):
                self.found.append(value)
                held, left = self._inside(value), _HOPS
            elif issubclass(kind, _CONTAINERS):
                held, left = self._items(value), hops
            elif issubclass(kind, _FUNCTIONS):
                held, left = dict(_captured(value)), hops
            else:
                held, left = dict(_fields(value)) if hops else None, hops - 1
            if held:
                groups[left][0].append(value)
                groups[left][1].append(held)
        return [(owners, holdings, left) for left, (owners, holdings) in groups.items()]

    def _items(self, container: Any) -> Dict | None:
        items = container.values() if isinstance(container, dict) else container
        if len(container) > _LONG and not isinstance(next(iter(items)), self._kinds):
            return None
        return dict(container.items() if isinstance(container, dict) else enumerate(container))

    def has_found(self, value: Any) -> bool:
        return id(value) in self._entries and issubclass(type(value), self._kinds)

    def name(self, value: Any) -> str:
        """The shortest way to something found, from a root or from a variable that a function uses."""
        entry = self._entries[id(value)]
        key, owner = self._ledger.keys[entry], self._owners[self._ledger.owner(entry)]
        return key if owner is None or isinstance(owner, _FUNCTIONS) else f"{self.name(owner)}.{key}"


def _fields(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    yield from getattr(value, "__dict__", {}).items()
    for slot in getattr(type(value), "__slots__", ()):
        if not slot.startswith("__"):
            yield slot, getattr(value, slot, None)


def _captured(fun: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(fun, types.MethodType):
        yield from (("self", fun.__self__), ("method", fun.__func__))
        return
    # Globals come first, since a local of the same name hides one.
    if str(fun.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES:
        yield from ((name, fun.__globals__[name]) for name in _names(fun.__code__) if name in fun.__globals__)
    for name, cell in zip(fun.__code__.co_freevars, fun.__closure__ or ()):
        try:
            yield name, cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    parameters = fun.__code__.co_varnames[: fun.__code__.co_argcount]
    yield from zip(reversed(parameters), reversed(fun.__defaults__ or ()))
    yield from (fun.__kwdefaults__ or {}).items()


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            yield from _names(const)
