"""All that statefx needs of NNX's private parts: its fields, and its guard against a change from another trace."""

import collections
import contextlib
import dataclasses
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from flax import nnx
from flax.nnx import pytreelib, tracers, variablelib
from flax.typing import HashableMapping

from statefx._objects import containers

KINDS = (nnx.Variable, nnx.Pytree, variablelib.HijaxVariable)
VALUE, METADATA = "_raw_value", "_var_metadata"

VARIABLE, NODE, HIJAX = containers.slots(VALUE, METADATA), containers.ATTRIBUTES, containers.empty()
LAYOUTS: dict[type, containers.Layout | None] = {
    variablelib.HijaxVariable: HIJAX,
    nnx.Variable: VARIABLE,
    nnx.Pytree: NODE,
    # What every module holds beside its fields.
    pytreelib.PytreeState: None,
    HashableMapping: None,
}


def is_variable(value: Any) -> bool:
    return issubclass(type(value), nnx.Variable)


def is_object(value: Any) -> bool:
    return issubclass(type(value), KINDS)


def is_bridge(kind: type) -> bool:
    """Whether modules of this type run linen code, which replaces Variables where NNX would write to them."""
    return issubclass(kind, nnx.bridge.ToNNX | nnx.bridge.Module)


def is_complete(value: Any) -> bool:
    """False for a Variable whose constructor has not finished, or has failed."""
    try:
        return not is_variable(value) or all(object.__getattribute__(value, x) is not value for x in (VALUE, METADATA))
    except AttributeError:
        return False


def label(owner_name: str, owner: Any, key: str) -> str:
    """The name of a module's attribute, or of a Variable's slot."""
    return owner_name if is_variable(owner) else f"{owner_name}.{key}"


def is_bookkeeping(name: str) -> bool:
    return name.startswith("_pytree__")


def is_data(owner: Any, name: str) -> bool:
    """Whether an attribute of a module, or a slot of a Variable, is traced rather than static."""
    return name == VALUE if is_variable(owner) else bool(vars(owner).get("_pytree__nodes", {}).get(name))


def fields(node: Any) -> list[tuple[str, Any]]:
    return [item for item in vars(node).items() if not is_bookkeeping(item[0])]


def is_writable(value: Any) -> bool:
    """Whether a module or a Variable may be changed in the current trace."""
    return _guarded(value)._trace_state.jax_trace == tracers.current_jax_trace()


def _guarded(value: Any) -> Any:
    return value if is_variable(value) else vars(value).get("_pytree__state")


def _asking_frames() -> Iterator[types.FrameType]:
    """The frames of NNX's that are asking a guard, innermost first. NNX tells the guard nothing of what it is about."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals["__name__"] in (__name__, pytreelib.__name__, variablelib.__name__):
        if frame.f_globals["__name__"] != __name__:
            yield frame
        frame = frame.f_back


class _Lent(tracers.TraceState):
    """A guard that stands in for others during a branch."""


class _Shared(tracers.TraceState):
    """One guard for all objects of a large model, so that it can be lent in one step.

    It keeps the search that found them, which so lives as long as they do.
    """

    def __init__(self, search: Any) -> None:
        super().__init__()
        self.search, self.is_lent = search, False

    def __reduce__(self) -> Any:
        return tracers.TraceState, ()


def search_of(value: Any) -> Any:
    """Whatever `Guards.share` was given for a module or a Variable, or None."""
    if issubclass(type(value), variablelib.HijaxVariable):
        return None
    state = getattr(_guarded(value), "_trace_state", None)
    return state.search if isinstance(state, _Shared) else None


class Guards:
    """The guards of those of some Variables and modules that may be changed in the current trace.

    There is no Python loop over them, which would be felt in a large model.
    """

    def __init__(self, variables: Sequence[Any], nodes: Sequence[Any]) -> None:
        # A module that is being built or unpickled has no guard yet.
        guarded = [*variables, *filter(None, map(operator.methodcaller("get", "_pytree__state"), map(vars, nodes)))]
        states = list(map(operator.attrgetter("_trace_state"), guarded))
        self._trace = tracers.current_jax_trace()
        # Comparing the traces' attributes is what their `__eq__` does, in Python.
        traces = map(vars, map(operator.attrgetter("_jax_trace"), states))
        is_current = list(map(operator.eq, traces, itertools.repeat(vars(self._trace))))
        self._guarded = list(itertools.compress(guarded, is_current))
        self._states = list(itertools.compress(states, is_current))
        self._shared: _Shared | None = None

    def were_current(self, value: Any) -> bool:
        """Whether an object that is not lent belongs to the trace in which the guards were taken."""
        return _guarded(value)._trace_state.jax_trace == self._trace

    def can_share(self) -> bool:
        """False inside a branch, and while anything else stands in for the objects' own guards."""
        return all(isinstance(state, _Shared) and not state.is_lent for state in self._unusual())

    def share(self, search: Any) -> None:
        """Gives the objects one guard for good."""
        for state in self._unusual():
            state.search = None  # It no longer guards all that it found.
        self._shared, self._states = _Shared(search), []
        self._set(itertools.repeat(self._shared))

    def _unusual(self) -> list[Any]:
        return [state for state in self._states if type(state) is not tracers.TraceState]

    def is_idle(self) -> bool:
        """Whether the guard is shared, and is in its own trace and not in a branch."""
        shared = self._shared
        return shared is not None and not shared.is_lent and self._trace == tracers.current_jax_trace()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Lets the trace of a branch change the objects."""
        if self._shared is None:
            self._set(itertools.repeat(_Lent()))
        else:
            self._shared._jax_trace, self._shared.is_lent = tracers.current_jax_trace(), True
        try:
            yield
        finally:
            if self._shared is None:
                self._set(self._states)
            else:
                self._shared._jax_trace, self._shared.is_lent = self._trace, False

    def _set(self, states: Iterable[Any]) -> None:
        collections.deque(map(object.__setattr__, self._guarded, itertools.repeat("_trace_state"), states), maxlen=0)


class _Alarm(tracers.TraceState):
    """A guard that also calls a function whenever NNX asks it, which NNX does before any change."""

    def __init__(self, state: tracers.TraceState, on_check: Callable[[], None]) -> None:
        self._jax_trace, self._state, self._on_check = state.jax_trace, state, on_check

    def is_valid(self) -> bool:
        self._on_check()
        return self._state.is_valid()


@contextlib.contextmanager
def _alarmed(value: Any, on_check: Callable[[], None]) -> Iterator[None]:
    guard = _guarded(value)
    state = guard._trace_state
    object.__setattr__(guard, "_trace_state", _Alarm(state, on_check))
    try:
        yield
    finally:
        object.__setattr__(guard, "_trace_state", state)


def before_write(variable: Any, hook: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """Calls `hook(variable)` whenever the Variable is about to be written."""
    return _alarmed(variable, lambda: hook(variable))


def before_assignment(node: Any, hook: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """Calls `hook(value)` whenever a value is about to become an attribute of a module.

    NNX has no hook for this, and without one a Variable that a call makes and then updates would be reset to its
    updated value. Overriding `_setattr` on the instance would be plainer, but a transform would take the override
    for a static attribute, and compile anew.
    """

    def on_check() -> None:
        for frame in _asking_frames():
            if frame.f_code is nnx.Pytree._setattr.__code__:
                value = frame.f_locals["value"]
                # `nnx.data` wraps its value in a field.
                hook(value.metadata.get("nnx_value") if isinstance(value, dataclasses.Field) else value)

    return _alarmed(node, on_check)


class Watchful(nnx.Module):
    """A module that is told when it is taken apart and put together, as it is by any transform."""

    def _before_flatten(self) -> None:
        raise NotImplementedError

    def _after_unflatten(self) -> None:
        raise NotImplementedError

    def _graph_node_flatten(self) -> Any:
        self._before_flatten()
        return super()._graph_node_flatten()

    def _pytree__flatten(self) -> Any:
        self._before_flatten()
        return super()._pytree__flatten()

    def _pytree__flatten_with_paths(self) -> Any:
        self._before_flatten()
        return super()._pytree__flatten_with_paths()

    def _graph_node_init(self, attributes: Any) -> None:
        super()._graph_node_init(attributes)
        self._after_unflatten()

    @classmethod
    def _pytree__unflatten(cls, static: Any, node_attrs: Any) -> Any:
        module = super()._pytree__unflatten(static, node_attrs)
        module._after_unflatten()
        return module
