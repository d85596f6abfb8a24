"""Runs an optimizer only if a predicate holds, with no buffers of its own for the updates.

Optax's interface wants updates on every step. A branch that returned zeros would have to write them all out, into
a second tree the size of the model. So the gradients' buffers carry the updates out of the conditional, and the
zeros are chosen afterwards:

    carried = inner(gradients) if pred else gradients  # In place, and no work at all unless pred.
    updates = where(pred, carried, 0)                  # XLA fuses this into the caller's `params + updates`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from statefx._state import conditionals


class Outcome(NamedTuple):
    updates: optax.Updates  # Zeros, if the optimizer did not run.
    state: optax.OptState
    unused: optax.Updates  # The gradients if it did not run, and zeros if it did.


def update_when(
    pred: jax.Array,
    update: Callable[[optax.Updates, optax.OptState], tuple[optax.Updates, optax.OptState]],
    gradients: optax.Updates,
    state: optax.OptState,
    *,
    strategy: str,
    rate: float,
    name: str,
) -> Outcome:
    """`update(gradients, state)` if `pred`. XLA copies `gradients` if anything else reads them afterwards."""
    update_types, state_types = jax.eval_shape(update, gradients, state)
    zeros, state = optax.tree.zeros_like(update_types), jax.tree.map(_widened_if_weak, state, state_types)
    can_carry = _fits(zeros, gradients)

    def run(carrier: optax.Updates, state: optax.OptState) -> tuple[optax.Updates, optax.OptState]:
        updates, new_state = update(gradients, state)
        return optax.tree.cast_like(updates, carrier), optax.tree.cast_like(new_state, state)

    carrier = gradients if can_carry else zeros
    carried, state = conditionals.when(pred, run, carrier, state, strategy=strategy, rate=rate, name=name)
    updates = optax.tree.where(pred, optax.tree.cast_like(carried, zeros), zeros)
    # Not `reset_if`: XLA would copy the buffers, since the caller reads the updates out of them later.
    unused = zeros_if(pred, carried if can_carry else gradients)
    return Outcome(updates, state, unused)


def zeros_if(pred: jax.Array, tree: optax.Updates) -> optax.Updates:
    return jax.tree.map(lambda x: jnp.where(pred, jnp.zeros_like(x), x), tree)


def _widened_if_weak(leaf: jax.Array, later: jax.ShapeDtypeStruct) -> jax.Array:
    """State that starts as a Python 0 takes the dtype that an update gives it, as it would with no wrapper."""
    first = jax.typeof(leaf)
    return jnp.asarray(leaf, later.dtype) if first.weak_type and first.dtype != later.dtype else leaf


def _fits(updates: optax.Updates, gradients: optax.Updates) -> bool:
    """Whether the gradients' buffers can hold the updates with no rounding."""
    if jax.tree.structure(updates) != jax.tree.structure(gradients):
        return False
    return all(
        update.shape == gradient.shape and jnp.can_cast(update.dtype, gradient.dtype)
        for update, gradient in zip(jax.tree.leaves(updates), jax.tree.leaves(gradients))
    )
