"""How to read, roll back and write linen variables.

A branch runs on the real scopes and is undone afterwards. Lifting, as `nn.cond` does, would lose
what it writes through a closure.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax

from statefx._compat.jax_core import PyTree
from statefx._objects import nested
from statefx._objects.missing import MISSING
from statefx._state.store import Key, Store, Updates, pad_log
from statefx.linen import _compat as linen_private
from statefx.linen import _trips, _variables, _watch
from statefx.linen._variables import Path


def running_store() -> "LinenStore | None":
    running = linen_private.running_modules()
    return LinenStore(running[-1]) if running else None


class LinenStore(Store):
    """A key is the position of a root and the path of a variable."""

    adapter = "statefx.linen"

    def __init__(self, module: nn.Module, *users: Any, children: bool = False) -> None:
        """`users` are functions and values that may lead to other modules; with `children`, those of `setup` too."""
        self._initialising = module.is_initializing()
        self._running = [module, *linen_private.running_modules()]
        found = _watch.find({"module": module, "users": users}, children=children or self._initialising)
        self._found = [*self._running, *found]
        self._scopes = list(map(_watch.scope_of, self._found))
        self.roots = _variables.roots_of(self._scopes)
        self._variables = [root.note_variables() for root in self.roots]
        self._restore_first_counts = self.bookmark()
        self._names: list[_watch.Names] = []

    @contextlib.contextmanager
    def branch(self) -> Iterator[Updates]:
        updates, watch = Updates(), _watch.Watch(self.roots)
        with contextlib.ExitStack() as stack:
            # Freeing the names makes an explicit one in the next branch mean the same module.
            stack.callback(lambda: self._names.extend(watch.unwind()))
            for variables in self._variables:
                stack.enter_context(variables.branch(self.copying))
            stack.enter_context(linen_private.uncached(self._scopes if self._initialising else ()))
            stack.enter_context(watch.over(self._running))
            yield updates
            watch.check_missed()
        for r, (root, variables) in enumerate(zip(self.roots, self._variables)):
            for relative, (old, value) in variables.undo().items():
                path = root.absolute(relative)
                first = self._first_value(watch, path, value) if old is MISSING else MISSING
                if first is not MISSING:
                    updates.created[r, path] = first
                    variables.keep_additions()
                if first is not value:
                    updates.written[r, path] = value
        if created := [path[1:] for _, path in updates.created if self._initialising or path[0] == "params"]:
            built = (module for module in watch.unnamed() if any(path[: len(module)] == module for path in created))
            updates.new_layers = list(map(nested.label, built))

    def _first_value(self, watch: _watch.Watch, path: Path, final: Any) -> Any:
        """What a new variable holds if its branch is not taken, or MISSING."""
        if path in watch.declared or path[0] == "params" or (self._initialising and not watch.is_log(path, final)):
            return watch.first_value(path, final)
        return MISSING

    def read(self, key: Key) -> PyTree:
        r, path = key
        return self.roots[r].get(path, MISSING)

    def write(self, key: Key, value: PyTree) -> None:
        r, path = key
        self.roots[r].put(path, self._variables[r].merged(self.read(key), value))

    def label(self, key: Key) -> str:
        return nested.label(key[1])

    def finish(self) -> None:
        for names in self._names:
            names.take_for_good()

    def abort(self) -> None:
        for variables in self._variables:
            variables.rewind()
        linen_private.forget_dicts([*self._scopes, *(names.scope for names in self._names)])
        self._restore_first_counts()

    def named_values(self) -> Iterator[tuple[str, PyTree]]:
        for root in self.roots:
            yield from ((nested.label(path), value) for path, value in root.under(root.scope).items())

    def holds(self, container: object) -> bool:
        return any(variables.holds(container) for variables in self._variables) or super().holds(container)

    def padding(self, key: Key, types: Sequence[Any]) -> Callable[[Any], Any] | None:
        return pad_log(types) if all(kind is MISSING or type(kind) is tuple for kind in types) else None

    def counted_draws(self) -> int:
        return sum(count for root in self.roots for _, count in nested.leaves(root.scope.rng_counters))

    def bookmark(self) -> Callable[[], None]:
        draws = [root.note_draws() for root in self.roots]
        modules = list(map(linen_private.Bookkeeping, self._running))

        def restore() -> None:
            for counts in draws:
                counts.rewind(keep_new_dicts=True)
            for module in modules:
                module.restore_numbering()

        return restore


class LinenLoopStore(LinenStore):
    def __init__(self, module: nn.Module, split_rngs: Mapping[Any, bool], *users: Any) -> None:
        super().__init__(module, *users, children=True)
        self._split_rngs, self._first_draws = split_rngs, self.counted_draws()

    def begin_trips(self) -> bool:
        return self.counted_draws() != self._first_draws

    def trip(self, number: jax.Array) -> contextlib.AbstractContextManager[None]:
        return _trips.folded_in(number, self._found, self._split_rngs)
