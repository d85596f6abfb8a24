"""How to read, roll back and write linen variables.

A branch runs on the real scopes and is undone afterwards. Lifting, as `nn.cond` does, would lose
what it writes through a closure.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax.linen as nn

from statefx._state import ledger
from statefx._state.store import MISSING, Changes, Key, Store, pad_log
from statefx.linen import _compat as scopes
from statefx.linen import _modules as modules
from statefx.linen import _watch


class LinenStore(Store):
    def __init__(self, module: nn.Module, *users: Any) -> None:
        """`users` are functions and values through which other modules can be reached."""
        self.initialising = module.is_initializing()
        self.running = [module, *scopes.running_modules()]
        found = _watch.find({"module": module, "users": users}, children=self.initialising)
        self.scopes = [_watch.scope_of(each) for each in (*self.running, *found)]
        self.roots = scopes.roots_of(self.scopes)
        self.start = [root.copy() for root in self.roots]
        self.draws = [scopes.Draws(root) for root in self.roots]
        self.books = [modules.Bookkeeping(each) for each in self.running]
        self.names: list[tuple[Any, Any]] = []
        self.before: list[ledger.Tree] | None = self.start  # None once a branch has added variables.

    @contextlib.contextmanager
    def branch(self) -> Iterator[Changes]:
        before = self.before or [root.copy() for root in self.roots]
        changes, watch = Changes(), _watch.Watch(self.roots)
        try:
            with modules.uncached(self.scopes if self.initialising else ()), watch.over(self.running):
                yield changes
        finally:
            # Freeing the names makes an explicit one in the next branch mean the same module.
            self.names += watch.unwind()
        for r, (root, then) in enumerate(zip(self.roots, before)):
            for path, (old, value) in root.restore(then).items():
                first = self._first_value(watch, path, value) if old is ledger.ABSENT else MISSING
                if first is not MISSING:
                    changes.created[r, path] = first
                if first is not value:
                    changes.written[r, path] = value
        self.before = None if changes.created else before

    def _first_value(self, watch: _watch.Watch, path: scopes.Path, final: Any) -> Any:
        if path in watch.declared or path[0] == "params" or (self.initialising and type(final) is not tuple):
            return watch.first_value(path, final)
        return MISSING

    def finish(self) -> None:
        for scope, taken in self.names:
            modules.take_names(scope, taken)

    def abort(self) -> None:
        for then in self.start:
            then.rewind()
        scopes.forget_dicts([*self.scopes, *(scope for scope, _ in self.names)])
        for draws in self.draws:
            draws.restore()
        for book in self.books:
            book.rewind_numbering()

    def read(self, key: Key) -> Any:
        return self.roots[key[0]].get(key[1], MISSING)

    def write(self, key: Key, value: Any) -> None:
        self.roots[key[0]].put(key[1], value)

    def label(self, key: Key) -> str:
        return "/".join(key[1])

    def named_values(self) -> Iterator[tuple[str, Any]]:
        for root in self.roots:
            yield from (("/".join(path), value) for path, value in root.under(root.scope).items())

    def reconcile(self, key: Key, types: Sequence[Any]) -> Callable[[Any], Any] | None:
        return pad_log(types) if all(kind is MISSING or type(kind) is tuple for kind in types) else None
