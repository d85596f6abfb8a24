"""`cond` and `switch` over NNX objects."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.typing import ArrayLike

from statefx._state import arguments
from statefx._state.routing import route
from statefx.nnx._store import NnxStore


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., Any],
    false_fun: Callable[..., Any],
    *operands: Any,
    operand: Any = arguments.NO_OPERAND,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    strategy: str = "auto",
    rate: float | None = None,
    name: str | None = None,
) -> Any:
    """`nnx.cond`, whose branches may also change modules that they close over.

    >>> from flax import nnx
    >>> import jax.numpy as jnp, statefx.nnx
    >>> class Counter(nnx.Module):
    ...     def __init__(self):
    ...         self.count = nnx.Variable(jnp.int32(0))
    ...     def bump(self):
    ...         self.count[...] += 1
    ...     def __call__(self, x):
    ...         statefx.nnx.cond(x > 0, self.bump, lambda: None)
    >>> counter = Counter()
    >>> nnx.jit(Counter.__call__)(counter, 1.0)
    >>> int(counter.count[...])
    1

    A branch gets the objects themselves, so sharing always holds, and `graph` and `graph_updates`
    change nothing. It may assign to Variables and sow; any other change to a module is refused. The
    other keyword arguments, `vmap` and `grad` are as for `statefx.cond`.
    """
    call = arguments.for_cond(pred, true_fun, false_fun, strategy, rate, name)
    operands = arguments.operands(operands, operand)
    return route(call, operands, NnxStore(call, operands))


def switch(
    index: ArrayLike,
    branches: Sequence[Callable[..., Any]],
    *operands: Any,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    strategy: str = "auto",
    rates: Sequence[float] | None = None,
    name: str | None = None,
) -> Any:
    """`nnx.switch`, with all that `cond` adds to `nnx.cond`."""
    call = arguments.for_switch(index, branches, strategy, rates, name)
    return route(call, operands, NnxStore(call, operands))


def when(
    pred: ArrayLike,
    fun: Callable[..., Any],
    *operands: Any,
    strategy: str = "auto",
    rate: float | None = None,
    name: str | None = None,
) -> Any:
    """`statefx.when` with state."""
    call = arguments.for_when(pred, fun, strategy, rate, name)
    return route(call, operands, NnxStore(call, operands))
