"""Finds the modules that some operands and functions refer to.

The rule is short, so that its cost depends on the code and the model, and never on the user's data:

- A function leads to its `self`, to what it closes over, and to the globals that it names.
- An object leads to its attributes that are modules or functions, and to any other that one of the functions names.
- A container or a pytree leads to its entries, unless it is a data set.

From `lambda: trainer.model(x)` it goes through the closure to `trainer`, and from there to the model, where it stops.
"""

import collections
import dataclasses
import functools
import logging
import math
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from typing import Any

import jax
import numpy as np

from statefx._objects import containers, packages
from statefx._objects.containers import Items, Link

DATA_SET = 1000  # One variable that holds more entries than this, at any depth, is taken for data.

# These hold nothing, or only the workings of Python and JAX.
ATOMS: tuple[type, ...] = (
    *(type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, jax.Array, jax.core.Tracer),
    *(logging.Manager, logging.Handler, jax.Device, jax.sharding.Sharding, jax.sharding.Mesh),
)
CODE: tuple[type, ...] = (types.FunctionType, types.MethodType, functools.partial, weakref.ref, type, types.ModuleType)
_DESCRIPTORS = (staticmethod, classmethod, property, functools.cached_property, functools.partialmethod)


@dataclasses.dataclass
class _Allowance:
    """How many more entries are read under one variable."""

    left: float = DATA_SET


class Reach:
    """Meets each object once, nearest first.

    Args:
        kinds: The types of a framework's modules.
        closed: Further types that are not looked into.
    """

    def __init__(self, kinds: tuple[type, ...], closed: tuple[type, ...] = ()) -> None:
        self._kinds, self._closed = kinds, (*ATOMS, np.ndarray, *closed)
        self._open: dict[type, bool] = {}
        self.containers: list[Any] = []  # Those that were entered on the way.
        self._with_numpy: list[tuple[object, Items]] = []  # The functions and containers that hold a NumPy array.
        self._links: dict[int, Link] = {}  # How each object was first met, by its identity.
        self._queue: collections.deque[tuple[Link, _Allowance]] = collections.deque()
        self._names: set[str] = set()  # All that the functions met so far mention.
        self._unnamed: dict[str, list[tuple[Link, _Allowance]]] = {}  # Attributes that wait for a mention.

    def follow(self, roots: Iterable[tuple[str, Any]]) -> list[Any]:
        """Goes on from some named values, and returns the modules that were not met before."""
        for position, (name, value) in enumerate(roots):
            # JAX flattens an operand anyway, so it is entered whatever its size.
            self._queue.append((Link(None, name, value, position), _Allowance(math.inf)))
        found = []
        while self._queue:
            link, allowance = self._queue.popleft()
            if id(link.value) not in self._links and self._is_open(type(link.value)):
                self._links[id(link.value)] = link
                if issubclass(type(link.value), self._kinds):
                    found.append(link.value)
                self._enter(link.value, allowance)
        return found

    def trail(self, value: object) -> list[Link]:
        """The entries on the way from a root to something that was met."""
        entries = [self._links[id(value)]]
        while entries[-1].holder is not None:
            entries.append(self._links[id(entries[-1].holder)])
        return entries[::-1]

    def own_numpy_arrays(self) -> Iterator[Link]:
        """The NumPy arrays that a root function itself closes over or names, alone or in containers.

        One behind an object or a further function is left out. It may be a buffer that the root never touches, and that
        a callback or another thread is filling.
        """
        for holder, items in self._with_numpy:
            way = [link.value for link in self.trail(holder) if not _only_wraps(link.value)]
            if len(way) <= 1 and all(type(x) is types.FunctionType for x in way):
                yield from (link for link in _links(holder, items) if issubclass(type(link.value), np.ndarray))

    def _is_open(self, kind: type) -> bool:
        if kind not in self._open:
            is_closed = issubclass(kind, self._closed) or packages.is_machinery(kind)
            self._open[kind] = issubclass(kind, self._kinds) or not is_closed
        return self._open[kind]

    def _enter(self, value: Any, allowance: _Allowance) -> None:
        kind = type(value)
        if kind in containers.BUILT_IN:
            self._enter_container(value, allowance)
            return
        if kind is types.FunctionType:
            self._mention(_names_in(value))
        if issubclass(kind, type | types.ModuleType):
            self._enter_namespace(value)
        elif issubclass(kind, (*CODE, *_DESCRIPTORS)):
            self._enter_items(value, _variables(value), None)
        elif not issubclass(kind, self._kinds):
            (self._enter_container if containers.built_in_layout(kind) else self._enter_object)(value, allowance)
        if id(kind) not in self._links and not issubclass(kind, CODE):  # Its methods may name other modules.
            self._queue.append((Link(value, "__class__", kind, sys.maxsize), allowance))

    def _enter_container(self, container: Any, allowance: _Allowance) -> None:
        if len(container) > allowance.left and not starts_like_a_model(container, self._kinds):
            return
        allowance.left -= len(container)
        self.containers.append(container)
        items = dict(container) if isinstance(container, dict | types.MappingProxyType) else dict(enumerate(container))
        self._enter_items(container, items, allowance)

    def _enter_items(self, holder: object, items: Items, allowance: _Allowance | None) -> None:
        """With no `allowance`, the items are variables, and each gets one of its own."""
        kinds = set(map(type, items.values()))
        if any(issubclass(kind, np.ndarray) for kind in kinds):
            self._with_numpy.append((holder, items))
        if any(map(self._is_open, kinds)):
            self._queue += ((link, allowance or _Allowance()) for link in _links(holder, items))

    def _enter_object(self, value: object, allowance: _Allowance) -> None:
        if allowance.left <= 0:
            return
        fields = containers.fields(value)
        allowance.left -= len(fields)
        is_container = jax.tree_util.is_tree_node(type(value)) or issubclass(type(value), Mapping | MutableSequence)
        for link in _links(value, fields):
            if is_container:
                self._queue.append((link, allowance))
            elif self._is_open(type(link.value)):
                # JAX does not flatten a plain object among the operands, so what it holds may be data.
                self._add_attribute(link, allowance if allowance.left < math.inf else _Allowance())

    def _enter_namespace(self, namespace: type | types.ModuleType) -> None:
        entries = vars(namespace)
        is_class = isinstance(namespace, type)
        if packages.is_foreign(entries.get("__module__", "builtins") if is_class else entries.get("__name__")):
            return
        for link in _links(namespace, dict(entries)):
            # Python calls special methods, such as `__call__`, without the code naming them.
            if is_class and str(link.key).startswith("__") and type(link.value) is types.FunctionType:
                self._queue.append((link, _Allowance()))
            else:
                self._when_named(link, _Allowance())
        if isinstance(namespace, type):
            bases = {base.__name__: base for base in namespace.__bases__}
            self._queue += ((link, _Allowance()) for link in _links(namespace, bases))

    def _add_attribute(self, link: Link, allowance: _Allowance) -> None:
        if callable(link.value):  # A wrapper, such as that of `jit`, calls it from a library's code.
            self._queue.append((link, allowance))
        else:
            self._when_named(link, allowance)

    def _when_named(self, link: Link, allowance: _Allowance) -> None:
        if link.key in self._names or issubclass(type(link.value), self._kinds):
            self._queue.append((link, allowance))
        else:
            self._unnamed.setdefault(link.key, []).append((link, allowance))

    def _mention(self, names: Iterable[str]) -> None:
        for name in names:
            self._names.add(name)
            self._queue += self._unnamed.pop(name, ())


def starts_like_a_model(container: Any, kinds: tuple[type, ...]) -> bool:
    """Whether a long container holds layers or state, and not records, to judge by its first entry."""
    if isinstance(container, Mapping):  # State is kept by name, where a list of arrays is likely to be data.
        return issubclass(type(next(iter(container.values()), None)), (*kinds, jax.Array, jax.core.Tracer))
    return issubclass(type(next(iter(container), None)), kinds)


def _only_wraps(value: Any) -> bool:
    """Whether a value is a container, or a wrapper around a function that runs no code of the user's."""
    if type(value) is types.FunctionType:
        return packages.is_library(value.__globals__.get("__name__"))
    return type(value) in (functools.partial, types.MethodType) or containers.built_in_layout(type(value)) is not None


def _links(holder: object, items: Items) -> Iterator[Link]:
    return (Link(holder, key, value, position) for position, (key, value) in enumerate(items.items()))


def _variables(code: Any) -> Items:
    """What a function, or a wrapper around one, refers to by name."""
    if isinstance(code, types.MethodType):
        return {"self": code.__self__, "method": code.__func__}
    if isinstance(code, functools.partial | functools.partialmethod):
        return {"func": code.func, **{f"args[{i}]": x for i, x in enumerate(code.args)}, **code.keywords}
    if isinstance(code, weakref.ref):
        return {"referent": weakref.ref.__call__(code)}
    if not isinstance(code, types.FunctionType):
        return {name: getattr(code, name, None) for name in ("__func__", "func", "fget", "fset")}
    # Globals come first, since a local of the same name hides one. A function may also import a module itself.
    names = _names_in(code)
    found = {name: code.__globals__[name] for name in names if name in code.__globals__}
    found |= {name: sys.modules[name] for name in names if name not in found and name in sys.modules}
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or ()):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # The variable is not assigned yet.
            continue
    parameters = code.__code__.co_varnames[: code.__code__.co_argcount]
    defaults = dict(zip(reversed(parameters), reversed(code.__defaults__ or ())))
    return found | defaults | (code.__kwdefaults__ or {}) | {k: x for k, x in vars(code).items() if k not in found}


def _names_in(fun: types.FunctionType) -> tuple[str, ...]:
    """The globals, attributes and imports that a function names. Those of a library's function do not count."""
    return () if packages.is_foreign(fun.__globals__.get("__name__")) else _names(fun.__code__)


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for const in code.co_consts if isinstance(const, types.CodeType) for name in _names(const))
    return (*code.co_names, *inner)
