"""Jumanji environments in their `AutoResetWrapper`, 256 at a time. Needs `pip install jumanji dm-tree`.

statefx is `statefx.rewrite` around a rollout of 20 steps with random legal actions.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jumanji
import packages
from common import Row
from jumanji.wrappers import AutoResetWrapper

TITLE = "Jumanji"
ENVIRONMENTS, STEPS = 256, 20
NAMES = ["Maze-v0", "Game2048-v1", "Snake-v1", "Knapsack-v1", "SlidingTilePuzzle-v0"]


def rollout(env: Any, key: jax.Array, start: Any) -> Any:
    def step(carry: Any, key: jax.Array) -> Any:
        state, timestep = carry
        action = jax.random.categorical(key, jnp.where(timestep.observation.action_mask, 0, -1e9))
        state, timestep = env.step(state, action)
        return (state, timestep), timestep.reward

    return jax.lax.scan(step, start, jax.random.split(key, STEPS))


def rows(_: Any) -> Iterator[Row]:
    keys = jax.random.split(jax.random.PRNGKey(0), ENVIRONMENTS)
    for name in NAMES:
        env = AutoResetWrapper(jumanji.make(name))
        fun = functools.partial(rollout, env)
        measured = packages.measure(fun, (keys, jax.jit(jax.vmap(env.reset))(keys)), packages.one_by_one(fun), 1)
        packages.assert_same(measured)
        yield measured.row(name)
