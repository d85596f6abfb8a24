"""`cond` and `switch` over NNX objects."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.typing import ArrayLike

from statefx._api import arguments
from statefx._api.arguments import Strategy
from statefx._state.call import Call
from statefx._state.router import route
from statefx.nnx._store import NnxStore


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., Any],
    false_fun: Callable[..., Any],
    *operands: Any,
    operand: Any = arguments.NO_OPERAND,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    strategy: Strategy = "auto",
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

    A branch gets the objects themselves. It may assign to Variables and data attributes, and sow. An object that all
    branches return comes out as itself; where they return different ones, the result is a copy.

    Under `vmap` and `grad` it is `statefx.cond`. With a batched predicate, what a branch writes needs a batch axis.

    Args:
        pred: A scalar, where numbers count as true unless zero. Or a mask as for `statefx.cond`: then all functions
            run, and write their state, whichever lanes are live.
        true_fun: Called with the operands. It is traced once, whatever `pred` is.
        false_fun: Likewise, and must return the same types.
        *operands: Pytrees, modules and Variables.
        operand: A single operand, as `lax.cond` takes it.
        graph: Changes nothing, since sharing always holds.
        graph_updates: Likewise.
        strategy: As for `statefx.cond`.
        rate: How often `pred` is true, from 0 to 1. It guides "auto" and never changes a result.
        name: Identifies the conditional in plans, reports and profiles.

    Returns:
        The result of the branch that is taken.

    Raises:
        TypeError: If the branches give the output, or some state, different structures or types.
        ValueError: If a branch changes the structure, static attributes or metadata of a module.
    """
    call = arguments.for_cond(pred, true_fun, false_fun, strategy, rate, name)
    operands = arguments.operands(operands, operand)
    return _route(call, operands)


def switch(
    index: ArrayLike,
    branches: Sequence[Callable[..., Any]],
    *operands: Any,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    strategy: Strategy = "auto",
    rates: Sequence[float] | None = None,
    name: str | None = None,
) -> Any:
    """`nnx.switch`, whose branches may also change modules that they close over.

    >>> from flax import nnx
    >>> import jax.numpy as jnp, statefx.nnx
    >>> experts = [nnx.Linear(2, 3, rngs=nnx.Rngs(i)) for i in range(3)]
    >>> statefx.nnx.switch(jnp.int32(1), experts, jnp.ones(2)).shape
    (3,)

    All that `cond` says holds here, under `vmap` and `grad` too.

    Args:
        index: An integer, clamped into range, or an array of them as for a mask in `cond`.
        branches: Called with the operands. Each function is traced once, and all must return the same types.
        *operands: Pytrees, modules and Variables.
        graph: Changes nothing, since sharing always holds.
        graph_updates: Likewise.
        strategy: As for `statefx.cond`.
        rates: Each branch's share of the calls. They add up to 1.
        name: Identifies the conditional in plans, reports and profiles.

    Returns:
        The result of the branch that is taken.

    Raises:
        TypeError: If the branches give the output, or some state, different structures or types.
        ValueError: If a branch changes the structure, static attributes or metadata of a module.
    """
    call = arguments.for_switch(index, branches, strategy, rates, name)
    return _route(call, operands)


def when(
    pred: ArrayLike,
    fun: Callable[..., Any],
    *operands: Any,
    strategy: Strategy = "auto",
    rate: float | None = None,
    name: str | None = None,
) -> Any:
    """An `if` with no `else`, whose body may change modules.

    >>> from flax import nnx
    >>> import jax.numpy as jnp, statefx.nnx
    >>> online, target = nnx.Param(jnp.ones(())), nnx.Param(jnp.zeros(()))
    >>> for step in 1, 2:
    ...     statefx.nnx.when(step % 2 == 0, lambda old, new: old.set_value(new[...]), target, online)
    ...     print(target[...])
    0.0
    1.0

    All that `cond` says holds here, under `vmap` and `grad` too.

    Args:
        pred: A scalar, where numbers count as true unless zero. Or a mask as for `statefx.cond`: then all functions
            run, and write their state, whichever lanes are live.
        fun: Called with the operands. It returns new operands of the same types, or None if it only changes state.
        *operands: Pytrees, modules and Variables.
        strategy: As for `statefx.cond`.
        rate: How often `pred` is true, from 0 to 1. It guides "auto" and never changes a result.
        name: Identifies the conditional in plans, reports and profiles.

    Returns:
        None if `fun` returns None or there are no operands. Otherwise its result, or the operands (one as itself,
        several as a tuple).

    Raises:
        TypeError: If `fun` changes the structure or type of an operand or of state.
        ValueError: If `fun` changes the structure, static attributes or metadata of a module.
    """
    call = arguments.for_when(pred, fun, strategy, rate, name)
    return _route(call, operands)


def _route(call: Call, operands: tuple[Any, ...]) -> Any:
    """The store finds the modules that the operands and the functions lead to, and `route` does the rest."""
    roots = {f"operands[{i}]": x for i, x in enumerate(operands)} | dict(zip(call.labels, call.funs))
    return route(call, operands, NnxStore(roots))
