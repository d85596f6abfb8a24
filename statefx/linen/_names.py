"""The names that a branch takes in a scope."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from flax.core import Scope

from statefx.linen._hooks import hooked


class Names:
    """As in `nn.cond`, a name is in use only if this branch has used it: a branch may fetch what was declared before.

    Linen reserves a name for a collection, or for None if it is a module's.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._used: dict[str, set[str | None]] = {}
        self._added: list[tuple[str, str | None]] = []  # What the scope did not have before.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with hooked(self.scope, "name_reserved", self._is_reserved), hooked(self.scope, "reserve", self._reserve):
            yield

    def _is_reserved(self, _: Any, name: str, col: str | None = None) -> bool:
        collections = self._used.get(name, set())
        return bool(collections) and (col is None or None in collections or col in collections)

    def _reserve(self, reserve: Callable[..., None], name: str, col: str | None = None) -> None:
        is_new = col not in self.scope.reservations.get(name, ())
        reserve(name, col)
        self._used.setdefault(name, set()).add(col)
        if is_new:
            self._added.append((name, col))

    def free(self) -> None:
        reservations = self.scope.reservations
        for name, col in self._added:
            reservations[name].discard(col)
            if not reservations[name]:
                del reservations[name]

    def take_for_good(self) -> None:
        """Keeps the modules' names, which `Scope.push` numbers by. Variables may be fetched again afterwards."""
        for name, col in self._added:
            if col is None:
                self.scope.reservations[name].add(None)
