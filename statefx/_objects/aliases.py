"""Refuses to let a branch change the arrays in a container that no store carries.

After `stats = model.stats`, a branch may close over the dict and not over the model. Nothing leads from a container to
its holder, so it could be anyone's state, and an edit to it would hold whether or not the branch is taken.

Plain Python effects, such as counting calls or logging shapes, stay allowed, as under `lax.cond`. Nothing tells them
from the same edit to a model's list, and undoing them would also undo what a callback appends from another thread.
"""

import collections
import contextlib
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from statefx._objects import containers, host_arrays
from statefx._objects.containers import Items, Link
from statefx._objects.reach import Reach

_REMEDY = (
    "The edit would hold even if the function did not run. Return the new value and store it afterwards; or, if it is "
    "the state of an NNX module, reach it through that module in statefx.nnx.cond, switch, when or while_loop."
)


class Aliases:
    """The dicts, lists and NumPy arrays that some functions reach outside any module of the types `kinds`."""

    def __init__(self, funs: Mapping[str, Callable[..., Any]], kinds: tuple[type, ...]) -> None:
        self._reach = Reach(kinds)
        self._reach.follow(funs.items())
        kinds_found = set(map(type, self._reach.containers))
        self._arrays = {id(link.value): link for link in self._reach.own_numpy_arrays()}
        self._noted = []
        for layout, bases in (containers.DICT, dict), (containers.SEQUENCE, (list, collections.deque)):
            group = containers.of_kinds(self._reach.containers, {k for k in kinds_found if issubclass(k, bases)})
            self._noted.append((layout, group, layout.read(group)))

    @contextlib.contextmanager
    def unchanged(self, is_state: Callable[[object], bool]) -> Iterator[None]:
        """`is_state` picks the containers whose edits a store deals with."""
        try:
            with host_arrays.frozen((link.value for link in self._arrays.values()), self._numpy_remedy):
                yield
        finally:
            edited = self._undo(is_state)
        if edited:
            raise ValueError(
                f"A function passed to statefx edits {self._reach.trail(edited[0])[-1].key}, a "
                f"{type(edited[0]).__name__} that it closes over, by changing which arrays it holds. {_REMEDY}"
            )

    def _numpy_remedy(self, arrays: Sequence[np.ndarray]) -> str:
        names = [self._name(self._arrays[id(x)]) for x in arrays[:5]] + ["..."] * (len(arrays) > 5)
        shown = ", ".join(names)
        return f"A function passed to statefx may not edit a NumPy array that it closes over ({shown}). {_REMEDY}"

    def _name(self, link: Link) -> str:
        """The variable that holds an array, and the keys that lead on to it."""
        if containers.built_in_layout(type(link.holder)) is None:
            return str(link.key)
        return f"{self._name(self._reach.trail(link.holder)[-1])}[{link.key!r}]"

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
    # A cache or a log may gain a concrete array, but a tracer must not outlive the function.
    old = set(map(id, then.values()))
    if _holds(jax.core.Tracer, [x for x in now.values() if id(x) not in old]):
        return True
    if isinstance(container, dict):
        if _holds(jax.Array, [then[key] for key in then.keys() - now.keys()]):
            return True
    elif len(now) != len(then):
        return False  # Entries have moved, as when code appends to a log or pops a key.
    return any(_replaces_an_array(old, now.get(key, old)) for key, old in then.items())


def _holds(kind: Any, tree: Any) -> bool:
    leaves = jax.tree.leaves(tree, lambda x: isinstance(x, dict))  # JAX cannot flatten a dict whose keys do not sort.
    return any(_holds(kind, list(x.values())) if isinstance(x, dict) else isinstance(x, kind) for x in leaves)


def _replaces_an_array(old: Any, new: Any) -> bool:
    if new is old:
        return False
    if isinstance(old, numbers.Number):  # A count of calls in plain Python is the user's own.
        return isinstance(new, jax.Array)
    return _holds(jax.Array | np.ndarray, old)
