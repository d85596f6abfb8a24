"""Pgx board games in their `auto_reset`, 256 at a time. Needs `pip install pgx`.

statefx is `statefx.rewrite` around a rollout of 20 random legal moves.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import packages
import pgx
from common import Row
from pgx.experimental import auto_reset

TITLE = "Pgx"
GAMES, STEPS = 256, 20
NAMES = ["tic_tac_toe", "2048", "backgammon", "go_9x9", "sparrow_mahjong"]


def rollout(env: Any, key: jax.Array, start: Any) -> Any:
    def step(state: Any, key: jax.Array) -> Any:
        action_key, key = jax.random.split(key)
        action = jax.random.categorical(action_key, jnp.where(state.legal_action_mask, 0, -1e9))
        state = auto_reset(env.step, env.init)(state, action, key)
        return state, state.rewards

    return jax.lax.scan(step, start, jax.random.split(key, STEPS))


def rows(_: Any) -> Iterator[Row]:
    keys = jax.random.split(jax.random.key(0), GAMES)
    for name in NAMES:
        env = pgx.make(name)
        fun = functools.partial(rollout, env)
        measured = packages.measure(fun, (keys, jax.jit(jax.vmap(env.init))(keys)), packages.one_by_one(fun), 1)
        packages.assert_same(measured)
        yield measured.row(name)
