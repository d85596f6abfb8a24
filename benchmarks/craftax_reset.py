"""Craftax-Classic's auto-resetting `step` on 256 environments, two of them done. Needs `pip install craftax`.

statefx is `statefx.rewrite` around the step as installed. The script checks that environments that are not done equal
Craftax's bit for bit, and that each new world equals that of resetting its environment alone.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import packages
from common import Row
from craftax.craftax_env import make_craftax_env_from_name

import statefx

TITLE = "Craftax"
ENVIRONMENTS = 256
DONE = [3, 200]


def rows(_: Any) -> Iterator[Row]:
    env = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=True)
    params = env.default_params

    def by_hand(key: jax.Array, state: Any, action: jax.Array) -> Any:
        key, reset_key = jax.random.split(key)
        observation, state, reward, done, info = env.step_env(key, state, action, params)
        fresh = statefx.cond(done, lambda: env.reset_env(reset_key, params), lambda: (observation, state))
        return *fresh, reward, done, info

    keys = jax.random.split(jax.random.key(0), ENVIRONMENTS)
    state = jax.jit(jax.vmap(lambda key: env.reset(key, params)[1]))(keys)
    state = state.replace(timestep=state.timestep.at[jnp.array(DONE)].set(params.max_timesteps))
    actions = jnp.arange(ENVIRONMENTS) % env.num_actions
    others = {
        "a fork with statefx.cond": jax.vmap(by_hand),
        "no reset": jax.vmap(lambda *args: env.step_env(*args, params)),
    }
    measured = packages.measure(lambda *args: env.step(*args, params), (keys, state, actions), others, seconds=4)

    np.testing.assert_array_equal(np.flatnonzero(measured.results["statefx"][3]), DONE)
    got, theirs = (packages.arrays(measured.results[name]) for name in ("statefx", packages.BASE))
    for ours, plain in zip(got, theirs, strict=True):
        np.testing.assert_array_equal(np.delete(ours, DONE, 0), np.delete(plain, DONE, 0))
    # A new world comes from thresholds on noise, so its oracle is the reset of one environment alone.
    alone = jax.jit(lambda key: env.reset_env(jax.random.split(key)[1], params))
    for i in DONE:
        for ours, fresh in zip(got, packages.arrays(alone(keys[i]))):
            np.testing.assert_allclose(ours[i], fresh, rtol=1e-6)
    yield measured.row("A step")
