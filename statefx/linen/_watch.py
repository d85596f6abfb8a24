"""Sees which modules run and which variables and names they declare, which the values after a call do not show."""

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

from statefx._api import resettable
from statefx._compat.jax_core import PyTree
from statefx._objects import containers, nested, snapshot
from statefx._objects.missing import MISSING
from statefx._objects.search import Layouts, reached_from
from statefx.linen import _compat as linen_private
from statefx.linen._compat import hooked
from statefx.linen._variables import Path, Root, entries

_CURSOR = containers.empty()  # Variables and scopes, which point into a root's dicts.


def _fields(module: nn.Module) -> dict[str, Any]:
    return {field.name: vars(module).get(field.name) for field in dataclasses.fields(module) if field.name != "parent"}


_FIELDS, _ALL_ATTRIBUTES = containers.through(_fields), containers.through(linen_private.own_attributes)


def find(roots: dict[str, object], *, children: bool, closed: tuple[type, ...] = ()) -> list[Any]:
    """The bound modules, variables and scopes within reach; with `children`, those of `setup` too."""
    layout = _ALL_ATTRIBUTES if children else _FIELDS
    model: Layouts = {nn.Module: layout, Variable: _CURSOR, Scope: _CURSOR, **dict.fromkeys(linen_private.BOOKKEEPING)}
    search = reached_from(roots, model, closed=closed)
    return [found for found in (*search.found(layout), *search.found(_CURSOR)) if scope_of(found) is not None]


def scope_of(found: Any) -> Any:
    return found if isinstance(found, Scope) else vars(found).get("scope")


class Names:
    """The names that a branch takes in a scope.

    As in `nn.cond`, a name is in use only if this branch has used it: a branch may fetch what was declared before.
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


class Watch:
    """Sees what one branch or call runs and declares.

    A variable that holds a dict counts as one variable for each entry, as scopes store it.
    """

    def __init__(self, roots: Sequence[Root], *, existing: bool = False) -> None:
        """With `existing`, declarations of variables that already have a value count too."""
        self.roots, self.existing = roots, existing
        self.declared: dict[Path, resettable.Constant | None] = {}
        self.written: set[Path] = set()  # Put or declared, rather than sown.
        self._modules: dict[int, linen_private.Bookkeeping] = {}
        self._names: list[tuple[linen_private.Bookkeeping, Names]] = []
        self._hooked: set[int] = set()
        self._first: dict[Path, PyTree] = {}
        self._mark = linen_private.next_serial()
        self._missed: list[Root] = []  # Older than the watch, and not among `roots`.
        self._missed_variables: list[nested.NestedDicts] = []
        self._sown: set[Path] = set()
        # Made inside a lifted transform, whose values cannot be kept: whether it was written again.
        self._lifted: dict[Path, bool] = {}

    @contextlib.contextmanager
    def over(self, running: Sequence[nn.Module]) -> Iterator["Watch"]:
        """`running` are the modules whose methods have been entered already."""
        stacks = [contextlib.ExitStack()]  # Hooks go on the last: that of the innermost lifted transform, if any.
        lifts: list[Root] = []

        def on_method(
            call: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object], context: Any
        ) -> Any:
            module, scope = context.module, context.module.scope
            if scope is None:
                return call(*args, **kwargs)
            if linen_private.serial(module) < self._mark and not _holds([*self.roots, *self._missed], scope):
                self._missed.append(Root(scope))
                self._missed_variables.append(self._missed[-1].note_variables())
            if _holds([*self.roots, *self._missed], scope):
                self._adopt(module, stacks[0], lasting=True)
                return call(*args, **kwargs)
            with contextlib.ExitStack() as stack:
                if not _holds(lifts, scope):
                    # The scopes of a lifted transform hold its tracers, and must be let go before its trace ends.
                    lifts.append(Root(scope))
                    stacks.append(stack)
                    stack.callback(lambda: (lifts.pop(), stacks.pop()))
                self._adopt(module, stacks[-1], lasting=False)
                return call(*args, **kwargs)

        with stacks[0], nn.intercept_methods(on_method):
            for module in running:
                self._adopt(module, stacks[0], lasting=True)
            yield self

    def _adopt(self, module: Any, stack: contextlib.ExitStack, *, lasting: bool) -> None:
        """Hooks a module and its scope. `lasting` ones outlive the trace, and have to be unwound."""
        scope = module.scope
        if lasting and id(module) not in self._modules:
            self._modules[id(module)] = linen_private.Bookkeeping(module)
        if self._claim(module, stack):
            stack.enter_context(hooked(module, "sow", functools.partial(self._on_sow, module)))
        if self._claim(scope, stack):
            stack.enter_context(hooked(scope, "variable", functools.partial(self._on_variable, scope)))
            stack.enter_context(hooked(scope, "put_variable", functools.partial(self._on_put, scope)))
            if lasting:
                self._names.append((self._modules[id(module)], names := Names(scope)))
                stack.enter_context(names.watching())

    def _claim(self, target: object, stack: contextlib.ExitStack) -> bool:
        """Whether something is yet to be hooked. It counts as hooked until the stack closes."""
        if id(target) in self._hooked:
            return False
        self._hooked.add(id(target))
        stack.callback(self._hooked.remove, id(target))
        return True

    def _on_variable(
        self,
        scope: Scope,
        declare: Callable[..., object],
        col: str,
        name: str,
        init_fn: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        counts = self.existing or not scope.has_variable(col, name)
        found = declare(col, name, init_fn, *args, **kwargs)
        if init_fn is not None and counts and scope.is_mutable_collection(col):
            kwargs.pop("unbox", None)
            self._declare(scope, col, name, lambda: init_fn(*args, **kwargs))
        return found

    def _on_sow(
        self, module: Any, sow: Callable[..., object], col: str, name: str, value: Any, *args: Any, **kwargs: Any
    ) -> Any:
        init_fn = args[1] if len(args) > 1 else kwargs.get("init_fn")
        counts = self.existing or not module.has_variable(col, name)
        self._sown.add((col, *module.path, name))
        if (stored := sow(col, name, value, *args, **kwargs)) and init_fn is not None and counts:
            self._declare(module.scope, col, name, init_fn)
        return stored

    def _on_put(self, scope: Scope, put: Callable[..., object], col: str, name: str, value: Any) -> None:
        path = (col, *scope.path, name)
        if _holds(self._missed, scope) and scope.is_mutable_collection(col):
            raise _not_found(path)
        # The scope would adopt the caller's dicts, and rolling back would empty them.
        value = jax.tree.map(lambda x: x, value, is_leaf=lambda x: not isinstance(x, dict))
        if col != "params" and path not in self._sown:
            old, is_tracked = entries(scope.get_variable(col, name, {})), _holds(self.roots, scope)
            for inner, leaf in entries(value).items():
                key, is_new = (*path, *inner), inner not in old
                if is_new or old[inner] is not leaf:
                    self.written.add(key)
                if key in self._lifted:
                    self._lifted[key] |= not is_new and old[inner] is not leaf
                elif is_new and is_tracked:
                    self._first.setdefault(key, snapshot.copy_if_mutable(leaf))
                elif is_new:
                    self._lifted[key] = False
        put(col, name, value)

    def _declare(self, scope: Scope, col: str, name: str, initialiser: Callable[[], Any]) -> None:
        draws = dict(scope.rng_counters)  # Some initialisers draw a key, and looking at one must not.
        for inner in entries(scope.get_variable(col, name)):
            entry = functools.partial(lambda inner: entries(initialiser())[inner], inner)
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

    def is_log(self, path: Path, value: Any) -> bool:
        """Whether a variable is a tuple that `sow` appends to, as far as the watch has seen."""
        if type(value) is not tuple or path in self.declared:
            return False
        return path in self._sown or path not in self.written

    def unnamed(self) -> Iterator[tuple[str, ...]]:
        """The paths of the modules that modules which are still running have built without a name."""
        for book in self._modules.values():
            yield from ((*book.module.path, name) for name in book.unnamed_children())

    def check_missed(self) -> None:
        """Undoes and refuses an edit in place to the variables of a module that was seen only when it ran."""
        if edited := [path for variables in self._missed_variables for path in variables.undo()]:
            raise _not_found(edited[0])

    def forget_values(self) -> None:
        """Lets go of all that may hold a tracer, so that the watch can outlive its trace."""
        self._modules, self._names, self._first, self._missed, self._missed_variables = {}, [], {}, [], []

    def unwind(self) -> list[Names]:
        """Makes the modules forget a trace that is ending. Returns the names that older ones took, now free again."""
        set_up = {id(book) for book in reversed(self._modules.values()) if book.undo_setup()}
        for _, names in self._names:
            names.free()
        older = ((book, names) for book, names in self._names if linen_private.serial(book.module) < self._mark)
        lasting = (names for book, names in older if id(book) not in set_up)
        return [names for names in lasting if _holds(self.roots, names.scope)]


def _not_found(path: Path) -> ValueError:
    return ValueError(
        f"{nested.label(path)} is written under a traced predicate, but belongs to a bound module that statefx did "
        "not find, so the write could not be carried. Use statefx.linen's cond, switch, when or while_loop, and close "
        "over that module directly."
    )


def _holds(roots: Sequence[Root], scope: Scope) -> bool:
    return any(root.holds(scope) for root in roots)
