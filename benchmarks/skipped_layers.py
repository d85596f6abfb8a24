"""A `statefx.scan` over 12 stacked 1536x1536 layers, of which a predicate lets only the first few run.

The form by hand is a loop that stops after the last layer that runs. For the gradient, of the input, it is a `scan`
over indices that slices the weights inside `lax.cond`. The column "lax.cond" is the same step in `lax.scan`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from common import Row, race, ratio_row
from jax import lax

import statefx

TITLE = "Skipped layers"
LAYERS, WIDTH = 12, 1536


def layer(x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.tanh(x @ w)


def scanned(scan: Any, cond: Any, weights: jax.Array, x: jax.Array, depth: jax.Array) -> jax.Array:
    def step(x: jax.Array, at: Any) -> tuple[jax.Array, None]:
        return cond(at[0] < depth, lambda: layer(x, at[1]), lambda: x), None

    return scan(step, x, (jnp.arange(LAYERS), weights))[0]


def stopping(weights: jax.Array, x: jax.Array, depth: jax.Array) -> jax.Array:
    return lax.fori_loop(0, depth, lambda i, x: layer(x, weights[i]), x)


def slicing_inside(weights: jax.Array, x: jax.Array, depth: jax.Array) -> jax.Array:
    @jax.checkpoint  # Or the scan would save a matrix for every layer.
    def step(x: jax.Array, i: jax.Array) -> tuple[jax.Array, None]:
        return lax.cond(i < depth, lambda: layer(x, weights[i]), lambda: x), None

    return lax.scan(step, x, jnp.arange(LAYERS))[0]


def gradient(fun: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return jax.grad(lambda *args: (fun(*args) ** 2).sum(), 1)


def rows(_: Any) -> Iterator[Row]:
    weights = jax.random.normal(jax.random.key(0), (LAYERS, WIDTH, WIDTH)) / 40
    x = jax.random.normal(jax.random.key(1), (4, WIDTH))
    forms = {
        "statefx": functools.partial(scanned, statefx.scan, statefx.cond),
        "lax.cond": functools.partial(scanned, lax.scan, lax.cond),
    }
    cases = {
        "Forward": forms | {"by hand": stopping},
        "Gradient": {name: gradient(form) for name, form in (forms | {"by hand": slicing_inside}).items()},
    }
    for label, funs in cases.items():
        jitted = {name: jax.jit(fun) for name, fun in funs.items()}
        for depth in 2, LAYERS:
            times = race({name: functools.partial(fun, weights, x, depth) for name, fun in jitted.items()}, 1.5)
            yield ratio_row(f"{label}, {depth} of {LAYERS} layers run", times, "by hand")
