"""Craftax-Classic with 256 environments, two of them done. Needs `pip install craftax`.

The script checks that environments that are not done equal Craftax's bit for bit, and that each new world equals that
of resetting its environment alone.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import Row, ratio_row
from compare import race
from craftax.craftax_env import make_craftax_env_from_name

import statefx

TITLE = "Craftax"
ENVIRONMENTS = 256


def rows(_: Any) -> Iterator[Row]:
    env = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=True)
    params = env.default_params

    def ours(key: jax.Array, state: Any, action: jax.Array) -> Any:
        key, reset_key = jax.random.split(key)
        observation, state, reward, done, info = env.step_env(key, state, action, params)
        fresh = statefx.cond(done, lambda: env.reset_env(reset_key, params), lambda: (observation, state))
        return *fresh, reward, done, info

    keys = jax.random.split(jax.random.key(0), ENVIRONMENTS)
    state = jax.jit(jax.vmap(lambda key: env.reset(key, params)[1]))(keys)
    state = state.replace(timestep=state.timestep.at[jnp.array([3, 200])].set(params.max_timesteps))
    forms = {
        "statefx": ours,
        "its own reset": lambda *args: env.step(*args, params),
        "no reset": lambda *args: env.step_env(*args, params),
    }
    actions = jnp.arange(ENVIRONMENTS) % env.num_actions
    runs = {name: functools.partial(jax.jit(jax.vmap(f)), keys, state, actions) for name, f in forms.items()}
    got, theirs = arrays(runs["statefx"]()), arrays(runs["its own reset"]())
    done = np.flatnonzero(runs["statefx"]()[3])
    np.testing.assert_equal(len(done), 2)
    for ours_, theirs_ in zip(got, theirs, strict=True):
        np.testing.assert_array_equal(np.delete(ours_, done, 0), np.delete(theirs_, done, 0))
    # A new world comes from thresholds on noise, so its oracle is the reset of one environment alone.
    alone = jax.jit(lambda key: env.reset_env(jax.random.split(key)[1], params))
    for i in done:
        for ours_, fresh in zip(got, arrays(alone(keys[i]))):
            np.testing.assert_array_equal(ours_[i], fresh)
    yield ratio_row("A step", race(runs, 4), "its own reset", 1 / 12)


def arrays(tree: Any) -> list[np.ndarray]:
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return [np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in jax.tree.leaves(tree)]
