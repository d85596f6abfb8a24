"""What code can get at through one Python object: a closure's variables, a class's attributes, an iterator's list."""

import collections
import contextlib
import contextvars
import functools
import gc
import logging
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from statefx._objects import containers, packages
from statefx._objects.containers import Items

# These hold nothing, or only the workings of Python and JAX, which lead to most of the heap.
ATOMS: tuple[type, ...] = (
    *(type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, jax.Array, jax.core.Tracer),
    *(types.CodeType, types.FrameType, types.TracebackType, logging.Manager, logging.Handler),
    *(core.Jaxpr, core.ClosedJaxpr, core.Primitive, jax.Device, jax.sharding.Sharding, jax.sharding.Mesh),
)
# For these the garbage collector's list of references is too long (all globals) or too short (no weak ones).
INDIRECT: tuple[type, ...] = (
    *(types.FunctionType, type, types.ModuleType, weakref.ref, *weakref.ProxyTypes, contextvars.ContextVar),
    np.ndarray,
)
_SEQUENCES = list, tuple, set, frozenset, collections.deque
_BY_STRING = frozenset({"getattr", "vars", "globals", "__dict__", "attrgetter", "eval", "exec"})


def of(value: Any) -> Items:
    """What any object but a Python module refers to, by name."""
    kind = type(value)
    if kind in _SEQUENCES:
        return dict(enumerate(value))
    if kind is dict:
        return value | {f"keys[{i}]": key for i, key in enumerate(value) if type(key) not in (str, int)}
    if kind is types.FunctionType:
        return _of_function(value)
    if kind is types.MethodType:
        return {"self": value.__self__, "method": value.__func__}
    if issubclass(kind, type):
        return _of_class(value)
    if issubclass(kind, np.ndarray):
        return dict(enumerate(value.flat)) if value.dtype == object else {}
    if kind in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError, AttributeError):
            return {"referent": value.__repr__.__self__}  # A proxy has no accessor, but hands out bound methods.
        return {}
    return _of_instance(value)


def _of_instance(value: Any) -> Items:
    kind = type(value)
    found = dict(dict.items(value)) if issubclass(kind, dict) else {}
    if issubclass(kind, tuple):
        found = dict(enumerate(tuple.__iter__(value)))
    elif issubclass(kind, functools.partial):
        found = {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif issubclass(kind, weakref.ref):
        found = {"referent": weakref.ref.__call__(value)}
    elif kind is contextvars.ContextVar:
        found = {"value": value.get(None)}
    found |= containers.fields(value)
    # The collector knows what the rest hold: generators, iterators, properties, caches and other types written in C.
    named = {*map(id, found.values()), id(containers.attributes(value))}
    return found | {f"<{i}>": x for i, x in enumerate(gc.get_referents(value)) if id(x) not in named}


def _of_function(fun: types.FunctionType) -> Items:
    found: Items = {}
    # Globals come first, since a local of the same name hides one.
    if names := names_in(fun):
        found |= {name: fun.__globals__[name] for name in names if name in fun.__globals__}
        # What it imports itself.
        found |= {name: sys.modules[name] for name in names if name not in found and name in sys.modules}
        if "globals" in names:
            found |= _data(fun.__globals__)
    for name, cell in zip(fun.__code__.co_freevars, fun.__closure__ or ()):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    parameters = fun.__code__.co_varnames[: fun.__code__.co_argcount]
    defaults = dict(zip(reversed(parameters), reversed(fun.__defaults__ or ())))
    return found | defaults | (fun.__kwdefaults__ or {}) | {k: x for k, x in vars(fun).items() if k not in found}


def _of_class(kind: type) -> Items:
    if packages.is_foreign(vars(kind).get("__module__", "builtins")):
        return {}
    is_used = lambda name, x: not str(name).startswith("__") or type(x) in (types.FunctionType, staticmethod)
    own = {name: x for name, x in vars(kind).items() if is_used(name, x)}
    return own | {base.__name__: base for base in (*kind.__bases__, type(kind))}


def of_module(module: types.ModuleType, names: set[str]) -> Items:
    """The attributes of a Python module that code with these names in it can get."""
    found = containers.attributes(module)
    if packages.is_foreign(found.get("__name__")):
        return {}
    named = {name: x for name, x in found.items() if name in names}
    return named if names.isdisjoint(_BY_STRING) else named | _data(found)


def _data(namespace: Items) -> Items:
    is_code = lambda x: issubclass(type(x), types.FunctionType | type | types.ModuleType)
    return {name: x for name, x in namespace.items() if not name.startswith("__") and not is_code(x)}


def names_in(fun: types.FunctionType) -> tuple[str, ...]:
    """The globals, attributes and imports that a function names. None for a library's."""
    return () if packages.is_foreign(fun.__globals__.get("__name__")) else _names(fun.__code__)


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[str, ...]:
    def walk(code: types.CodeType) -> Iterator[str]:
        yield from code.co_names
        for const in code.co_consts:
            if isinstance(const, types.CodeType):
                yield from walk(const)

    return tuple(walk(code))
