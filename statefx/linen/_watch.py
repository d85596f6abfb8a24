"""Sees which modules run and which variables they declare. `init` shows only values after a call."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import Scope
from flax.core.scope import Variable

from statefx._state import reach, resettable
from statefx._state.store import MISSING
from statefx.linen import _compat as scopes
from statefx.linen import _modules as modules
from statefx.linen._compat import Path


def find(roots: dict[str, Any], *, children: bool) -> list[Any]:
    """The bound modules, variables and scopes within reach; with `children`, those of `setup` too."""

    def inside(found: Any) -> dict[str, Any] | None:
        if not isinstance(found, nn.Module):
            return None
        names = vars(found) if children else [field.name for field in dataclasses.fields(found)]
        return {n: vars(found).get(n) for n in names if n not in ("scope", "_state", "_parent_ref", "parent")}

    everything = reach.Search(roots, (nn.Module, Variable, Scope), inside).found
    return [found for found in everything if scope_of(found) is not None]


def scope_of(found: Any) -> Any:
    return found if isinstance(found, Scope) else found.scope


class Watch:
    """A variable that holds a dict counts as one variable for each entry, as scopes store it."""

    def __init__(self, roots: Sequence[scopes.Root], *, existing: bool = False) -> None:
        """With `existing`, declarations of variables that already have a value count too."""
        self.roots, self.existing = roots, existing
        self.declared: dict[Path, resettable.Constant | None] = {}
        self.modules: dict[int, modules.Bookkeeping] = {}
        self._hooked: dict[int, Scope] = {}
        self._first: dict[Path, Any] = {}
        self._sown: set[Path] = set()
        # Made inside a lifted transform, whose values cannot be kept: whether it was written again.
        self._lifted: dict[Path, bool] = {}

    @contextlib.contextmanager
    def over(self, running: Sequence[Any]) -> Iterator["Watch"]:
        """`running` are the modules whose methods have been entered already."""
        with contextlib.ExitStack() as stack:

            def on_method(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
                self._adopt(context.module, stack)
                return call(*args, **kwargs)

            for module in running:
                self._adopt(module, stack)
            with nn.intercept_methods(on_method):
                yield self

    def _adopt(self, module: Any, stack: contextlib.ExitStack) -> None:
        if (scope := module.scope) is None:
            return
        if id(module) not in self.modules:
            self.modules[id(module)] = modules.Bookkeeping(module)
            stack.enter_context(modules.hooked(module, "sow", functools.partial(self._on_sow, module)))
        if id(scope) not in self._hooked:
            self._hooked[id(scope)] = scope
            stack.enter_context(modules.hooked(scope, "variable", functools.partial(self._on_variable, scope)))
            stack.enter_context(modules.hooked(scope, "put_variable", functools.partial(self._on_put, scope)))

    def _on_variable(
        self, scope: Scope, declare: Any, col: str, name: str, init_fn: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        counts = self.existing or not scope.has_variable(col, name)
        found = declare(col, name, init_fn, *args, **kwargs)
        if init_fn is not None and counts and scope.is_mutable_collection(col):
            kwargs.pop("unbox", None)
            self._declare(scope, col, name, lambda: init_fn(*args, **kwargs))
        return found

    def _on_sow(self, module: Any, sow: Any, col: str, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        init_fn = args[1] if len(args) > 1 else kwargs.get("init_fn")
        counts = self.existing or not module.has_variable(col, name)
        self._sown.add((col, *module.path, name))
        if (stored := sow(col, name, value, *args, **kwargs)) and init_fn is not None and counts:
            self._declare(module.scope, col, name, init_fn)
        return stored

    def _on_put(self, scope: Scope, put: Any, col: str, name: str, value: Any) -> None:
        # The scope would adopt the caller's dicts, and rolling back would empty them.
        value = jax.tree.map(lambda x: x, value, is_leaf=lambda x: not isinstance(x, dict))
        path = (col, *scope.path, name)
        if col != "params" and path not in self._sown:
            old = scopes.entries(scope.get_variable(col, name, {}))
            is_tracked = any(root.holds(scope) for root in self.roots)
            for inner, leaf in scopes.entries(value).items():
                if (key := (*path, *inner)) in self._lifted:
                    self._lifted[key] |= inner in old and old[inner] is not leaf
                elif inner not in old and is_tracked:
                    self._first.setdefault(key, leaf)
                elif inner not in old:
                    self._lifted[key] = False
        put(col, name, value)

    def _declare(self, scope: Scope, col: str, name: str, initialiser: Callable[[], Any]) -> None:
        draws = dict(scope.rng_counters)  # Some initialisers draw a key, and looking at one must not.
        for inner in scopes.entries(scope.get_variable(col, name)):
            entry = functools.partial(lambda inner: scopes.entries(initialiser())[inner], inner)
            self.declared.setdefault((col, *scope.path, name, *inner), resettable.constant_of(entry))
        scope.rng_counters.update(draws)

    def first_value(self, path: Path, final: Any) -> Any:
        """What a new variable, which is now `final`, started as; MISSING if that is lost."""
        if path in self._first:
            return self._first[path]
        if constant := self.declared.get(path):
            leaves, treedef = jax.tree.flatten(final)
            if len(scalars := constant()) == len(leaves):
                return treedef.unflatten([jnp.full_like(x, scalar) for x, scalar in zip(leaves, scalars)])
        return MISSING if self._lifted.get(path) or (path in self._sown and path in self.declared) else final

    def unwind(self) -> list[tuple[Scope, Any]]:
        """Makes the modules forget a trace that is ending. Returns the names that they took."""
        books = list(self.modules.values())[::-1]
        taken = [(book.scope, book.free_names()) for book in books]
        kept = [not book.undo_setup() and any(root.holds(book.scope) for root in self.roots) for book in books]
        return [names for names, keep in zip(taken, kept) if keep]
