"""`cond` and `switch` inside a linen module."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import numpy as np
from flax.core.scope import CollectionFilter, PRNGSequenceFilter
from jax.typing import ArrayLike

from statefx._api import arguments
from statefx._api.arguments import Strategy
from statefx._state.call import Call, unchanged
from statefx._state.router import route
from statefx.linen import _compat as linen_private
from statefx.linen._store import LinenStore


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., Any],
    false_fun: Callable[..., Any],
    mdl: nn.Module,
    *operands: Any,
    variables: CollectionFilter = True,
    rngs: PRNGSequenceFilter = True,
    strategy: Strategy = "auto",
    rate: float | None = None,
    name: str | None = None,
) -> Any:
    """`nn.cond`, whose branches may also create variables and use modules that they close over.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, statefx.linen
    >>> class Model(nn.Module):
    ...     @nn.compact
    ...     def __call__(self, x):
    ...         return statefx.linen.cond(x.sum() > 0, lambda m, x: nn.Dense(2)(x), lambda m, x: x, self, x)
    >>> list(Model().init(jax.random.key(0), -jnp.ones(2))["params"])
    ['Dense_0']

    Modules are named and initialised as if the branches ran in order; one explicit name in two branches is one module.

    Under `vmap` and `grad` it is `statefx.cond`. With a batched predicate, what a branch writes needs a batch axis.

    Args:
        pred: A scalar, where numbers count as true unless zero. Or a mask as for `statefx.cond`: then all functions
            run, and write their state, whichever lanes are live.
        true_fun: Called with `mdl` and the operands. It is traced once, whatever `pred` is.
        false_fun: Likewise, and must return the same types.
        mdl: A bound module, usually `self`.
        *operands: Pytrees.
        variables: The collections that a function sees through `mdl`.
        rngs: The streams that it sees through `mdl`.
        strategy: As for `statefx.cond`.
        rate: How often `pred` is true, from 0 to 1. It guides "auto" and never changes a result.
        name: Identifies the conditional in plans, reports and profiles.

    Returns:
        The result of the branch that is taken.

    Raises:
        TypeError: If the branches give the output, or some state, different structures or types.
        ValueError: If `mdl` is not bound, or if only some branches put a variable that has no value yet.
    """
    check_module(mdl, "cond")
    return _route(arguments.for_cond(pred, true_fun, false_fun, strategy, rate, name), mdl, operands, variables, rngs)


def switch(
    index: ArrayLike,
    branches: Sequence[Callable[..., Any]],
    mdl: nn.Module,
    *operands: Any,
    variables: CollectionFilter = True,
    rngs: PRNGSequenceFilter = True,
    strategy: Strategy = "auto",
    rates: Sequence[float] | None = None,
    name: str | None = None,
) -> Any:
    """`nn.switch`, whose branches may also create variables and use modules that they close over.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, statefx.linen
    >>> class Model(nn.Module):
    ...     @nn.compact
    ...     def __call__(self, i, x):
    ...         return statefx.linen.switch(i, [lambda m, x: nn.Dense(2)(x) for _ in range(3)], self, x)
    >>> list(Model().init(jax.random.key(0), 0, jnp.ones(2))["params"])
    ['Dense_0', 'Dense_1', 'Dense_2']

    All that `cond` says holds here, under `vmap` and `grad` too. Init refuses a function that is listed several
    times and builds an unnamed layer.

    Args:
        index: An integer, clamped into range, or an array of them as for a mask in `cond`.
        branches: Called with `mdl` and the operands. Each function is traced once, and all must return the same types.
        mdl: A bound module, usually `self`.
        *operands: Pytrees.
        variables: The collections that a function sees through `mdl`.
        rngs: The streams that it sees through `mdl`.
        strategy: As for `statefx.cond`.
        rates: Each branch's share of the calls. They add up to 1.
        name: Identifies the conditional in plans, reports and profiles.

    Returns:
        The result of the branch that is taken.

    Raises:
        TypeError: If the branches give the output, or some state, different structures or types.
        ValueError: If `mdl` is not bound, or if only some branches put a variable that has no value yet.
    """
    check_module(mdl, "switch")
    return _route(arguments.for_switch(index, branches, strategy, rates, name), mdl, operands, variables, rngs)


def when(
    pred: ArrayLike,
    fun: Callable[..., Any],
    mdl: nn.Module,
    *operands: Any,
    variables: CollectionFilter = True,
    rngs: PRNGSequenceFilter = True,
    strategy: Strategy = "auto",
    rate: float | None = None,
    name: str | None = None,
) -> Any:
    """An `if` with no `else`, whose body may change and create variables.

    >>> import flax.linen as nn, jax.numpy as jnp, statefx.linen
    >>> class Model(nn.Module):
    ...     @nn.compact
    ...     def __call__(self, x):
    ...         def count(m):
    ...             m.variable("stats", "n", jnp.zeros, ()).value += 1
    ...         statefx.linen.when(x > 0, count, self)
    >>> [int(Model().apply({}, x, mutable="stats")[1]["stats"]["n"]) for x in (1.0, -1.0)]
    [1, 0]

    All that `cond` says holds here, under `vmap` and `grad` too.

    Args:
        pred: A scalar, where numbers count as true unless zero. Or a mask as for `statefx.cond`: then all functions
            run, and write their state, whichever lanes are live.
        fun: Called with `mdl` and the operands. It returns new operands of the same types, or None if it
            only changes state.
        mdl: A bound module, usually `self`.
        *operands: Pytrees.
        variables: The collections that a function sees through `mdl`.
        rngs: The streams that it sees through `mdl`.
        strategy: As for `statefx.cond`.
        rate: How often `pred` is true, from 0 to 1. It guides "auto" and never changes a result.
        name: Identifies the conditional in plans, reports and profiles.

    Returns:
        None if `fun` returns None or there are no operands. Otherwise its result, or the operands (one as itself,
        several as a tuple).

    Raises:
        TypeError: If `fun` changes the structure or type of an operand or of state.
        ValueError: If `mdl` is not bound, or if `fun` puts a variable that has no value yet.
    """
    check_module(mdl, "when")
    return _route(arguments.for_when(pred, fun, strategy, rate, name), mdl, operands, variables, rngs)


def check_module(mdl: object, function: str) -> None:
    if not isinstance(mdl, nn.Module) or mdl.scope is None:
        given = "an unbound module" if isinstance(mdl, nn.Module) else f"a value of type {type(mdl).__name__}"
        raise ValueError(
            f"statefx.linen.{function} needs a module that is bound by init or apply, usually `self`, after the "
            f"functions, but got {given}. Outside a module, call statefx.{function}."
        )


def _route(
    call: Call, mdl: nn.Module, operands: tuple[Any, ...], variables: CollectionFilter, rngs: PRNGSequenceFilter
) -> Any:
    linen_private.set_up(mdl)
    store = LinenStore(mdl, call.funs, operands, children=np.ndim(call.index) > 0)

    def bound(fun: Callable[..., Any]) -> Callable[..., Any]:
        if fun is unchanged:
            return fun
        return functools.partial(linen_private.as_method(fun, linen_private.Filters(variables, variables, rngs)), mdl)

    return route(dataclasses.replace(call, funs=list(map(bound, call.funs))), operands, store)
