"""A Haiku module whose state returns to its initial value."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import haiku as hk
import jax
from jax.typing import ArrayLike

from statefx._api import resettable
from statefx._api.arguments import Strategy
from statefx._api.resettable import Constant, Path
from statefx._compat import jax_core
from statefx._compat.jax_core import PyTree
from statefx._objects import containers, nested
from statefx._objects.host_arrays import Copying
from statefx._objects.search import Search, reached_from
from statefx._objects.snapshot import Snapshot
from statefx.haiku import _compat as haiku_private
from statefx.haiku._store import HaikuStore

_CALLS = "statefx_calls"
_RECORD = "statefx_initial:"
_LAYOUTS = {hk.Module: containers.ATTRIBUTES, hk.PRNGSequence: containers.FIELDS}


class Resettable(hk.Module):
    """Calls `inner`, first returning its state to what its own initialisers give when a reset is due.

    >>> import haiku as hk, jax.numpy as jnp, statefx.haiku
    >>> class Total(hk.Module):
    ...     def __call__(self, x):
    ...         hk.set_state("total", hk.get_state("total", (), init=jnp.zeros) + x)
    >>> model = hk.transform_with_state(lambda x: statefx.haiku.Resettable(Total(), every=2)(x))
    >>> params, state = model.init(None, 1.0)
    >>> for _ in range(3):
    ...     _, state = model.apply(params, state, None, 1.0)
    ...     print(state["total"]["total"])
    1.0
    2.0
    1.0

    Under `vmap` and `grad` the reset is `statefx.reset_if`: only the lanes that fire are written, and no gradient
    passes from the state after a reset to the state before it.

    Args:
        inner: A module, or a function that calls modules.
        every: Reset on calls `every + 1`, `2 * every + 1`, and so on. None for no schedule.
        init: Overrides the initial values, as for `reset_if`, over `{module name: {state name: value}}`.
        axis: Where the rows lie when `reset` is a vector.
        strategy: As for `statefx.cond`.
        name: The wrapper's own module name.

    Raises:
        TypeError: If `inner` is not a module or a function, or `init` does not fit the state.
        ValueError: If `every` is not a whole number of steps. On a call, if an initial value is not known, or
            the module has read its state in `__init__`.
    """

    def __init__(
        self,
        inner: Callable[..., Any],
        every: int | None = None,
        *,
        init: PyTree = None,
        axis: Any = None,
        strategy: Strategy = "auto",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if not callable(inner):
            raise TypeError(f"Resettable wraps a module or a function, not {type(inner).__name__}.")
        self.inner = inner
        self._policy = resettable.Policy(every, init, axis, strategy, self.module_name)
        self._seen: set[Path] = set()  # At init: the state of earlier calls.

    @hk.transparent
    def __call__(self, *args: Any, reset: ArrayLike | None = None, advance: ArrayLike = True, **kwargs: Any) -> Any:
        """`reset` forces a reset. `advance=False` neither counts this call nor fires the schedule."""
        policy, counter = self._policy, (self.module_name, _CALLS)
        store = HaikuStore("Resettable")
        before = dict(nested.leaves(haiku_private.state_dicts()))
        with store.transaction():
            if policy.every is not None and haiku_private.get_state(counter) is None:
                haiku_private.set_state(counter, resettable.new_counter())
            if not hk.running_init() and policy.may_fire(reset, advance):
                self._reset(lambda: self.inner(*args, **kwargs), reset, advance)
            with _OwnedState(self).watching() as owned:
                output = self.inner(*args, **kwargs)
            if hk.running_init():
                self._refuse_early_reads(owned, before)
            if policy.needs_initialisers:
                self._record(owned, before)
        return output

    @hk.transparent
    def _reset(self, call: Callable[[], Any], reset: ArrayLike | None, advance: ArrayLike) -> None:
        owned, counter = _OwnedState(self), (self.module_name, _CALLS)

        def rehearse() -> list[Any]:
            store = HaikuStore("Resettable")
            with (
                _objects_restored(call),
                store.state.branch(Copying(is_on=True)),
                haiku_private.enter_trace(),
                owned.watching(),
            ):
                call()
            store.abort()
            return []

        # Only running the module shows which state is its own, and how that is initialised.
        jax_core.trace_open(rehearse, (), "Resettable")
        self._refuse_early_reads(owned, dict(nested.leaves(haiku_private.state_dicts())))

        def initial(path: Path) -> Sequence[Any] | None:
            if constant := owned.constants.get(path):
                return constant()
            return jax.tree.leaves(haiku_private.get_state(self._record_name(path))) or None

        state: dict[Path, PyTree] = {name: pair.current for name, pair in owned.state()}
        counters = [name for name in state if name[1] == _CALLS]
        state, calls = self._policy.apply(state, counters, initial, haiku_private.get_state(counter), reset, advance)
        for name, value in state.items():
            haiku_private.set_state(name, value)  # type: ignore[arg-type]
        if calls is not None:
            haiku_private.set_state(counter, calls)

    @hk.transparent
    def _refuse_early_reads(self, owned: "_OwnedState", before: dict[Path, PyTree]) -> None:
        """A value that a constructor has taken from the state is out of the reach of a reset.

        The constructor ran before the wrapper could watch, so this goes by what it leaves: state that was there
        before the call, and arrays in the modules' attributes.
        """
        early = {name: before[name] for name, _ in owned.state() if name in before and name[1] != _CALLS}
        if hk.running_init():
            early = {name: pair for name, pair in early.items() if name not in self._seen}
            self._seen.update(name for name, _ in owned.state())
        else:
            early = {name: pair for name, pair in early.items() if name not in owned.read}
        if not early:
            return
        parameters = set(map(id, jax.tree.leaves(haiku_private.param_dicts())))
        attributes = Search({"inner": self.inner}, _LAYOUTS).values()
        held = {id(x) for x in attributes if isinstance(x, jax.Array)} - parameters
        for name, pair in early.items():
            is_cached = name not in owned.read and not held.isdisjoint(map(id, jax.tree.leaves(pair.current)))
            only_declared = hk.running_init() and pair.current is pair.initial
            if is_cached or (only_declared and (held or name in owned.touched - owned.read)):
                raise ValueError(
                    f"Resettable cannot reset {nested.label(name)}, which is read before the call, as in __init__. "
                    "Move hk.get_state into __call__, or wrap a function that builds the module: "
                    "Resettable(lambda x: Module()(x))."
                )

    @hk.transparent
    def _record(self, owned: "_OwnedState", before: dict[Path, PyTree]) -> None:
        unrecorded: dict[Path, PyTree] = {
            name: pair.initial
            for name, pair in owned.state()
            if name[1] != _CALLS
            and (hk.running_init() or name not in before)
            and haiku_private.get_state(self._record_name(name)) is None
        }
        for path, value in resettable.to_record(unrecorded, owned.constants).items():
            haiku_private.set_state(self._record_name(path), value)

    @hk.transparent
    def _record_name(self, path: Path) -> haiku_private.Name:
        return self.module_name, _RECORD + ":".join(path).replace("/", ":")


class _OwnedState:
    """Which state one call shows to be the wrapped module's, and which of it starts as a constant."""

    def __init__(self, wrapper: Resettable) -> None:
        self.wrapper = wrapper.module_name
        self.modules: set[str] = {wrapper.inner.module_name} if isinstance(wrapper.inner, hk.Module) else set()
        self.touched: set[Path] = set()
        self.read: set[Path] = set()
        self.lifts: set[str] = set()  # The prefixes under which hk.lift has stored modules of its own.
        self.lifted: set[str] = set()
        self.constants: dict[Path, Constant | None] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator["_OwnedState"]:
        # Inside hk.lift, names belong to another transform.
        context, callers = haiku_private.current_context(), haiku_private.module_stack()

        def on_method(
            call: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object], method: Any
        ) -> Any:
            is_child = method.method_name != "__init__" and not any(method.module is m for m in callers)
            if is_child and haiku_private.current_context() is context:
                self.modules.add(method.module.module_name)
                self.lifts.update(haiku_private.lift_prefix(method.module))
            elif is_child:
                self.lifted.add(method.module.module_name)
            return call(*args, **kwargs)

        def on_state(use: Callable[[Any], Any], value: Any, access: Any) -> Any:
            if haiku_private.current_context() is context:
                name = access.module_name, access.name
                self.touched.add(name)
                if isinstance(access, hk.GetterContext):
                    self.read.add(name)
                if (
                    name not in self.constants
                    and getattr(access, "original_init", None)
                    and access.original_shape is not None
                ):
                    self.constants[name] = _constant(haiku_private.state_initialiser(access))
            return use(value)

        with (
            hk.intercept_methods(on_method),
            hk.custom_getter(on_state, params=False, state=True),
            hk.custom_setter(on_state),
        ):
            yield self

    def state(self) -> Iterator[tuple[haiku_private.Name, Any]]:
        prefixes = tuple(f"{module}/" for module in self.modules)
        prefixes += tuple(f"{lift}{module}/" for lift in self.lifts for module in self.lifted)
        for (module, name), pair in nested.leaves(haiku_private.state_dicts()):
            if module == self.wrapper or name.startswith(_RECORD):
                continue
            if f"{module}/".startswith(prefixes) or (module, name) in self.touched:
                yield (module, name), pair


@contextlib.contextmanager
def _objects_restored(call: Callable[[], Any]) -> Iterator[None]:
    """Undoes what a call assigns to modules and draws from PRNGSequences, such as a child made on first use."""
    kinds = hk.Module, hk.PRNGSequence
    search = reached_from({"call": call}, _LAYOUTS)
    snapshot = Snapshot(search, lambda found: isinstance(found, kinds), is_data=lambda module, name: False)
    try:
        yield
    finally:
        snapshot.undo()


def _constant(initialiser: Callable[[], Any]) -> Constant | None:
    def isolated() -> Any:
        with haiku_private.enter_trace(), hk.with_rng(jax.random.key(0)):
            return initialiser()

    return resettable.constant_of(isolated)
