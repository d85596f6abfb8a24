"""Finds the framework objects that functions and operands can reach."""

import collections
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

_ATOMS = (type(None), bool, int, float, complex, str, bytes, type, types.ModuleType, np.ndarray, np.generic, np.dtype)
_LIBRARIES = frozenset({"jax", "jaxlib", "flax", "haiku", "optax", "numpy", "statefx"})
_HOPS = 4  # Through objects that are not the framework's, which may lead anywhere.
_LONG = 4096  # A longer container is a data set, unless it starts with one of the framework's objects.

Links = Iterable[tuple[Any, Any]]


def reachable(
    roots: Mapping[str, Any], kinds: tuple[type, ...], inside: Callable[[Any], Links]
) -> Iterator[tuple[str, Any]]:
    """Each instance of `kinds`, once, with its shortest name. `inside` gives what one of them holds."""
    seen: dict[int, Any] = {}
    queue = collections.deque((name, value, _HOPS) for name, value in roots.items())
    while queue:
        name, value, hops = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), kinds):
            yield name, value
            links, hops = inside(value), _HOPS
        elif isinstance(value, dict | list | tuple | set | frozenset):
            items = value.values() if isinstance(value, dict) else value
            if len(value) > _LONG and not isinstance(next(iter(items)), kinds):
                continue
            links = value.items() if isinstance(value, dict) else enumerate(value)
        elif isinstance(value, types.FunctionType | types.MethodType):
            queue.extend((key, x, hops) for key, x in _captured(value) if not _is_atom(x.__class__))
            continue
        elif hops:
            links, hops = _fields(value), hops - 1
        else:
            continue
        queue.extend((f"{name}.{key}", x, hops) for key, x in links if not _is_atom(x.__class__))


@functools.lru_cache(maxsize=1024)
def _is_atom(kind: Any) -> bool:
    return issubclass(kind, (*_ATOMS, jax.Array, jax.core.Tracer))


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
    for name, cell in zip(fun.__code__.co_freevars, fun.__closure__ or ()):
        try:
            yield name, cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    yield from (("default", x) for x in fun.__defaults__ or ())
    yield from (fun.__kwdefaults__ or {}).items()
    if str(fun.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES:
        yield from ((name, fun.__globals__[name]) for name in _names(fun.__code__) if name in fun.__globals__)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            yield from _names(const)
