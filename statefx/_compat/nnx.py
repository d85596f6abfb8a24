"""NNX's guard against changing an object from another trace, and its private fields."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from flax import nnx
from flax.nnx import tracers, variablelib

KINDS = (nnx.Variable, nnx.Pytree, variablelib.HijaxVariable)


def is_variable(value: Any) -> bool:
    return issubclass(type(value), nnx.Variable)


def is_hijax(value: Any) -> bool:
    return issubclass(type(value), variablelib.HijaxVariable)


def fields(node: Any) -> list[tuple[str, Any]]:
    return [item for item in vars(node).items() if not item[0].startswith("_pytree__")]


def metadata(variable: Any) -> dict[str, Any]:
    """The live dict."""
    return variable._var_metadata


def _guard(value: Any) -> Any:
    return value if is_variable(value) else value._pytree__state


def writable(values: Sequence[Any]) -> list[Any]:
    """Those that may be changed in the current trace."""
    trace = tracers.current_jax_trace()
    return [value for value in values if _guard(value)._trace_state.jax_trace == trace]


@contextlib.contextmanager
def lent(values: Sequence[Any]) -> Iterator[None]:
    """Lets the current trace change objects of the one around it."""
    guards = [(guard := _guard(value), guard._trace_state) for value in values]
    current = tracers.TraceState()
    for guard, _ in guards:
        object.__setattr__(guard, "_trace_state", current)
    try:
        yield
    finally:
        for guard, own in guards:
            object.__setattr__(guard, "_trace_state", own)


def put_back(variable: Any, value: Any, metadata: dict[str, Any] | None = None) -> None:
    object.__setattr__(variable, "_raw_value", value)
    if metadata is not None:
        object.__setattr__(variable, "_var_metadata", dict(metadata))


class Watchful(nnx.Module):
    """A module that is told before it is split or flattened, as it is on entering any transform."""

    def _before_flatten(self) -> None:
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
