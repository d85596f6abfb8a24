"""`lax`'s control flow, in the forms that lowerings emit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Values = list[jax.Array]


def switch(index: jax.Array, branches: Sequence[Callable[..., Values]], *operands: Any) -> Values:
    """`lax.switch`, whose index may be a boolean."""
    if index.dtype == bool:
        return lax.cond(index, branches[1], branches[0], *operands)
    return lax.switch(index, branches, *operands)


def when(pred: jax.Array, update: Callable[[Values], Values], values: Values) -> Values:
    """Updates `values` in place if `pred`. The no-op comes first, which every XLA keeps free."""
    return switch(pred, [lambda xs: xs, update], values)


def repeat(count: Any, step: Callable[[jax.Array, Values], Values], values: Values) -> Values:
    """`lax.fori_loop`, but never a scan: `jax_core.scan` says why."""
    one_trip = lambda carry: (carry[0] + 1, step(*carry))
    return lax.while_loop(lambda carry: carry[0] < count, one_trip, (jnp.int32(0), values))[1]


def repeat_up_to(
    most: int, count: jax.Array, step: Callable[[jax.Array, Values], Values], values: Values, *, is_short: bool = False
) -> Values:
    """`repeat` as a loop of known length, whose trips past `count` do nothing. A GPU runs it with no wait.

    A step that `is_short` may be a single kernel.
    """
    trip = lambda i, values: when(after_kernels(i < count, 2 * is_short), functools.partial(step, i), values)
    return repeat(most, trip, values) if most > 1 else trip(jnp.int32(0), values) if most else values


def after_kernels(index: jax.Array, kernels: int) -> jax.Array:
    """`index`, by way of so many kernels. XLA leaves a short run of them out of a CUDA graph, and waits instead."""
    for _ in range(kernels + kernels % 2):
        index = lax.optimization_barrier(~index)
    return index
