"""How linen runs a module, and what the module remembers between calls."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import flax.linen as nn
from flax.core import FrozenDict, Scope
from flax.core import scope as scopes
from flax.linen import module as modules
from flax.linen import transforms

from statefx._state import ledger

_fresh = itertools.count()


def as_method(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun(module, ...)`, run as `nn.cond` runs a branch: new modules are children of `module`."""
    return modules.wrap_method_once(modules._get_unbound_fn(fun))


def set_up(module: Any) -> None:
    module._try_setup()


@contextlib.contextmanager
def hooked(owner: Any, method: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Sends calls of one object's method to `hook(method, ...)`. Its class is left alone."""
    previous = vars(owner).get(method)
    vars(owner)[method] = functools.partial(hook, getattr(owner, method))
    try:
        yield
    finally:
        vars(owner).pop(method, None)
        if previous is not None:
            vars(owner)[method] = previous


class Bookkeeping:
    """What a module remembers between calls: names in use, and what `setup` assigned."""

    def __init__(self, module: Any) -> None:
        self.module, self.scope, self.fields = module, module.scope, dict(vars(module))
        # Reservations only grow, in order. Flat lists are as quick here as in a ledger.
        self.counts = list(map(len, self.scope.reservations.values()))
        self.kinds = list(itertools.chain.from_iterable(self.scope.reservations.values()))
        state = module._state
        self.setup_called, self.cursor, self.children = (
            state.setup_called,
            dict(state.autoname_cursor),
            dict(state.children),
        )

    def free_names(self) -> dict[str, set[Any]]:
        """Frees the names taken since, and returns them."""
        live = self.scope.reservations
        names = list(live)
        taken = {name: live.pop(name) for name in names[len(self.counts) :]}
        for i in list(ledger.where(map(operator.ne, map(len, live.values()), self.counts))):
            start = sum(self.counts[:i])
            taken[names[i]], live[names[i]] = live[names[i]], set(self.kinds[start : start + self.counts[i]])
        return taken

    def undo_setup(self) -> bool:
        """If `setup` has run since, forgets it: its attributes may hold tracers. It will run again."""
        state = self.module._state
        if state.setup_called == self.setup_called:
            return False
        ledger.refill(vars(self.module), self.fields)
        state.setup_called, state.children = self.setup_called, dict(self.children)
        return True

    def rewind_numbering(self) -> None:
        self.module._state.autoname_cursor = dict(self.cursor)


def take_names(scope: Scope, taken: dict[str, set[Any]]) -> None:
    for name, kinds in taken.items():
        scope.reservations[name] |= kinds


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


def fresh_copy(module: Any) -> Any:
    """The module and those in its fields, on the same variables, with `setup` yet to run."""
    found, _, _ = transforms.get_module_scopes(module)
    return transforms.set_module_scopes(module, None, None, [scope.rewound() for scope in found])[0]


class _View(Scope):
    """A scope's own variables and keys, less those outside two filters."""

    def __init__(self, scope: Scope, variables: Any, rngs: Any) -> None:
        streams = {name: rng for name, rng in scope.rngs.items() if scopes.in_filter(rngs, name)}
        mutable = scopes.intersect_filters(scope.mutable, variables)
        super().__init__({}, streams, scope.name, mutable, None, scope.path, scope.debug_path, scope.flags)
        self.rng_counters, self._root = scope.rng_counters, scope.root
        self.whole: Any = scope
        self.filters = variables, rngs

    def _collection(self, col: str) -> Any:
        if not scopes.in_filter(self.filters[0], col):
            return FrozenDict()
        if tree := self.whole._collection(col):
            self._variables[col] = tree
        return tree

    def _mutable_collection(self, col: str) -> Any:
        self._variables[col] = self.whole._mutable_collection(col)
        return self._variables[col]

    def rewound(self, rewind_rngs: bool = False) -> Scope:
        return _View(self.whole.rewound(rewind_rngs), *self.filters)


def filtered(fun: Callable[..., Any], variables: Any, rngs: Any) -> Callable[..., Any]:
    """`fun(module, ...)`, on a module that sees only some collections and streams."""

    def transform(inner: Callable[..., Any]) -> Callable[..., Any]:
        return lambda found, *args: inner([_View(scope, variables, rngs) for scope in found], *args)

    return transforms.decorator_lift_transform(transform, modules._get_unbound_fn(fun))


class Wrapper(nn.Module):
    """A module whose field `inner`, unless it is bound already, lives in the wrapper's own scope.

    Its constructor takes the field `initial` as `init=`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        construct = cls.__init__

        @functools.wraps(construct)
        def renaming(self: Any, *args: Any, init: Any = None, **fields: Any) -> None:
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
            stack.enter_context(hooked(self.scope, "push", lambda *_, **__: stack.close() or self.scope))  # type: ignore[func-returns-value]
            super()._register_submodules(name, val)
