"""Trains a Flax linen transformer on bytes. It reads and writes a large memory, which is cleared periodically.

statefx is used three times: `statefx.linen.cond` skips a layer, `Resettable` clears the memory without copying it on
the other steps, and `multi_steps` accumulates gradients. The model and its step are all here. `task.main` only feeds
the step batches of text, and looks after flags, checkpoints and plots.
"""

import argparse
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import task

import statefx.linen
import statefx.optax

VOCABULARY, WIDTH, HEADS, LAYERS = 256, 64, 4, 2
CONTEXT = 4  # Bytes that address a row of the memory.


def addresses(tokens: jax.Array, rows: int) -> jax.Array:
    """The memory's row for each position: a hash of the last few bytes."""
    padded = jnp.pad(tokens, ((0, 0), (CONTEXT - 1, 0))).astype(jnp.uint32)
    code = jnp.zeros(tokens.shape, jnp.uint32)
    for i in range(CONTEXT):
        code = (code + padded[:, i : i + tokens.shape[1]]) * jnp.uint32(2654435761)
    return (code ^ code >> 15) % rows


class Transformer(nn.Module):
    memory_shape: tuple[int, int]

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, WIDTH, embedding_init=nn.initializers.normal(1.0))(tokens)
        x += self.param("positions", nn.initializers.normal(0.1), (tokens.shape[1], WIDTH))

        memory = self.variable("memory", "rows", jnp.zeros, self.memory_shape)
        at = addresses(tokens, len(memory.value))
        recalled = memory.value[at]

        def recall(_: nn.Module, x: jax.Array) -> jax.Array:
            return x + nn.Dense(WIDTH)(nn.LayerNorm()(recalled))

        # Just after a clearing there is nothing to recall, and the layer is skipped.
        x = statefx.linen.cond(recalled.any(), recall, lambda _, x: x, self, x, name="recall")

        for _ in range(LAYERS):
            x += nn.MultiHeadAttention(HEADS)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        x = nn.LayerNorm()(x)

        if self.is_mutable_collection("memory") and not self.is_initializing():
            # Under each context goes the output at the next byte: a record of what followed it.
            memory.value = memory.value.at[at[:, :-1]].add(jax.lax.stop_gradient(x[:, 1:]))
        return nn.Dense(VOCABULARY)(x)


def build(flags: argparse.Namespace) -> task.Trainer:
    memory_shape = (flags.memory_mib << 20) // (4 * WIDTH), WIDTH
    model = statefx.linen.Resettable(Transformer(memory_shape), flags.reset_every, strategy=flags.strategy)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))
    if flags.accumulate > 1:
        optimizer = statefx.optax.multi_steps(optimizer, flags.accumulate)

    @jax.jit
    def init() -> dict[str, Any]:
        variables = model.init(jax.random.key(0), jnp.zeros((1, task.LENGTH), int))
        return {"variables": variables, "optimizer": optimizer.init(variables["params"])}

    def step(state: dict[str, Any], tokens: jax.Array) -> tuple[dict[str, Any], jax.Array]:
        def loss_of(params: Any) -> tuple[jax.Array, Any]:
            variables = state["variables"] | {"params": params}
            logits, changed = model.apply(variables, tokens[:, :-1], mutable=["memory", "statefx"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(), changed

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
        memory_shape=memory_shape,
    )


if __name__ == "__main__":
    task.main(__doc__, build)
