"""Keeps a branch from editing a NumPy array of the state behind a snapshot's back.

Such an edit cannot simply be undone, since the branch's jaxpr may have the array as a constant. So the array is
read-only during the branch. If a write to it fails, the branch is traced again with a copy in its place. A copy that
was edited stays, and counts as a replacement.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from statefx._objects.containers import Items
from statefx._objects.search import NUMPY, Search
from statefx._objects.snapshot import Snapshot

_WRITEABLE = 0x400  # NumPy's flag. Reading `flags.writeable` instead warns for a result of `np.broadcast_arrays`.


@dataclasses.dataclass
class Copying:
    """Whether a branch gets copies of the arrays, and whether it may have failed for want of one."""

    is_on: bool = False
    may_have_missed: bool = False


class _Swap(NamedTuple):
    """`holder` has `old` under `key`, and is to have `new`."""

    holder: Any
    key: Any
    old: Any
    new: Any


@contextlib.contextmanager
def frozen(arrays: Iterable[np.ndarray], remedy: Callable[[Sequence[np.ndarray]], str]) -> Iterator[None]:
    """Makes arrays read-only. NumPy's error for a write names no array, so it gets `remedy(the arrays)` as a note."""
    locked = [x for x in arrays if x.flags.num & _WRITEABLE and _thaw(x)]  # Only those that can be thawed afterwards.
    for array in locked:
        array.flags.writeable = False
    try:
        yield
    except ValueError as error:
        if locked and "read-only" in str(error):
            error.add_note(remedy(locked))
        raise
    finally:
        for array in locked:
            _thaw(array)


def _thaw(array: np.ndarray) -> bool:
    """Makes an array writeable, unless NumPy refuses, as it does for memory that another library lends it."""
    # A view can be made writeable only while the array that owns its memory is.
    base = array.base if isinstance(array.base, np.ndarray) and not array.base.flags.num & _WRITEABLE else None
    if base is not None and not _thaw(base):
        return False
    try:
        array.flags.writeable = True
    except ValueError:
        return False
    finally:
        if base is not None:
            base.flags.writeable = False
    return True


@contextlib.contextmanager
def read_only(snapshot: Snapshot, copying: Copying | None) -> Iterator[None]:
    """Makes the NumPy arrays in the state read-only. If `copying` is on, copies that can be written stand in."""
    search = snapshot.search
    arrays = [x for x in search.found(NUMPY) if x.flags.writeable and snapshot.is_state(x)]
    copies = {id(x): x.copy() for x in arrays if copying and copying.is_on}
    swaps = [swap for x in arrays if id(x) in copies for swap in _swaps(snapshot, x, copies)]

    def remedy(locked: Sequence[np.ndarray]) -> str:
        return (
            f"A NumPy array in the state, such as {search.name(max(locked, key=np.size))}, is read-only under a traced "
            "predicate if it is reached by an alias, or by a function that must be pure. To write it, make it a "
            "jax.Array."
        )

    _apply(search, swaps)
    try:
        with frozen(arrays, remedy):
            yield
    except ValueError:
        if copying and len(copies) < len(arrays):
            copying.may_have_missed = True
        raise
    finally:
        _apply(search, (swap._replace(old=swap.new, new=swap.old) for swap in swaps if _is_unedited(swap)))


def _swaps(snapshot: Snapshot, value: object, copies: dict[int, np.ndarray]) -> Iterator[_Swap]:
    """One for each entry of the state that holds an array, or a tuple around it."""
    for entry in snapshot.search.entries_holding(value):
        if isinstance(entry.holder, tuple):
            yield from _swaps(snapshot, entry.holder, copies)
        elif snapshot.is_state(entry.holder):
            stand_in = jax.tree.map(lambda x: copies.get(id(x), x), value, is_leaf=_is_not_tuple)
            yield _Swap(entry.holder, entry.key, value, stand_in)


def _apply(search: Search, swaps: Iterable[_Swap]) -> None:
    """Skips an entry that the branch has replaced."""
    holders: dict[int, tuple[Any, Items]] = {}
    for swap in swaps:
        if id(swap.holder) not in holders:
            holders[id(swap.holder)] = swap.holder, search.items(swap.holder)
        _, items = holders[id(swap.holder)]
        if items.get(swap.key) is swap.old:
            items[swap.key] = swap.new
    for holder, items in holders.values():
        search.write(holder, items)


def _is_not_tuple(value: object) -> bool:
    return not isinstance(value, tuple)


def _is_unedited(swap: _Swap) -> bool:
    pairs = zip(jax.tree.leaves(swap.old, _is_not_tuple), jax.tree.leaves(swap.new, _is_not_tuple))
    return all(original is copy or original.tobytes() == copy.tobytes() for original, copy in pairs)
