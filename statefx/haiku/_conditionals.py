"""`cond` and `switch` inside `hk.transform`."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.typing import ArrayLike

from statefx._state import arguments
from statefx._state.routing import route
from statefx.haiku._store import HaikuStore


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., Any],
    false_fun: Callable[..., Any],
    *operands: Any,
    operand: Any = arguments.NO_OPERAND,
    strategy: str = "auto",
    rate: float | None = None,
    name: str | None = None,
) -> Any:
    """`hk.cond`, whose branches may also create parameters and state.

    >>> import haiku as hk, jax, jax.numpy as jnp, statefx.haiku
    >>> def model(x):
    ...     return statefx.haiku.cond(x.sum() > 0, lambda x: hk.Linear(2)(x), lambda x: hk.Linear(2)(x), x)
    >>> list(hk.transform(model).init(jax.random.key(0), jnp.ones(2)))
    ['linear', 'linear_1']

    Modules are named and initialised as if the branches ran in order; one explicit name in two
    branches is one module. The keyword arguments, `vmap` and `grad` are as for `statefx.cond`.
    """
    store = HaikuStore("cond")
    if not callable(true_fun) and len(operands) == 2 and callable(false_fun) and callable(operands[1]):
        # hk.cond's older form: (pred, true_operand, true_fun, false_operand, false_fun).
        first, second, operands = false_fun, operands[1], (true_fun, operands[0])
        true_fun, false_fun = (lambda x, _: first(x)), (lambda _, x: second(x))
    call = arguments.for_cond(pred, true_fun, false_fun, strategy, rate, name)
    return route(call, arguments.operands(operands, operand), store)


def switch(
    index: ArrayLike,
    branches: Sequence[Callable[..., Any]],
    *operands: Any,
    strategy: str = "auto",
    rates: Sequence[float] | None = None,
    name: str | None = None,
) -> Any:
    """`hk.switch`, with all that `cond` adds to `hk.cond`."""
    store = HaikuStore("switch")
    return route(arguments.for_switch(index, branches, strategy, rates, name), operands, store)


def when(
    pred: ArrayLike,
    fun: Callable[..., Any],
    *operands: Any,
    strategy: str = "auto",
    rate: float | None = None,
    name: str | None = None,
) -> Any:
    """`statefx.when` with state."""
    store = HaikuStore("when")
    return route(arguments.for_when(pred, fun, strategy, rate, name), operands, store)
