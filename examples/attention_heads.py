"""Each head of each sequence attends, which is costly, or takes a running mean, which is cheap."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from compare import compare

import statefx

SEQUENCES, HEADS, LENGTH, WIDTH = 4, 16, 256, 32


def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.softmax(q @ k.T / WIDTH**0.5, where=jnp.tri(LENGTH, dtype=bool)) @ v


def running_mean(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jnp.cumsum(v, 0) / jnp.arange(1, LENGTH + 1)[:, None]


def layer(cond: Callable[..., Any], attends: jax.Array, *qkv: jax.Array) -> jax.Array:
    def head(attends: jax.Array, *qkv: jax.Array) -> jax.Array:
        return cond(attends, attend, running_mean, *qkv)

    return jax.vmap(jax.vmap(head))(attends, *qkv)


if __name__ == "__main__":
    attends = jax.random.bernoulli(jax.random.key(0), 0.1, (SEQUENCES, HEADS))
    qkv = jax.random.normal(jax.random.key(1), (3, SEQUENCES, HEADS, LENGTH, WIDTH))
    print(f"{attends.sum()} of {attends.size} heads attend.")
    conds: dict[str, Any] = {"lax.cond": jax.lax.cond, "statefx.cond": statefx.cond}
    compare({name: functools.partial(layer, cond) for name, cond in conds.items()}, attends, *qkv)
