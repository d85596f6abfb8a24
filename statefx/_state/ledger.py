"""Remembers what many dicts hold, by identity.

Every conditional looks at all of a model's state, so this work grows with layers times conditionals.
It is kept negligible by flat lists that built-ins fill and compare: no Python runs for a dict that is
unchanged, and no copy of it is left for the garbage collector to visit.
"""

import bisect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

Path = tuple[Any, ...]
Dict = dict[Any, Any]

ABSENT: Any = object()

_values = operator.methodcaller("values")


def where(flags: Iterable[Any], start: int = 0) -> Iterator[int]:
    return itertools.compress(itertools.count(start), flags)


def differing(now: Iterable[Any], then: Iterable[Any]) -> Iterator[int]:
    """The positions at which two sequences hold different objects."""
    return where(map(operator.is_not, now, then))


def of_type(values: Sequence[Any], wanted: Callable[[type], bool], start: int = 0) -> list[int]:
    """The positions of the values of a wanted type. Each type is judged once."""
    kinds = list(map(type, values))
    return list(where(map(set(filter(wanted, set(kinds))).__contains__, kinds), start))


def _is_dict(kind: type) -> bool:
    return issubclass(kind, dict)


class Ledger:
    """Entries are numbered through all the dicts, in the order in which those were added."""

    def __init__(self, dicts: Sequence[Dict] = ()) -> None:
        self.dicts: list[Dict] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []
        self._sizes: list[int] = []
        self._starts = [0]
        self.add(dicts)

    def add(self, dicts: Sequence[Dict]) -> int:
        """Returns the number of the first new entry."""
        start, sizes = self._starts.pop(), list(map(len, dicts))
        self.dicts += dicts
        self.keys += itertools.chain.from_iterable(dicts)
        self.values += itertools.chain.from_iterable(map(_values, dicts))
        self._sizes += sizes
        self._starts += itertools.accumulate(sizes, initial=start)
        return start

    def holding(self, wanted: Callable[[type], bool], start: int = 0) -> list[int]:
        """The entries from `start` on whose values are of a wanted type."""
        return of_type(self.values[start:], wanted, start)

    def owner(self, entry: int) -> int:
        """The position of the dict that an entry is in."""
        return bisect.bisect_right(self._starts, entry) - 1

    def contents(self, position: int) -> Dict:
        """What one dict held."""
        span = slice(self._starts[position], self._starts[position + 1])
        return dict(zip(self.keys[span], self.values[span]))

    def changed(self) -> list[int]:
        """The positions of the dicts that hold anything else now."""
        found = set(where(map(operator.ne, map(len, self.dicts), self._sizes)))
        aligned = list(self.dicts)
        for position in found:
            aligned[position] = self.contents(position)
        for now, then in (aligned, self.keys), (map(_values, aligned), self.values):
            found.update(map(self.owner, differing(itertools.chain.from_iterable(now), then)))
        return sorted(found)

    def restore(self, positions: Iterable[int]) -> None:
        for position in positions:
            refill(self.dicts[position], self.contents(position))


def refill(live: Any, saved: Any) -> None:
    """Makes a list, set or dict hold what another does."""
    live.clear()
    (live.extend if isinstance(live, list) else live.update)(saved)


class Change(NamedTuple):
    old: Any  # ABSENT if the leaf is new.
    new: Any


class Tree:
    """Nested dicts as they were. `enter` picks the keys at the top whose insides can change."""

    def __init__(self, top: Dict, enter: Callable[[Any], bool] | None = None) -> None:
        self._ledger = ledger = Ledger([top])
        self._entries = [-1]  # The entry that holds each dict.
        level = [entry for entry in ledger.holding(_is_dict) if enter is None or enter(ledger.keys[entry])]
        while level:
            self._entries += level
            level = ledger.holding(_is_dict, ledger.add(list(map(ledger.values.__getitem__, level))))

    def changes(self) -> dict[Path, Change]:
        """The leaves that are new or replaced."""
        return self._changes(self._ledger.changed())

    def rewind(self, *, keep: Callable[[Any], Any] | None = None) -> dict[Path, Change]:
        """Undoes the changes, and returns them.

        With `keep`, new dicts stay, for the sake of whatever holds them. A leaf in them, or a new one
        elsewhere, becomes `keep(leaf)`, and goes if that is ABSENT.
        """
        changed = self._ledger.changed()
        changes = self._changes(changed)
        for position in changed:
            live, then = self._ledger.dicts[position], self._ledger.contents(position)
            new = {} if keep is None else _kept({k: v for k, v in live.items() if k not in then}, keep)
            refill(live, then | new)
        return changes

    def _changes(self, changed: Iterable[int]) -> dict[Path, Change]:
        ledger = self._ledger
        former: dict[int, Dict] = {}  # What each changed dict, and each one above it, held.
        for position in changed:
            while position >= 0:
                if (identity := id(ledger.dicts[position])) not in former:
                    former[identity] = ledger.contents(position)
                position = ledger.owner(self._entries[position])

        top = ledger.dicts[0]
        return dict(_differences(top, former[id(top)], (), former)) if former else {}


def _differences(now: Dict, then: Dict, path: Path, former: dict[int, Dict]) -> Iterator[tuple[Path, Change]]:
    for key, new in now.items():
        old = then.get(key, ABSENT)
        if new is old and id(new) not in former:
            continue
        if isinstance(new, dict):
            yield from _differences(
                new, former.get(id(old), old) if isinstance(old, dict) else {}, (*path, key), former
            )
        else:
            yield (*path, key), Change(old, new)


def _kept(live: Dict, keep: Callable[[Any], Any]) -> Dict:
    values = {key: _kept(value, keep) if isinstance(value, dict) else keep(value) for key, value in live.items()}
    refill(live, {key: value for key, value in values.items() if value is not ABSENT})
    return live


def leaves(tree: Dict, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """What nested dicts hold, by path."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, (*path, key))
        else:
            yield (*path, key), value
