"""Refuses to let a branch change the arrays in a container that no store carries.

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
                f"{type(edited[0]).__name__} that it closes over, by changing which arrays it holds. That would hold "
                "even if the function did not run. Return the new value and store it afterwards; or, if it is the "
                "state of an NNX module, reach it through that module in statefx.nnx.cond, switch, when or while_loop."
            )

    def _undo(self, is_state: Callable[[object], bool]) -> list[Any]:
        """Puts back the containers whose arrays were changed, and returns them."""
        edited = []
        for layout, group, noted in self._noted:
            for i in noted.differences(layout.read(group)):
                container, then = group[i], noted.items(i)
                if _changes_arrays(container, then, layout.items(container)) and not is_state(container):
                    containers.refill(container, then if isinstance(container, dict) else then.values())
                    edited.append(container)
        return edited


def _changes_arrays(container: object, then: Items, now: Items) -> bool:
    if isinstance(container, dict):
        removed, added = [then[k] for k in then.keys() - now.keys()], [now[k] for k in now.keys() - then.keys()]
        # A cache may gain a concrete array, which is the same whether or not the branch runs.
        if _holds(jax.Array, removed) or (_holds(jax.core.Tracer, added) and _holds(jax.Array, list(then.values()))):
            return True
    elif len(now) != len(then):
        return False  # Entries have moved, as when code appends to a log or pops a key.
    return any(_replaces_an_array(old, now.get(key, old)) for key, old in then.items())


def _holds(kind: Any, tree: Any) -> bool:
    return any(isinstance(leaf, kind) for leaf in jax.tree.leaves(tree))


def _replaces_an_array(old: Any, new: Any) -> bool:
    if new is old:
        return False
    if isinstance(old, numbers.Number):  # A count of calls in plain Python is the user's own.
        return isinstance(new, jax.Array)
    return _holds(jax.Array | np.ndarray, old)
