"""`cond`, `switch` and `when` for pure functions."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.typing import ArrayLike

from statefx._api import arguments
from statefx._state.purity import Pure
from statefx._state.router import route


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., Any],
    false_fun: Callable[..., Any],
    *operands: Any,
    operand: Any = arguments.NO_OPERAND,
    strategy: arguments.Strategy = "auto",
    rate: float | None = None,
    name: str | None = None,
) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`, under any JAX transform.

    >>> import jax, jax.numpy as jnp, statefx
    >>> def root(w, x):
    ...     return statefx.cond(x > 0, lambda: jnp.sqrt(w * x), lambda: x)
    >>> total = lambda w: jax.vmap(root, (None, 0))(w, jnp.array([4.0, -1.0])).sum()
    >>> float(jax.grad(total)(1.0))
    1.0

    Under `vmap`, a lane pays only for its own branch. Under `grad`, the taken branch is recomputed
    and the other adds nothing, not even a NaN.

    An array `pred` is a mask, whose axes lead each result. Both functions then run on the whole batch, in order, and
    the result is that of `jnp.where`. What they do to each lane by itself is done only for the lanes that need it:

    >>> flip = lambda x: jnp.flip(x, -1)
    >>> statefx.cond(jnp.array([True, False]), flip, lambda _: 0, jnp.array([[1, 2], [3, 4]])).tolist()
    [[2, 1], [0, 0]]

    A result that is computed from the operands' lanes must begin with the mask's axes. Any other may have size 1
    there, or be a scalar. Work is skipped inside `jit`, `checkpoint`, `scan` and `shard_map` too, and inside a function
    with a custom derivative if its rule also treats each lane by itself.

    Under `vmap`, a loop, a solver or an unknown primitive sees only lanes that take its branch, because a pass is
    padded with copies of such a lane. Each lane draws the random numbers that it would draw alone, which with `rbg`
    keys takes one draw after another. The automatic checks of `checkify` report only on lanes that take the branch,
    and make them run one after another. So does a kernel that `vmap` cannot batch, or one in a gradient that is summed
    over the lanes if they share one of its float operands. The gradient of a shared weight is summed over the passes in
    at least float32. It is held for each lane only if a nonlinear step, such as clipping, comes before the sum.

    The backward pass saves, and does not recompute, the results of callbacks, `while` loops, `rbg` keys and unknown
    primitives, since a second run might give others. It saves a few rows that are looked up in large state, so as not
    to keep the state. It also reuses the products of a costly, likely branch if no loop or inner `jit` lies between
    it and the forward pass; a low `rate` turns that off.

    In a `shard_map` over only some mesh axes, all devices run a branch that any of them takes, and mask its result. If
    the branch has a callback, a loop, a solver or a kernel, or the call lies in a `lax.cond` or a `lax.while_loop`,
    each device instead gets the operands whole along the other axes and goes its own way. A branch with one of those
    four is refused there if it also holds a `ppermute` or a `shard_map` of its own.

    The branches must be pure. If one writes Haiku or Flax state, or draws a key from them, use
    `statefx.haiku.cond`, `statefx.linen.cond` or `statefx.nnx.cond`.

    Args:
        pred: A scalar, or a mask. Numbers count as true unless zero.
        true_fun: Traced once, whatever `pred` is.
        false_fun: Likewise, and must return the same types.
        *operands: Pytrees passed to the branch. Python numbers in them become arrays.
        operand: A single operand, as `lax.cond` takes it.
        strategy: "cond" skips the branch not taken, "select" computes both, "auto" goes by cost. Under
            `vmap`, "gather" and "loop" say how to skip.
        rate: How often `pred` is true, from 0 to 1. It guides "auto" and never changes a result.
        name: Identifies the conditional in plans, reports and profiles.

    Returns:
        The result of the branch that is taken.

    Raises:
        TypeError: If `pred` is not a boolean or a number, or the branches return different structures or types.
        ValueError: If a branch changes Haiku or linen state, or "select" is forced on one with effects or a loop;
            if a result does not begin with the axes of a mask.
    """
    true_fun, false_fun, operands = arguments.modern_form(true_fun, false_fun, operands)
    call = arguments.for_cond(pred, true_fun, false_fun, strategy, rate, name)
    return route(call, arguments.operands(operands, operand), Pure())


def switch(
    index: ArrayLike,
    branches: Sequence[Callable[..., Any]],
    *operands: Any,
    operand: Any = arguments.NO_OPERAND,
    strategy: arguments.Strategy = "auto",
    rates: Sequence[float] | None = None,
    name: str | None = None,
) -> Any:
    """`branches[index](*operands)`, with `index` clamped into range as by `lax.switch`.

    >>> import jax.numpy as jnp, statefx
    >>> float(statefx.switch(1, [jnp.sin, jnp.square, jnp.abs], -3.0))
    9.0

    Under `vmap` and `grad` it behaves as `cond` does. For many branches that differ only in their weights, use
    `dispatch`, which compiles one.

    Args:
        index: An integer, or an array of lanes as for `cond`.
        branches: Pure functions that return the same types. Each is traced once.
        *operands: Pytrees passed to the branch. Python numbers in them become arrays.
        operand: A single operand, as `lax.switch` takes it.
        strategy: As for `cond`.
        rates: Each branch's share of the calls, adding up to 1. They guide "auto" and never change a result.
        name: Identifies the conditional in plans, reports and profiles.

    Returns:
        The result of the branch that is taken.

    Raises:
        TypeError: If `index` is not an integer, or the branches return different structures or types.
        ValueError: If `branches` is empty, `rates` does not fit it, or as for `cond`.
    """
    call = arguments.for_switch(index, branches, strategy, rates, name)
    return route(call, arguments.operands(operands, operand), Pure())


def when(
    pred: ArrayLike,
    fun: Callable[..., Any],
    *operands: Any,
    strategy: arguments.Strategy = "auto",
    rate: float | None = None,
    name: str | None = None,
) -> Any:
    """An `if` with no `else`: `fun(*operands)` if `pred`, and otherwise the operands.

    >>> import jax.numpy as jnp, statefx
    >>> target, online = jnp.zeros(2), jnp.ones(2)
    >>> [statefx.when(step % 2 == 0, lambda _: online, target).tolist() for step in (1, 2)]
    [[0.0, 0.0], [1.0, 1.0]]

    Pass as operands what `fun` replaces, and close over what it only reads. Under `vmap` and `grad`
    it is `cond`: only the lanes whose `pred` is true run `fun`, and the others pass their gradient through.

    Args:
        pred: A scalar, or a mask. Numbers count as true unless zero.
        fun: A pure function that returns new operands of the same types. It is traced once, whatever `pred` is.
        *operands: Pytrees passed to `fun`.
        strategy: As for `cond`.
        rate: How often `pred` is true, from 0 to 1. It guides "auto" and never changes a result.
        name: Identifies the conditional in plans, reports and profiles.

    Returns:
        The result of `fun`, or else the operands (one as itself, several as a tuple, none as None).

    Raises:
        TypeError: If `fun` returns another structure or type than the operands'.
        ValueError: If `fun` changes Haiku or linen state. Their adapters have a `when` for that.
    """
    return route(arguments.for_when(pred, fun, strategy, rate, name), operands, Pure())
