"""A linen module whose variables return to their initial values."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
from flax.core import FrozenDict
from jax.typing import ArrayLike

from statefx._api import resettable
from statefx._api.arguments import Strategy
from statefx._compat import jax_core
from statefx._compat.jax_core import PyTree
from statefx._objects.host_arrays import Copying
from statefx._objects.missing import MISSING
from statefx.linen import _compat as linen_private
from statefx.linen import _watch
from statefx.linen._store import LinenStore
from statefx.linen._variables import Path, Root

COLLECTION = "statefx"
_CALLS, _RECORD = "calls", "initial:"
_NOT_STATE = ("params", "params_axes", "intermediates", "perturbations")


class Resettable(linen_private.Wrapper):
    """Calls `inner`, first returning its variables to what their initialisers give when a reset is due.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, statefx.linen
    >>> model = statefx.linen.Resettable(nn.BatchNorm(use_running_average=False, momentum=0.5), every=2)
    >>> x = jnp.full((4, 1), 8.0)
    >>> variables = model.init(jax.random.key(0), x)
    >>> for _ in range(3):
    ...     variables |= model.apply(variables, x, mutable=["batch_stats", "statefx"])[1]
    ...     print(variables["batch_stats"]["mean"])
    [4.]
    [6.]
    [4.]

    It resets the mutable collections, except parameters and what is sown. Its counter and any
    recorded initial values are in the collection "statefx".

    Under `vmap` and `grad` the reset is `statefx.reset_if`: only the lanes that fire are written, and no gradient
    passes from the state after a reset to the state before it.

    Args:
        inner: Any module. Its parameters keep their paths and initial values.
        every: Reset on calls `every + 1`, `2 * every + 1`, and so on. None for no schedule.
        init: Overrides the initial values, as for `reset_if`, over `{collection: inner's variables}`.
        axis: Where the rows lie when `reset` is a vector.
        strategy: As for `statefx.cond`.

    Raises:
        TypeError: If `inner` is not a linen module, or `init` does not fit the state.
        ValueError: If `every` is not a whole number of steps. On a call, if an initial value is not known, or
            a collection that it must write is not mutable.
    """

    inner: nn.Module
    every: int | None = None
    _: dataclasses.KW_ONLY
    initial: Any = None  # Passed as init=. A field of that name would hide Module.init.
    axis: Any = None
    strategy: Strategy = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.inner, nn.Module):
            raise TypeError(f"Resettable wraps an instance of a linen module, not {self.inner!r}.")
        self._policy()
        super().__post_init__()

    def __call__(self, *args: Any, reset: ArrayLike | None = None, advance: ArrayLike = True, **kwargs: Any) -> Any:
        """`reset` forces a reset. `advance=False` neither counts this call nor fires the schedule."""
        policy, initialising = self._policy(), self.is_initializing()
        store = LinenStore(self)
        owned = _Owned(self, store)
        with store.transaction():
            if policy.every is not None and (initialising or policy.counts(advance)):
                self._keep(self._counter(), self.get_variable(COLLECTION, self._counter(), resettable.new_counter()))
            rehearse = lambda: owned.rehearse(lambda inner: inner(*args, **kwargs))
            old = owned.variables()
            if not initialising and policy.may_fire(reset, advance):
                self._reset(owned, rehearse, reset, advance)
            watch = _watch.Watch(store.roots)
            if initialising and old and policy.needs_initialisers:
                # A setup that has run already declares nothing now.
                watch.declared = {path: found for path, found in rehearse().declared.items() if path in old}
            with linen_private.uncached(owned.scopes if initialising else ()), watch.over(()):
                output = self.inner(*args, **kwargs)
            if policy.needs_initialisers:
                self._record(owned, watch, old)
        return output

    @nn.nowrap
    def _policy(self) -> resettable.Policy:
        init, axis = (x.unfreeze() if isinstance(x, FrozenDict) else x for x in (self.initial, self.axis))
        name = "/".join(self.path) or "resettable" if self.scope else None
        return resettable.Policy(self.every, init, axis, self.strategy, name)

    @nn.nowrap
    def _counter(self) -> str:
        """Wrappers that nest directly share a scope, so their counters need different names."""
        return "_" + self.inner._counter() if isinstance(self.inner, Resettable) else _CALLS

    @nn.nowrap
    def _keep(self, name: str, value: Any) -> None:
        if not self.is_mutable_collection(COLLECTION):
            raise ValueError(
                f"Resettable keeps its counter and initial values in the collection {COLLECTION!r}, which is not "
                f"mutable here. Add it to mutable=[...] and to the variable filters of lifted transforms, "
                "or pass advance=False to evaluate without counting."
            )
        self.put_variable(COLLECTION, name, value)

    @nn.nowrap
    def _reset(
        self, owned: "_Owned", rehearse: Callable[[], _watch.Watch], reset: ArrayLike | None, advance: ArrayLike
    ) -> None:
        variables = owned.variables()
        if not variables and (frozen := owned.frozen_collections()):
            raise ValueError(
                f"Resettable cannot reset its module, whose collections {frozen} are not mutable. Add them to "
                "mutable=[...], or pass advance=False and no reset to evaluate."
            )
        watch = rehearse() if variables else _watch.Watch(owned.roots)
        paths = {
            owned.relative(path): path
            for path, value in variables.items()
            if not watch.is_log(path, value) or self.has_variable(COLLECTION, _record_name(owned.relative(path)))
        }

        def initial(relative: Path) -> Sequence[Any] | None:
            path = paths[relative]
            if constant := watch.declared.get(path):
                return constant()
            return jax.tree.leaves(self.get_variable(COLLECTION, _record_name(relative))) or None

        state = {relative: variables[path] for relative, path in paths.items()}
        policy = self._policy()
        counters = [path for path in state if path[0] == COLLECTION]
        calls: Any = self.get_variable(COLLECTION, self._counter())
        state, calls = policy.apply(state, counters, initial, calls, reset, advance)
        for relative, value in state.items():
            owned.put(paths[relative], value)
        if policy.counts(advance):
            self._keep(self._counter(), calls)

    @nn.nowrap
    def _record(self, owned: "_Owned", watch: _watch.Watch, old: dict[Path, PyTree]) -> None:
        values, constants = {}, {}
        for path, final in owned.variables().items():
            name = _record_name(owned.relative(path))
            is_sown = watch.is_log(path, final)
            is_due = self.is_initializing() or path not in old
            if is_due and not is_sown and path[0] != COLLECTION and not self.has_variable(COLLECTION, name):
                constants[name] = watch.declared.get(path)
                if constants[name]:
                    values[name] = final  # Only its structure is used.
                else:
                    values[name] = old[path] if path in old else watch.first_value(path, final)
                if values[name] is MISSING:
                    raise ValueError(
                        f"Resettable cannot see the initial value of {'/'.join(path)}, which is created and changed "
                        "inside a lifted transform. Put the wrapper inside the transform, or pass init=."
                    )
        for name, value in resettable.to_record(values, constants).items():
            self._keep(name, value)


def _record_name(path: Path) -> str:
    return _RECORD + ":".join(path)


class _Owned:
    """The variables of a wrapped module and of the modules in its fields."""

    def __init__(self, wrapper: Resettable, store: LinenStore) -> None:
        self.inner, self.roots = wrapper.inner, store.roots
        # What only a class or a Python module refers to is not a part of the wrapped module.
        self.found = _watch.find({"inner": self.inner}, children=True, closed=(type, types.ModuleType))
        self.scopes = list(map(_watch.scope_of, self.found))
        self.counter = (COLLECTION, *wrapper.path, wrapper._counter())
        self.holders: dict[Path, Root] = {}

    def _under(self, *, mutable: bool) -> dict[Path, PyTree]:
        found = {}
        for scope in {(id(scope.root), scope.path): scope for scope in self.scopes}.values():
            root = Root(scope)
            for path, value in root.under(scope, skip=_NOT_STATE).items():
                is_own = path == self.counter or path[-1].startswith(_RECORD)
                if not is_own and scope.is_mutable_collection(path[0]) == mutable:
                    found[path], self.holders[path] = value, root
        return found

    def variables(self) -> dict[Path, PyTree]:
        return self._under(mutable=True)

    def frozen_collections(self) -> list[str]:
        return sorted({path[0] for path in self._under(mutable=False)})

    def put(self, path: Path, value: Any) -> None:
        self.holders[path].put(path, value)

    def relative(self, path: Path) -> Path:
        own = self.inner.path
        return (path[0], *path[1 + len(own) :]) if path[1 : 1 + len(own)] == own else path

    def rehearse(self, call: Callable[[Any], Any]) -> _watch.Watch:
        """Traces a call and undoes it. Only running a module shows how its variables are initialised."""
        watch = _watch.Watch(self.roots, existing=True)
        variables = [root.note_variables() for root in self.roots]
        draws = [root.note_draws() for root in self.roots]

        def body() -> list[Any]:
            with contextlib.ExitStack() as stack:
                for noted in (*variables, *draws):
                    stack.callback(noted.rewind, keep_new_dicts=True)
                    stack.enter_context(noted.branch(Copying(is_on=True)))
                stack.callback(watch.unwind)
                with linen_private.uncached(self.scopes), watch.over(()):
                    call(linen_private.fresh_copy(self.inner))
            watch.forget_values()
            return []

        jax_core.trace_open(body, (), "Resettable")
        return watch
