"""State that is kept in nested dicts, as Haiku and linen keep theirs, and addressed by path."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from statefx._compat.jax_core import PyTree
from statefx._objects import containers, host_arrays
from statefx._objects.containers import Items
from statefx._objects.missing import MISSING
from statefx._objects.search import Search
from statefx._objects.snapshot import Change, Snapshot, not_a_pytree

Path = tuple[Any, ...]


class Replacement(NamedTuple):
    old: Any  # MISSING if the leaf is new.
    new: Any


class NestedDicts:
    """Notes what some nested dicts hold. Whatever is not a dict is a leaf.

    Args:
        top: The outermost dict.
        is_frozen: Picks the keys of `top` under which nothing can change, and so nothing needs to be noted.
        refill_new: If given, dicts that were made since stay when the rest is undone, for the sake of whatever
            holds them. Each new leaf becomes `refill_new(leaf)`, and goes if that is MISSING.
    """

    def __init__(
        self,
        top: Items,
        is_frozen: Callable[[str], bool] | None = None,
        refill_new: Callable[[Any], Any] | None = None,
    ) -> None:
        self._top, self._is_frozen, self._refill_new = top, is_frozen, refill_new
        self._first = self._snapshot()
        self._latest: Snapshot | None = self._first

    def _snapshot(self) -> Snapshot:
        frozen = [value for key, value in self._top.items() if self._is_frozen(key)] if self._is_frozen else []
        search = Search(self._top, {}, skip=frozen)

        def is_owner(found: object) -> bool:
            return isinstance(found, dict) and all(isinstance(entry.holder, dict) for entry in search.trail(found))

        return Snapshot(search, is_owner)

    def keep_additions(self) -> None:
        """Makes what is added before the next branch part of what `undo` goes back to."""
        self._latest = None

    def _current(self) -> Snapshot:
        if self._latest is None:
            self._latest = self._snapshot()
            self._latest.edited = self._first.edited
        return self._latest

    def branch(self, copying: host_arrays.Copying) -> contextlib.AbstractContextManager[None]:
        """Surrounds code whose changes `undo` is to report."""
        return host_arrays.read_only(self._current(), copying)

    def undo(self) -> dict[Path, Replacement]:
        """Undoes the last branch. Returns the leaves that it added or replaced, in the order of the dicts."""
        snapshot = self._current()
        changes = snapshot.undo()
        found: dict[Path, Change] = {}
        for change in sorted(changes, key=snapshot.positions):
            path = (*(entry.key for entry in snapshot.search.trail(change.owner)), change.key)
            # Edits inside a dict do not matter if the branch has also replaced that dict.
            if not any(path[:length] in found for length in range(1, len(path))):
                found[path] = change
        replaced = {p: r for path, change in found.items() for p, r in _differences(change.old, change.new, path)}
        self._keep_new_dicts(changes)
        for path, change in found.items():
            if change.uncopied:
                raise not_a_pytree(label(path), change.uncopied)
        for path, (_, new) in replaced.items():
            if new is MISSING:
                raise ValueError(
                    f"{label(path)} is deleted under a traced predicate, and the structure of state cannot depend "
                    "on one. Assign it a value instead, or delete it outside."
                )
        return replaced

    def rewind(self, *, keep_new_dicts: bool = False) -> None:
        """Goes back to what the dicts held at first."""
        changes = self._first.undo()
        self._latest = self._first
        if keep_new_dicts:
            self._keep_new_dicts(changes)

    def holds(self, container: object) -> bool:
        return self._current().search.has_found(container)

    def merged(self, old: Any, new: Any) -> Any:
        """What to store in place of the leaf `old`."""
        return self._first.merged(old, new)

    def _keep_new_dicts(self, changes: list[Change]) -> None:
        if self._refill_new is None:
            return
        for change in changes:
            if change.old is MISSING and (kept := _refilled(change.new, self._refill_new)) is not MISSING:
                change.owner[change.key] = kept


def label(path: Path) -> str:
    return "/".join(map(str, path))


def leaves(tree: PyTree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """What nested dicts hold, by path. Any other value is one leaf."""
    if not isinstance(tree, dict):
        yield path, tree
        return
    for key, value in tree.items():
        yield from leaves(value, (*path, key))


def _differences(old: Any, new: Any, path: Path) -> Iterator[tuple[Path, Replacement]]:
    if isinstance(new, dict) or (isinstance(old, dict) and new is MISSING):
        before, after = (tree if isinstance(tree, dict) else {} for tree in (old, new))
        for key in (*after, *(key for key in before if key not in after)):
            yield from _differences(before.get(key, MISSING), after.get(key, MISSING), (*path, key))
    elif new is not old:
        yield path, Replacement(old, new)


def _refilled(value: object, refill: Callable[[Any], Any]) -> Any:
    if not isinstance(value, dict):
        return refill(value)
    items = {key: _refilled(inner, refill) for key, inner in value.items()}
    containers.refill(value, {key: inner for key, inner in items.items() if inner is not MISSING})
    return value
