"""What recomputing costs a branch that is always taken, and what it saves in a long scan.

The grid is that of `examples/grid_gradient.py`. statefx saves only the conditionals' operands and predicates there.
"""

import functools
from collections.abc import Iterator
from typing import Any

import grid_gradient
import jax
import jax.numpy as jnp
from common import Row, mebibytes, ratio_row, where
from compare import race
from lanes import inputs, network

import statefx

TITLE = "Gradients"


def rows(_: Any) -> Iterator[Row]:
    weights, x = inputs()

    def loss(cond: Any, weights: Any, x: jax.Array, pred: jax.Array) -> jax.Array:
        return (cond(pred, functools.partial(network, weights), lambda x: x, x) ** 2).sum()

    conds: dict[str, Any] = {"statefx": statefx.cond, "lax.cond": jax.lax.cond, "jnp.where": where}
    grads = {name: jax.jit(jax.grad(functools.partial(loss, cond), (0, 1))) for name, cond in conds.items()}
    times = race({name: functools.partial(grad, weights, x, jnp.bool_(True)) for name, grad in grads.items()}, 3)
    yield ratio_row("Gradient of a costly branch that is always taken", times, "lax.cond")

    def temp_bytes(cond: Any, *wrap: Any) -> float:
        lowered = jax.jit(grid_gradient.gradient(cond, 4000, *wrap)).lower(0.2, jnp.ones((grid_gradient.SIDE,) * 2))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    memory = {name: temp_bytes(cond) for name, cond in conds.items()}
    memory["statefx, the step checkpointed"] = temp_bytes(statefx.cond, jax.checkpoint)
    case = "Temporary memory for the gradient of 4,000 steps of a 128x128 grid"
    yield ratio_row(case, memory, "lax.cond", mebibytes)
