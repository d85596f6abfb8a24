"""`lax`'s control flow, in the forms that lowerings emit."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from statefx._hlo import deferred_slices

Values = list[jax.Array]


def switch(index: jax.Array, branches: Sequence[Callable[..., Values]], *operands: Any) -> Values:
    """`lax.switch`, marked as statefx's own, so that slices of weights may move into its branches."""
    with jax.named_scope(deferred_slices.OWN_SCOPE):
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
