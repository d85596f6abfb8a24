"""All that statefx needs of linen's private parts: how it runs a module, and what a module remembers between calls."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
from flax import ids
from flax.core import FrozenDict, Scope
from flax.core import scope as scopes
from flax.core.scope import CollectionFilter, PRNGSequenceFilter
from flax.linen import module as modules
from flax.linen import transforms

from statefx._compat.jax_core import PyTree
from statefx._objects import containers

_fresh = itertools.count()


# What every module holds beside its fields and what `setup` assigns.
BOOKKEEPING = (modules._ModuleInternalState, ids.FlaxId)


class _Hooks:
    """Stands in for a method of one object. Threads may share a bound module, so each has hooks of its own."""

    lock = threading.Lock()

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method
        self.hooks: list[tuple[int, Callable[..., Any]]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = [hook for thread, hook in list(self.hooks) if thread == threading.get_ident()]
        return functools.reduce(lambda call, hook: functools.partial(hook, call), own, self.method)(*args, **kwargs)


@contextlib.contextmanager
def hooked(owner: object, method: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Sends calls of one object's method to `hook(method, ...)`, where linen has no hook. No class is patched."""
    entry = threading.get_ident(), hook
    with _Hooks.lock:
        if not isinstance(hooks := getattr(owner, method), _Hooks):
            vars(owner)[method] = hooks = _Hooks(hooks)
        hooks.hooks.append(entry)
    try:
        yield
    finally:
        with _Hooks.lock:
            hooks.hooks.remove(entry)
            if not hooks.hooks:
                vars(owner).pop(method, None)


def running_modules() -> list[Any]:
    return [m for m in modules._context.module_stack if m is not None and m.scope is not None]


def serial(module: nn.Module) -> int:
    """Linen numbers modules in the order in which they are made."""
    return module._id.id


def next_serial() -> int:
    return ids.uuid().id


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Its fields and what `setup` has assigned, without the weak reference to its parent."""
    return {name: value for name, value in vars(module).items() if name != "_parent_ref"}


def children_of(module: nn.Module) -> dict[str, Any]:
    """The live dict in which a module keeps all that it has built, for its `repr`."""
    return module._state.children


def collections_of(scope: Scope) -> dict[str, Any]:
    """The live dicts, by collection."""
    return scope._variables  # type: ignore[return-value]


def forget_dicts(children: Iterable[Scope]) -> None:
    """Makes scopes look their dicts up again."""
    for scope in children:
        while scope.parent is not None:
            scope._variables.clear()
            scope = scope.parent


def set_up(module: nn.Module) -> None:
    module._try_setup()


class Bookkeeping:
    """What a module remembers between calls: how it numbers unnamed children, and what `setup` assigned."""

    def __init__(self, module: nn.Module) -> None:
        self.module, state = module, module._state
        self._numbering, self._setup_called = dict(state.autoname_cursor), state.setup_called
        # Once `setup` has run there is nothing of it to undo, and a large module is spared the copies.
        is_set_up = state.setup_called == modules.SetupState.DONE
        self._fields = {} if is_set_up else dict(vars(module))
        self._children = {} if is_set_up else dict(state.children)

    def undo_setup(self) -> bool:
        """If `setup` has run since, forgets it: its attributes may hold tracers. It will run again."""
        state = self.module._state
        if state.setup_called == self._setup_called:
            return False
        containers.refill(vars(self.module), self._fields)
        state.setup_called, state.children = self._setup_called, dict(self._children)
        return True

    def unnamed_children(self) -> Iterator[str]:
        """The names that the module has made up for children since."""
        for prefix, count in self.module._state.autoname_cursor.items():
            yield from (f"{prefix}_{i}" for i in range(self._numbering.get(prefix, 0), count))

    def restore_numbering(self) -> None:
        self.module._state.autoname_cursor = dict(self._numbering)


@contextlib.contextmanager
def uncached(found: Iterable[Scope]) -> Iterator[None]:
    """Makes `nn.jit` trace again under these scopes, so that interceptors see what it declares."""
    saved = [(scope, scope.flags) for scope in found]
    for scope, flags in saved:
        scope.flags = FrozenDict({**flags, "statefx": next(_fresh)})
    try:
        yield
    finally:
        for scope, flags in saved:
            scope.flags = flags


def fresh_copy(module: nn.Module) -> Any:
    """The module and those in its fields, on the same variables, with `setup` yet to run."""
    found, _, _ = transforms.get_module_scopes(module)
    return transforms.set_module_scopes(module, None, None, [scope.rewound() for scope in found])[0]


class Filters(NamedTuple):
    """What a function sees through its module argument, as Flax's filters of collections and streams."""

    readable: CollectionFilter = True
    writable: CollectionFilter = True
    streams: PRNGSequenceFilter = True


class _View(Scope):
    """A scope's own variables and keys, less those outside the filters."""

    def __init__(self, scope: Scope, filters: Filters) -> None:
        streams = {name: rng for name, rng in scope.rngs.items() if scopes.in_filter(filters.streams, name)}
        mutable = scopes.intersect_filters(scope.mutable, filters.writable)
        super().__init__({}, streams, scope.name, mutable, None, scope.path, scope.debug_path, scope.flags)
        self.rng_counters, self._root = scope.rng_counters, scope.root
        self.whole: Any = scope
        self.filters = filters

    def _collection(self, col: str) -> Any:
        if not scopes.in_filter(self.filters.readable, col):
            return FrozenDict()
        if tree := self.whole._collection(col):
            self._variables[col] = tree
        return tree

    def _mutable_collection(self, col: str) -> Any:
        self._variables[col] = self.whole._mutable_collection(col)
        return self._variables[col]

    def rewound(self, rewind_rngs: bool = False) -> Scope:
        return _View(self.whole.rewound(rewind_rngs), self.filters)


def as_method(fun: Callable[..., Any], filters: Filters) -> Callable[..., Any]:
    """`fun(module, ...)`, run as `nn.cond` runs a branch: new modules are children of `module`."""
    fun = modules._get_unbound_fn(fun)
    if all(each is True for each in filters):
        return modules.wrap_method_once(fun)

    def transform(inner: Callable[..., Any]) -> Callable[..., Any]:
        return lambda found, *args: inner([_View(scope, filters) for scope in found], *args)

    return transforms.decorator_lift_transform(transform, fun)


class Wrapper(nn.Module):
    """A module whose field `inner`, unless it is bound already, lives in the wrapper's own scope.

    Its constructor takes the field `initial` as `init=`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        construct = cls.__init__

        @functools.wraps(construct)
        def renaming(self: Any, *args: Any, init: PyTree = None, **fields: Any) -> None:
            construct(self, *args, **{"initial": init, **fields})

        cls.__init__ = renaming  # type: ignore[method-assign]

    @nn.nowrap
    def _register_submodules(self, name: str, val: Any) -> None:
        if name in ("initial", "axis"):
            return  # Linen would freeze their dicts.
        if name != "inner" or val.scope is not None:
            super()._register_submodules(name, val)
            return
        # Linen adopts it as usual, which keeps a shared module shared. But a scope of its own would put
        # "inner" into the path, and so into the keys, of every parameter.
        with contextlib.ExitStack() as stack:

            def own_scope_once(*args: Any, **kwargs: Any) -> Any:
                stack.close()
                return self.scope

            stack.enter_context(hooked(self.scope, "push", own_scope_once))
            super()._register_submodules(name, val)
