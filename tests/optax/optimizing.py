"""What the tests of the Optax wrappers share."""

import jax
import jax.numpy as jnp
import optax
from helpers import normal


def tree(seed, dtype=jnp.float32):
    return {"w": normal(seed, 4, 3).astype(dtype), "b": normal(seed + 99, 3).astype(dtype)}


def history(optimizer, gradients, dtype=jnp.float32, **extra):
    """The updates and the state after each gradient."""
    params = tree(0, dtype)
    state, update, seen = optimizer.init(params), jax.jit(optimizer.update), []
    for gradient in gradients:
        updates, state = update(gradient, state, params, **extra)
        params = optax.apply_updates(params, updates)
        seen.append((updates, state))
    return seen


def training_step(optimizer):
    def step(params, state, gradients):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def loud(calls):
    """An optimizer that changes nothing, and adds to `calls` each time it runs."""
    return optax.stateless(lambda updates, _: jax.debug.callback(lambda: calls.append(1)) or updates)
