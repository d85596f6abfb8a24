"""Sees what a Variable holds when it is made. A call that makes one has often changed it by the time it returns."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from statefx._objects import snapshot
from statefx._objects.missing import MISSING
from statefx._objects.search import Search
from statefx._state import types
from statefx.nnx import _compat as nnx_private


def is_filled(value: Any) -> bool:
    """False for a placeholder, such as None."""
    leaves = jax.tree.leaves(value)
    return bool(leaves) and all(map(types.is_array, leaves))


def read(variable: Any) -> Any:
    return variable.get_raw_value()[...] if variable.ref else variable.get_raw_value()


class FirstValues:
    """The first values of the Variables that are assigned to some modules, or first filled, while it watches."""

    def __init__(self) -> None:
        self._values: dict[int, tuple[Any, Any]] = {}  # With the Variable, so that its identity is not reused.
        self._watched: dict[int, Any] = {}
        self._stack = contextlib.ExitStack()

    @contextlib.contextmanager
    def watching(self, module: Any) -> Iterator[None]:
        with self._stack:
            self._watch(module, are_new=False)
            yield

    def of(self, variable: Any) -> Any:
        """MISSING if the Variable was made out of sight, such as inside a transform."""
        if id(variable) in self._values:
            return self._values[id(variable)][1]
        return read(variable) if id(variable) in self._watched else MISSING

    def _watch(self, value: Any, *, are_new: bool = True) -> None:
        search = Search({"value": value}, nnx_private.LAYOUTS)
        for node in search.found(nnx_private.NODE):
            if self._is_unwatched(node):
                self._stack.enter_context(nnx_private.before_assignment(node, self._watch))
        for variable in search.found(nnx_private.VARIABLE):
            if not variable.ref and not is_filled(variable.get_raw_value()):
                if self._is_unwatched(variable):
                    self._stack.enter_context(nnx_private.before_write(variable, self._note))
            elif are_new:
                self._note(variable)

    def _is_unwatched(self, value: Any) -> bool:
        is_new = id(value) not in self._watched
        self._watched[id(value)] = value
        return is_new

    def _note(self, variable: Any) -> None:
        if id(variable) not in self._values and is_filled(value := read(variable)):
            self._values[id(variable)] = variable, snapshot.apart(value)
