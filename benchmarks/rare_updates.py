"""A training step with a `when` that reads all the weights and does not fire, over the same step without it.

The model is a four-layer perceptron of 4M parameters, trained by clipped AdamW on 1,024 rows, with donated state.
Before the update of the weights, any conditional that reads them makes XLA copy them once, which the smaller batch
shows. `jnp.where` computes the rare update on every step, and keeps it or not.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from common import Row, race_steps, ratio_row, stepper, where

import statefx

TITLE = "Rare updates"
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
NEVER = 2**30  # A period that the benchmark does not reach.


def loss(params: Any, x: jax.Array) -> jax.Array:
    return jnp.mean(functools.reduce(lambda x, w: jnp.tanh(x @ w), params, x) ** 2)


def average(params: Any, x: jax.Array, old: Any) -> Any:
    return optax.incremental_update(params, old, 0.01)


def sync(params: Any, x: jax.Array, old: Any) -> Any:
    return params


def evaluate(params: Any, x: jax.Array, old: jax.Array) -> jax.Array:
    return loss(params, -x)


def step(when: Callable[..., Any], update: Callable[..., Any], order: str, state: Any, x: jax.Array) -> Any:
    params, optimizer_state, side, i = state
    if order == "before":
        side = when(i % NEVER == 0, functools.partial(update, params, x), side)
    value, grads = jax.value_and_grad(loss)(params, x)
    updates, optimizer_state = OPTIMIZER.update(grads, optimizer_state, params)
    params = optax.apply_updates(params, updates)
    if order == "after":
        side = when(i % NEVER == 0, functools.partial(update, params, x), side)
    return (params, optimizer_state, side, i + 1), value


def rows(_: Any) -> Iterator[Row]:
    params = list(jax.random.normal(jax.random.key(0), (4, 1024, 1024)) / 32)
    x = jax.random.normal(jax.random.key(1), (1024, 1024))
    forms: dict[str, Callable[..., Any]] = {
        "statefx": statefx.when,
        "no `when`": lambda pred, fun, side: side,
        "lax.cond": lambda pred, fun, side: jax.lax.cond(pred, fun, lambda side: side, side),
        "jnp.where": lambda pred, fun, side: where(pred, fun, lambda side: side, side),
    }

    def row(case: str, update: Callable[..., Any], side: Any, order: str, x: jax.Array) -> Row:
        state = params, OPTIMIZER.init(params), side, jnp.int32(1)
        runs = {name: stepper(functools.partial(step, when, update, order), state, x) for name, when in forms.items()}
        return ratio_row(f"{case}, {order} the update", race_steps(runs, 1, "no `when`", 4), "no `when`")

    for order in "after", "before":
        yield row("An average", average, params, order, x)
        yield row("A target sync", sync, params, order, x)
        yield row("An evaluation", evaluate, jnp.zeros(()), order, x)
        yield row("An average with 256 rows", average, params, order, x[:256])
