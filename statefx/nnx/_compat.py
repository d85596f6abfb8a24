"""NNX's guard against changing an object from another trace, and its private fields."""

import collections
import contextlib
import dataclasses
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from flax import nnx
from flax.nnx import pytreelib, tracers, variablelib
from flax.typing import HashableMapping

from statefx._state import containers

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


def is_bookkeeping(name: str) -> bool:
    return name.startswith("_pytree__")


def is_data(owner: Any, name: str) -> bool:
    """Whether an attribute of a module, or a slot of a Variable, is traced rather than static."""
    return name == VALUE if is_variable(owner) else bool(vars(owner).get("_pytree__nodes", {}).get(name))


def fields(node: Any) -> list[tuple[str, Any]]:
    return [item for item in vars(node).items() if not is_bookkeeping(item[0])]


def is_writable(value: Any) -> bool:
    """Whether a module or a Variable may be changed in the current trace."""
    return _guard(value)._trace_state.is_valid()


def _guard(value: Any) -> Any:
    return value if is_variable(value) else value._pytree__state


class Guards:
    """The guards of those of some Variables and modules that may be changed in the current trace.

    There is no Python loop over them, which would be felt in a large model.
    """

    def __init__(self, variables: Sequence[Any], nodes: Sequence[Any]) -> None:
        guards = [*variables, *map(operator.attrgetter("_pytree__state"), nodes)]
        states = list(map(operator.attrgetter("_trace_state"), guards))
        self._trace = tracers.current_jax_trace()
        # Comparing the traces' attributes is what their `__eq__` does, in Python.
        traces = map(vars, map(operator.attrgetter("_jax_trace"), states))
        is_current = list(map(operator.eq, traces, itertools.repeat(vars(self._trace))))
        self._guards = list(itertools.compress(guards, is_current))
        self._states = list(itertools.compress(states, is_current))

    def were_current(self, value: Any) -> bool:
        """Whether an object that is not lent belongs to the trace in which the guards were taken."""
        return _guard(value)._trace_state.jax_trace == self._trace

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Lets the trace of a branch change the objects."""
        self._set(itertools.repeat(tracers.TraceState()))
        try:
            yield
        finally:
            self._set(self._states)

    def _set(self, states: Iterable[Any]) -> None:
        collections.deque(map(object.__setattr__, self._guards, itertools.repeat("_trace_state"), states), maxlen=0)


class _Alarm(tracers.TraceState):
    """A guard that also calls a function whenever NNX asks it, which NNX does before any change."""

    def __init__(self, state: tracers.TraceState, on_check: Callable[[], None]) -> None:
        self._jax_trace, self._state, self._on_check = state.jax_trace, state, on_check

    def is_valid(self) -> bool:
        self._on_check()
        return self._state.is_valid()


@contextlib.contextmanager
def _alarmed(value: Any, on_check: Callable[[], None]) -> Iterator[None]:
    guard = _guard(value)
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

    NNX does not tell the guard the value, so it is read from the frame that asks. Overriding `_setattr` on the
    instance would be plainer, but a transform would take the override for a static attribute, and compile anew.
    """

    def on_check() -> None:
        frame = inspect.currentframe()
        while frame is not None and frame.f_globals["__name__"] in (__name__, pytreelib.__name__):
            if frame.f_code is nnx.Pytree._setattr.__code__:
                value = frame.f_locals["value"]
                # `nnx.data` wraps its value in a field.
                hook(value.metadata.get("nnx_value") if isinstance(value, dataclasses.Field) else value)
                return
            frame = frame.f_back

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
