"""Each Gymnax environment's auto-resetting `step`, on 256 environments. Needs `pip install gymnax six`.

statefx is `statefx.rewrite` around a rollout of 100 steps with random actions. Most of these resets are cheap, so there
is little to gain. MNISTBandit gets random pictures in place of its download. SimpleBandit is left out, because
its `step` raises in Gymnax 0.0.9, with or without statefx.
"""

import functools
import unittest.mock
from collections.abc import Iterator
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import packages
from common import Row

TITLE = "Gymnax"
ENVIRONMENTS, STEPS = 256, 100


def rollout(env: Any, params: Any, key: jax.Array, state: Any) -> Any:
    def step(carry: Any, key: jax.Array) -> Any:
        action_key, key = jax.random.split(key)
        action = env.action_space(params).sample(action_key)
        observation, state, reward, done, *_ = env.step(key, carry[0], action, params)
        return (state, carry[1] + observation), (reward, done)

    # Some environments change the types of their state in the first step.
    types, _ = jax.eval_shape(step, (state, 0.0), key)
    start = jax.tree.map(lambda x, like: jnp.full(like.shape, x, like.dtype), (state, 0.0), types)
    return jax.lax.scan(step, start, jax.random.split(key, STEPS))


def measure(name: str) -> packages.Measured:
    pictures = np.random.default_rng(0).integers(256, size=(60_000, 28, 28), dtype=np.uint8)
    stand_in = (pictures, pictures[:, 0, 0] % 10), None
    with unittest.mock.patch("gymnax.utils.load_mnist.load_mnist", return_value=stand_in):
        env, params = gymnax.make(name)
    keys = jax.random.split(jax.random.key(0), ENVIRONMENTS)
    _, states = jax.jit(jax.vmap(env.reset, (0, None)))(keys, params)
    return packages.measure(functools.partial(rollout, env, params), (keys, states), seconds=0.5)


def rows(_: Any) -> Iterator[Row]:
    for name in gymnax.registered_envs:
        if name == "SimpleBandit-bsuite":
            continue
        measured = measure(name)
        packages.assert_same(measured, 1e-4)
        yield measured.row(name)
