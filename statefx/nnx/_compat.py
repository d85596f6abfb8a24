"""NNX's guard against changing an object from another trace, and its private fields."""

import collections
import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from flax import nnx
from flax.nnx import pytreelib, tracers, variablelib
from flax.typing import HashableMapping

KINDS = (nnx.Variable, nnx.Pytree, variablelib.HijaxVariable)
BOOKKEEPING = (pytreelib.PytreeState, HashableMapping)  # What every module holds beside its fields.


def is_variable(value: Any) -> bool:
    return issubclass(type(value), nnx.Variable)


def hijax_among(values: Sequence[Any]) -> list[Any]:
    return [x for x in values if issubclass(type(x), variablelib.HijaxVariable)]


def fields(node: Any) -> list[tuple[str, Any]]:
    return [item for item in vars(node).items() if not item[0].startswith("_pytree__")]


def inside(value: Any) -> dict[str, Any] | None:
    return vars(value) if issubclass(type(value), nnx.Pytree) else None


def raw_values(variables: Sequence[Any]) -> list[Any]:
    return list(map(operator.attrgetter("_raw_value"), variables))


def metadata(variables: Sequence[Any]) -> list[dict[str, Any]]:
    """The live dicts."""
    return list(map(operator.attrgetter("_var_metadata"), variables))


def put_back(variable: Any, value: Any) -> None:
    object.__setattr__(variable, "_raw_value", value)


def put_back_metadata(variable: Any, live: dict[str, Any]) -> None:
    object.__setattr__(variable, "_var_metadata", live)


class Writable:
    """Those of some objects that may be changed in the current trace."""

    def __init__(self, values: Sequence[Any]) -> None:
        trace = tracers.current_jax_trace()
        variables = [x for x in values if issubclass(type(x), nnx.Variable)]
        nodes = [x for x in values if issubclass(type(x), nnx.Pytree)]
        self.variables = [x for x in variables if x._trace_state._jax_trace == trace]
        self.nodes = [x for x in nodes if x._pytree__state._trace_state._jax_trace == trace]
        self._guards = [*self.variables, *(node._pytree__state for node in self.nodes)]

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Lets the trace of a branch change them."""
        own = list(map(operator.attrgetter("_trace_state"), self._guards))
        self._set(itertools.repeat(tracers.TraceState()))
        try:
            yield
        finally:
            self._set(own)

    def _set(self, states: Iterable[Any]) -> None:
        # Exhausts the map without a Python loop, which would be felt in a large model.
        collections.deque(map(object.__setattr__, self._guards, itertools.repeat("_trace_state"), states), 0)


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
