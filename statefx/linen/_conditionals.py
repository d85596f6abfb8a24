"""`cond` and `switch` inside a linen module."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
from jax.typing import ArrayLike

from statefx._state import arguments
from statefx._state.routing import route
from statefx.linen import _modules as modules
from statefx.linen._store import LinenStore


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., Any],
    false_fun: Callable[..., Any],
    mdl: nn.Module,
    *operands: Any,
    variables: Any = True,
    rngs: Any = True,
    strategy: str = "auto",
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

    Each branch is called as `branch(mdl, *operands)`, and through `mdl` sees only the collections in
    `variables` and the streams in `rngs`. Modules are named and initialised as if the branches ran
    in order; one explicit name in two branches is one module. The other keyword arguments, `vmap` and
    `grad` are as for `statefx.cond`.
    """
    _check_module(mdl, "cond")
    return _route(arguments.for_cond(pred, true_fun, false_fun, strategy, rate, name), mdl, operands, variables, rngs)


def switch(
    index: ArrayLike,
    branches: Sequence[Callable[..., Any]],
    mdl: nn.Module,
    *operands: Any,
    variables: Any = True,
    rngs: Any = True,
    strategy: str = "auto",
    rates: Sequence[float] | None = None,
    name: str | None = None,
) -> Any:
    """`nn.switch`, with all that `cond` adds to `nn.cond`."""
    _check_module(mdl, "switch")
    return _route(arguments.for_switch(index, branches, strategy, rates, name), mdl, operands, variables, rngs)


def when(
    pred: ArrayLike,
    fun: Callable[..., Any],
    mdl: nn.Module,
    *operands: Any,
    variables: Any = True,
    rngs: Any = True,
    strategy: str = "auto",
    rate: float | None = None,
    name: str | None = None,
) -> Any:
    """`statefx.when` with state."""
    _check_module(mdl, "when")
    return _route(arguments.for_when(pred, fun, strategy, rate, name), mdl, operands, variables, rngs)


def _check_module(mdl: Any, function: str) -> None:
    if not isinstance(mdl, nn.Module) or mdl.scope is None:
        given = "an unbound module" if isinstance(mdl, nn.Module) else f"a value of type {type(mdl).__name__}"
        raise ValueError(
            f"statefx.linen.{function} needs a module that is bound by init or apply, usually `self`, after the "
            f"branches, but got {given}. Outside a module, call statefx.{function}."
        )


def _route(call: arguments.Call, mdl: nn.Module, operands: tuple[Any, ...], variables: Any, rngs: Any) -> Any:
    modules.set_up(mdl)
    store = LinenStore(mdl, call.funs, operands)

    def bound(fun: Callable[..., Any]) -> Callable[..., Any]:
        if fun is arguments.unchanged:
            return fun
        if variables is True and rngs is True:
            return functools.partial(modules.as_method(fun), mdl)
        return functools.partial(modules.filtered(fun, variables, rngs), mdl)

    call = dataclasses.replace(call, funs=list(map(bound, call.funs)))
    return route(call, operands, store)
