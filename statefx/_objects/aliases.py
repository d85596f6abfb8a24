"""Refuses to let a branch replace an array in a container that no store carries.

After `stats = model.stats`, a branch may close over the dict and not over the model. Nothing leads from a container to
its holder, so it could be anyone's state, and an edit to it would hold whether or not the branch is taken.
"""

import collections
import contextlib
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from statefx._objects import containers
from statefx._objects.containers import Items
from statefx._objects.reach import Reach


class Aliases:
    """The dicts and lists that some functions reach outside any module of the types `kinds`."""

    def __init__(self, funs: Mapping[str, Callable[..., Any]], kinds: tuple[type, ...]) -> None:
        self._reach = Reach(kinds)
        self._reach.follow(funs.items())
        kinds_found = set(map(type, self._reach.containers))
        self._noted = []
        for layout, bases in (containers.DICT, dict), (containers.SEQUENCE, (list, collections.deque)):
            group = containers.of_kinds(self._reach.containers, {k for k in kinds_found if issubclass(k, bases)})
            self._noted.append((layout, group, layout.read(group)))

    @contextlib.contextmanager
    def unchanged(self, is_state: Callable[[object], bool]) -> Iterator[None]:
        """`is_state` picks the containers whose edits a store deals with."""
        try:
            yield
        finally:
            edited = self._undo(is_state)
        if edited:
            raise ValueError(
                f"A function passed to statefx edits {self._reach.trail(edited[0])[-1].key}, a "
                f"{type(edited[0]).__name__} that it closes over, by replacing an array in it. That would hold even if "
                "the function did not run. Return the new value and store it afterwards; or, if it is the state of an "
                "NNX module, reach it through that module in statefx.nnx.cond, switch, when or while_loop."
            )

    def _changed(self) -> Iterator[tuple[Any, Items, Items]]:
        for layout, group, noted in self._noted:
            for i in noted.differences(layout.read(group)):
                yield group[i], noted.items(i), layout.items(group[i])

    def _undo(self, is_state: Callable[[object], bool]) -> list[Any]:
        """Puts back the arrays that were replaced, and returns their containers."""
        edited = []
        for container, then, now in self._changed():
            if not isinstance(container, dict) and len(now) != len(then):
                continue  # Entries have moved, as when code appends to a log or pops a key.
            keys = [key for key, old in then.items() if _replaces_an_array(old, now.get(key, old))]
            if keys and not is_state(container):
                for key in keys:
                    container[key] = then[key]
                edited.append(container)
        return edited


def _replaces_an_array(old: Any, new: Any) -> bool:
    if new is old:
        return False
    if isinstance(old, numbers.Number):  # A count of calls in plain Python is the user's own.
        return isinstance(new, jax.Array)
    return any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(old))
