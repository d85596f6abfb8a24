"""Speeds up an environment that cannot be edited. It makes a new maze on every step, and keeps it if one is needed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from compare import compare

import statefx

ENVIRONMENTS, SIDE, EPISODE = 256, 32, 100


class State(NamedTuple):
    walls: jax.Array
    position: jax.Array
    age: jax.Array


class Maze:
    """Stands for someone else's package: plain JAX, with the usual automatic reset."""

    def reset(self, key: jax.Array) -> State:
        walls = jax.random.bernoulli(key, 0.45, (SIDE, SIDE))
        for _ in range(8):  # A cell becomes what most of its neighbours are.
            walls = jax.scipy.signal.convolve2d(1.0 * walls, jnp.ones((3, 3)), "same") > 4.5
        return State(walls, jnp.zeros(2, int), jnp.int32(0))

    def step(self, key: jax.Array, state: State, move: jax.Array) -> State:
        row, column = target = (state.position + move) % SIDE
        position = jnp.where(state.walls[row, column], state.position, target)
        moved = State(state.walls, position, state.age + 1)
        done = moved.age >= EPISODE
        return jax.tree.map(lambda fresh, old: jnp.where(done, fresh, old), self.reset(key), moved)


if __name__ == "__main__":
    env = Maze()
    first_keys, keys = jax.random.split(jax.random.key(0), (2, ENVIRONMENTS))
    states = jax.jit(jax.vmap(env.reset))(first_keys)._replace(age=jnp.arange(ENVIRONMENTS) % EPISODE)
    args = keys, states, jnp.ones((ENVIRONMENTS, 2), int)

    print(statefx.explain(jax.vmap(env.step), *args), end="\n\n")
    compare({"vmap": jax.vmap(env.step), "vmap of statefx.rewrite": jax.vmap(statefx.rewrite(env.step))}, *args)
