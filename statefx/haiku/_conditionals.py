"""`cond` and `switch` inside `hk.transform`."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.typing import ArrayLike

from statefx._api import arguments
from statefx._api.arguments import Strategy
from statefx._state.router import route
from statefx.haiku._store import HaikuStore


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., Any],
    false_fun: Callable[..., Any],
    *operands: Any,
    operand: Any = arguments.NO_OPERAND,
    strategy: Strategy = "auto",
    rate: float | None = None,
    name: str | None = None,
) -> Any:
    """`hk.cond`, whose branches may also create parameters and state.

    >>> import haiku as hk, jax, jax.numpy as jnp, statefx.haiku
    >>> def model(x):
    ...     return statefx.haiku.cond(x.sum() > 0, lambda x: hk.Linear(2)(x), lambda x: hk.Linear(2)(x), x)
    >>> list(hk.transform(model).init(jax.random.key(0), jnp.ones(2)))
    ['linear', 'linear_1']

    Modules are named and initialised as if the branches ran in order; one explicit name in two branches is one module.

    Under `vmap` and `grad` it is `statefx.cond`. With a batched predicate, what a branch writes needs a batch axis.

    Args:
        pred: A scalar, where numbers count as true unless zero. Or a mask as for `statefx.cond`: then all functions
            run, and write their state, whichever lanes are live.
        true_fun: Called with the operands. It is traced once, whatever `pred` is.
        false_fun: Likewise, and must return the same types.
        *operands: Pytrees.
        operand: A single operand, as `lax.cond` takes it.
        strategy: As for `statefx.cond`.
        rate: How often `pred` is true, from 0 to 1. It guides "auto" and never changes a result.
        name: Identifies the conditional in plans, reports and profiles.

    Returns:
        The result of the branch that is taken.

    Raises:
        TypeError: If the branches give the output, or some state, different structures or types.
        ValueError: Outside a transform, or if only some branches set state that has no value yet.
    """
    store = HaikuStore("cond")
    true_fun, false_fun, operands = arguments.modern_form(true_fun, false_fun, operands)
    call = arguments.for_cond(pred, true_fun, false_fun, strategy, rate, name)
    return route(call, arguments.operands(operands, operand, ValueError), store)


def switch(
    index: ArrayLike,
    branches: Sequence[Callable[..., Any]],
    *operands: Any,
    strategy: Strategy = "auto",
    rates: Sequence[float] | None = None,
    name: str | None = None,
) -> Any:
    """`hk.switch`, whose branches may also create parameters and state.

    >>> import haiku as hk, jax, jax.numpy as jnp, statefx.haiku
    >>> def model(i, x):
    ...     return statefx.haiku.switch(i, [lambda x: hk.Linear(2)(x) for _ in range(3)], x)
    >>> list(hk.transform(model).init(jax.random.key(0), 0, jnp.ones(2)))
    ['linear', 'linear_1', 'linear_2']

    All that `cond` says holds here, under `vmap` and `grad` too. Init refuses a function that is listed several
    times and builds an unnamed layer.

    Args:
        index: An integer, clamped into range, or an array of them as for a mask in `cond`.
        branches: Called with the operands. Each function is traced once, and all must return the same types.
        *operands: Pytrees.
        strategy: As for `statefx.cond`.
        rates: Each branch's share of the calls. They add up to 1.
        name: Identifies the conditional in plans, reports and profiles.

    Returns:
        The result of the branch that is taken.

    Raises:
        TypeError: If the branches give the output, or some state, different structures or types.
        ValueError: Outside a transform, or if only some branches set state that has no value yet.
    """
    store = HaikuStore("switch")
    return route(arguments.for_switch(index, branches, strategy, rates, name), operands, store)


def when(
    pred: ArrayLike,
    fun: Callable[..., Any],
    *operands: Any,
    strategy: Strategy = "auto",
    rate: float | None = None,
    name: str | None = None,
) -> Any:
    """An `if` with no `else`, whose body may change state and create parameters.

    >>> import haiku as hk, jax.numpy as jnp, statefx.haiku
    >>> def model(x):
    ...     statefx.haiku.when(x > 0, lambda: hk.set_state("n", hk.get_state("n", (), init=jnp.zeros) + 1))
    >>> [int(hk.transform_with_state(model).apply({}, {}, None, x)[1]["~"]["n"]) for x in (1.0, -1.0)]
    [1, 0]

    All that `cond` says holds here, under `vmap` and `grad` too.

    Args:
        pred: A scalar, where numbers count as true unless zero. Or a mask as for `statefx.cond`: then all functions
            run, and write their state, whichever lanes are live.
        fun: Called with the operands. It returns new operands of the same types, or None if it only changes state.
        *operands: Pytrees.
        strategy: As for `statefx.cond`.
        rate: How often `pred` is true, from 0 to 1. It guides "auto" and never changes a result.
        name: Identifies the conditional in plans, reports and profiles.

    Returns:
        None if `fun` returns None or there are no operands. Otherwise its result, or the operands (one as itself,
        several as a tuple).

    Raises:
        TypeError: If `fun` changes the structure or type of an operand or of state.
        ValueError: Outside a transform, or if `fun` sets state that has no value yet.
    """
    store = HaikuStore("when")
    return route(arguments.for_when(pred, fun, strategy, rate, name), operands, store)
