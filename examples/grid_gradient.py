"""The gradient of a grid simulation in which each cell has six conditionals, four of them for the boundary.

`lax.scan` keeps values from every step for the backward pass. `statefx.scan` keeps a fixed number of grids.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from compare import compare

import statefx

SIDE = 128


def cell(
    cond: Callable[..., Any], rate: jax.Array, i: jax.Array, j: jax.Array, u: jax.Array, *around: jax.Array
) -> Any:
    walls = i == 0, i == SIDE - 1, j == 0, j == SIDE - 1
    # A wall radiates; elsewhere heat flows from the neighbour.
    flow = sum(
        cond(wall, lambda u, _: -0.1 * u * u, lambda u, v: rate * (v - u), u, v) for wall, v in zip(walls, around)
    )
    u = cond(u + flow > 0.6, lambda u: 0.6 + jnp.tanh(u - 0.6), lambda u: u, u + flow)
    return cond(u < 0.4, lambda u: u + 0.01 * (0.4 - u) ** 2, lambda u: u, u)


def gradient(
    cond: Callable[..., Any],
    steps: int,
    wrap: Callable[..., Any] = lambda step: step,
    scan: Callable[..., Any] = jax.lax.scan,
) -> Callable[..., Any]:
    def loss(rate: jax.Array, grid: jax.Array) -> jax.Array:
        def step(u: jax.Array, _: None) -> tuple[jax.Array, None]:
            around = [jnp.roll(u, shift, axis) for axis in (0, 1) for shift in (1, -1)]
            return jax.vmap(jax.vmap(functools.partial(cell, cond, rate)))(*jnp.indices(u.shape), u, *around), None

        return scan(wrap(step), grid, length=steps)[0].mean()

    return jax.grad(loss, (0, 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoints", type=int, default=90, help="how many grids statefx.scan keeps")
    flags = parser.parse_args()
    steps, scan = flags.steps, functools.partial(statefx.scan, checkpoints=flags.checkpoints)
    forms = {
        "lax.cond": gradient(jax.lax.cond, steps),
        "statefx.cond": gradient(statefx.cond, steps),
        "lax.cond, step checkpointed": gradient(jax.lax.cond, steps, jax.checkpoint),
        "statefx.cond, step checkpointed": gradient(statefx.cond, steps, jax.checkpoint),
        "statefx.cond in statefx.scan": gradient(statefx.cond, steps, scan=scan),
    }
    compare(forms, jnp.float32(0.2), jax.random.uniform(jax.random.key(0), (SIDE, SIDE)))
