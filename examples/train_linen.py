"""Trains a Flax linen transformer that reads and writes a large memory, and clears it periodically."""

import argparse
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import task
from task import HEADS, LAYERS, LENGTH, VOCABULARY, WIDTH

import statefx.linen


class Transformer(nn.Module):
    memory_shape: tuple[int, int]

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        memory = self.variable("memory", "rows", jnp.zeros, self.memory_shape)
        at = task.addresses(tokens, len(memory.value))
        x = nn.Embed(VOCABULARY, WIDTH, embedding_init=nn.initializers.normal(1.0))(tokens)
        x += nn.Dense(WIDTH)(nn.LayerNorm()(memory.value[at]))
        x += self.param("positions", nn.initializers.normal(0.1), (LENGTH, WIDTH))
        for _ in range(LAYERS):
            x += nn.MultiHeadAttention(HEADS)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        x = nn.LayerNorm()(x)
        if self.is_mutable_collection("memory") and not self.is_initializing():
            memory.value = task.remember(memory.value, at, x)
        return nn.Dense(VOCABULARY)(x)


def build(flags: argparse.Namespace) -> task.Trainer:
    model = statefx.linen.Resettable(Transformer(task.memory_shape(flags)), flags.reset_every, strategy=flags.strategy)
    optimizer = task.optimizer(flags)

    @jax.jit
    def init() -> dict[str, Any]:
        variables = model.init(jax.random.key(0), jnp.zeros((1, LENGTH), int))
        return {"variables": variables, "optimizer": optimizer.init(variables["params"])}

    def step(state: dict[str, Any], tokens: jax.Array) -> tuple[dict[str, Any], jax.Array]:
        def loss_of(params: Any) -> tuple[jax.Array, Any]:
            variables = state["variables"] | {"params": params}
            logits, changed = model.apply(variables, tokens[:, :-1], mutable=["memory", "statefx"])
            return task.cross_entropy(logits, tokens[:, 1:]), changed

        params = state["variables"]["params"]
        (loss, changed), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
        updates, optimizer_state = optimizer.update(grads, state["optimizer"], params)
        variables = changed | {"params": optax.apply_updates(params, updates)}
        return {"variables": variables, "optimizer": optimizer_state}, loss

    return task.Trainer(
        init(),
        step,
        logits=lambda state, tokens: model.apply(state["variables"], tokens, advance=False),
        calls=lambda state: state["variables"]["statefx"]["calls"],
    )


if __name__ == "__main__":
    task.main(__doc__, build)
