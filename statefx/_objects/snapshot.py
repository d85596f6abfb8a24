"""Notes what a model's Python objects hold, tells what a branch changed, and undoes it.

State lives in the entries of *owners*: the dicts of a Haiku frame or a linen scope, NNX modules and Variables. A
branch may replace such an entry, or edit in place what it holds. Both come out as a change to the entry:

    module.seen = {"n": 0}
    snapshot = Snapshot(search, is_module)
    module.seen["n"] += 1
    snapshot.undo()  # [Change(module, "seen", old={"n": 0}, new={"n": 1})], and module.seen["n"] is 0 again

Whatever no owner holds, such as a list in a closure, is the user's own and is left as the branch left it.
"""

import collections
import io
import itertools
import logging
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from statefx._objects import containers, packages
from statefx._objects.containers import Items, Link
from statefx._objects.missing import MISSING
from statefx._objects.search import Search


class Change(NamedTuple):
    owner: Any
    key: Any
    old: Any  # MISSING if the entry is new.
    new: Any  # MISSING if it was deleted. After an edit in place, a copy.
    position: int  # Among the owner's entries.
    uncopied: type | None = None  # The type of an object that was edited in place and is not a pytree.


class Snapshot:
    """The state that a search has found.

    Args:
        search: Has noted what each object holds.
        is_owner: Whether the entries of an object are state.
        is_object: Whether a value is a leaf that keeps its identity, though it may be a pytree.
        is_data: Whether, under an owner and a key, all objects are state. Otherwise an object that is not a container
            may grow, as a cache does.
    """

    def __init__(
        self,
        search: Search,
        is_owner: Callable[[object], bool],
        is_object: Callable[[object], bool] = lambda value: False,
        is_data: Callable[[Any, Any], bool] = lambda owner, key: True,
    ) -> None:
        self.search, self._is_owner, self._is_object, self._is_data = search, is_owner, is_object, is_data
        self.edited: set[int] = set()  # The identities of what has been edited in place, and of what holds that.

    def undo(self, rollback_target: Callable[[Any, Items], Items | None] = lambda owner, noted: noted) -> list[Change]:
        """Puts back what the state held, and returns the entries that held something else.

        `rollback_target` gives the contents to restore in an owner that has changed, or None to leave it as it is.
        """
        changes: dict[tuple[int, Any], Change] = {}
        to_restore = []
        for container, noted in self.search.changed():
            then = rollback_target(container, noted) if self._is_owner(container) else noted
            if then is None:
                continue
            if self._is_owner(container):
                changes |= {(id(container), change.key): change for change in self._replaced(container, then)}
            elif edits := list(self._edits_of(container, then)):
                for change in edits:
                    known = changes.setdefault((id(change.owner), change.key), change)
                    if change.uncopied and known.new is change.new:
                        changes[id(change.owner), change.key] = change
            else:
                continue
            to_restore.append((container, then))
        copied = [change._replace(new=self.detached(change.new)) for change in changes.values()]
        for container, then in to_restore:
            self.search.write(container, then)
        return [change for change in copied if change.uncopied or not self.same(change.old, change.new)]

    def positions(self, change: Change) -> list[int]:
        """The positions of the entries that lead to a change, by which changes can be put in a fixed order."""
        return [*(entry.position for entry in self.search.trail(change.owner)), change.position]

    def is_state(self, value: object) -> bool:
        """Whether something found is an owner, or is held by one."""
        return self._is_owner(value) or any(self._ways_to_owners(value))

    def _replaced(self, owner: object, then: Items) -> Iterator[Change]:
        now = self.search.items(owner)
        keys, olds = list(now), map(then.get, now, itertools.repeat(MISSING))
        for position in containers.where(map(operator.is_not, now.values(), olds)):
            key = keys[position]
            yield Change(owner, key, then.get(key, MISSING), now[key], position)
        for key in itertools.filterfalse(now.__contains__, then):
            yield Change(owner, key, then[key], MISSING, len(now))

    def _edits_of(self, container: Any, then: Items) -> Iterator[Change]:
        """What an edit in place means for each entry of an owner that holds the container."""
        now = self.search.items(container)
        is_cache = not isinstance(container, list | set | collections.deque) and all(
            now.get(key, MISSING) is value for key, value in then.items()
        )
        for entry, way in self._ways_to_owners(container, static_objects=not is_cache):
            self.edited.update(map(id, way))
            uncopied = next((type(each) for each in way if jax.tree_util.all_leaves([each])), None)
            yield Change(entry.holder, entry.key, entry.value, entry.value, entry.position, uncopied)

    def _ways_to_owners(self, value: object, *, static_objects: bool = True) -> Iterator[tuple[Link, list[Any]]]:
        """The owners' entries under which a value is state, each with the objects from the value up to it."""
        ways, seen = [[value]], {id(value)}
        if not _may_hold_state(value) and not isinstance(value, np.ndarray):
            return
        for way in ways:
            for entry in self.search.entries_holding(way[-1]):
                if self._is_owner(entry.holder):
                    if static_objects or self._is_data(entry.holder, entry.key) or all(map(_is_container, way)):
                        yield entry, way
                elif id(entry.holder) not in seen and _may_hold_state(entry.holder):
                    seen.add(id(entry.holder))
                    ways.append([*way, entry.holder])

    def detached(self, value: object) -> Any:
        """The value, in containers of its own if it shares any that `undo` may refill."""
        if not self.edited:
            return value
        is_edited = lambda x: id(x) in self.edited
        if not any(map(is_edited, jax.tree.leaves(value, lambda x: is_edited(x) or self._is_object(x)))):
            return value
        return jax.tree.map(lambda x: x, value, is_leaf=self._is_object)

    def same(self, a: Any, b: Any) -> bool:
        """Whether two values differ at most as a copy does: frameworks' transforms rebuild containers and statics."""
        if a is b:
            return True
        if type(a) is not type(b) or self._is_object(a) or isinstance(a, jax.Array | np.ndarray):
            return False
        if type(a) is dict:  # JAX cannot flatten one whose keys do not sort.
            return a.keys() == b.keys() and all(self.same(x, b[key]) for key, x in a.items())
        if jax.tree_util.all_leaves([a]):
            return (a == b) is True
        xs, left = jax.tree.flatten(a, lambda x: x is not a)
        ys, right = jax.tree.flatten(b, lambda x: x is not b)
        return left == right and all(map(self.same, xs, ys))

    def merged(self, old: Any, new: Any) -> Any:
        """What to store in place of `old`. Containers that a branch edited take `new`'s values, as aliases expect."""
        if id(old) not in self.edited or type(old) is not type(new):
            return old if self.edited and self.same(old, new) else new
        kept, given = self.search.items(old), self.search.items(new)
        items = {key: self.merged(kept.get(key, MISSING), given[key]) for key in kept | given if key in given}
        if isinstance(old, tuple):
            return old if list(map(id, old)) == list(map(id, items.values())) else new
        # A rebuilt pytree lacks the attributes that are not part of the tree.
        self.search.write(old, items if _is_container(old) else kept | items)
        return old


def copy_if_mutable(value: object) -> Any:
    """A copy of a value that has parts which can be edited in place, and any other value itself."""
    parts = jax.tree.leaves(value, lambda x: isinstance(x, list | dict))
    if not any(isinstance(x, list | dict | np.ndarray) for x in parts):
        return value
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, value)


def not_a_pytree(label: str, kind: type) -> ValueError:
    return ValueError(
        f"{label} holds a {kind.__name__} that is edited in place under a traced predicate. Only the leaves of a "
        "pytree can depend on one: keep the values in a dict, a list or a registered dataclass, or edit it outside."
    )


def _is_container(value: object) -> bool:
    return issubclass(type(value), tuple(containers.BUILT_IN))


def _may_hold_state(value: object) -> bool:
    """What a logger, a file or a library's object keeps for itself is not state."""
    if not jax.tree_util.all_leaves([value]) or _is_container(value):
        return True
    is_service = isinstance(value, logging.Logger | io.IOBase)
    return not is_service and not packages.is_library(type(value).__module__)
