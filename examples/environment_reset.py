"""Vectorised environments in which a step is cheap, and a new episode needs a new landscape."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from compare import compare

import statefx

ENVIRONMENTS, SIDE, EPISODE, STEPS = 256, 32, 100, 20


class World(NamedTuple):
    heights: jax.Array
    position: jax.Array
    age: jax.Array


def new_world(key: jax.Array) -> World:
    heights = jax.random.normal(key, (SIDE, SIDE))
    smooth = jnp.exp(-((jnp.arange(SIDE)[:, None] - jnp.arange(SIDE)) ** 2) / 8) / 5
    for _ in range(8):
        heights = jnp.tanh(2 * smooth @ heights @ smooth)
    return World(heights, jnp.zeros(2, int), jnp.int32(0))


def step(cond: Callable[..., Any], world: World, key: jax.Array) -> tuple[World, jax.Array]:
    move, fresh = jax.random.split(key)
    position = (world.position + jax.random.randint(move, (2,), -1, 2)) % SIDE
    world = World(world.heights, position, world.age + 1)
    reward = world.heights[position[0], position[1]]
    return cond(world.age >= EPISODE, lambda: new_world(fresh), lambda: world), reward


def rollout(cond: Callable[..., Any], worlds: World, keys: jax.Array) -> tuple[World, jax.Array]:
    return jax.lax.scan(jax.vmap(functools.partial(step, cond)), worlds, keys)


if __name__ == "__main__":
    keys = jax.random.split(jax.random.key(0), (STEPS + 1, ENVIRONMENTS))
    worlds = jax.jit(jax.vmap(new_world))(keys[0])._replace(age=jnp.arange(ENVIRONMENTS) % EPISODE)
    conds: dict[str, Any] = {
        "lax.cond": jax.lax.cond,
        "statefx.cond": functools.partial(statefx.cond, rate=1 / EPISODE),
    }
    compare({name: functools.partial(rollout, cond) for name, cond in conds.items()}, worlds, keys[1:])
