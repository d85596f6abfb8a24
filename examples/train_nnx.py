"""Trains a Flax NNX transformer on bytes. It reads and writes a large memory, which is cleared periodically.

statefx is used three times: `statefx.nnx.cond` skips a layer, `Resettable` clears the memory without copying it on
the other steps, and `multi_steps` accumulates gradients. The model and its step are all here. `task.main` only feeds
the step batches of text, and looks after flags, checkpoints and plots.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import optax
import task
from flax import nnx

import statefx.nnx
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


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        up, down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.mlp = nnx.Sequential(nnx.LayerNorm(WIDTH, rngs=rngs), up, nnx.gelu, down)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.mlp(x)


class Transformer(nnx.Module):
    def __init__(self, memory_shape: tuple[int, int], rngs: nnx.Rngs) -> None:
        self.memory = nnx.Variable(jnp.zeros(memory_shape))
        self.embed = nnx.Embed(VOCABULARY, WIDTH, embedding_init=nnx.initializers.normal(1.0), rngs=rngs)
        self.recall = nnx.Sequential(nnx.LayerNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, WIDTH, rngs=rngs))
        self.positions = nnx.Param(0.1 * rngs.normal((task.LENGTH, WIDTH)))
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(LAYERS)), nnx.LayerNorm(WIDTH, rngs=rngs))
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens) + self.positions[...]

        at = addresses(tokens, self.memory.shape[0])
        recalled = self.memory[at]
        # Just after a clearing there is nothing to recall, and the layer is skipped.
        x = statefx.nnx.cond(recalled.any(), lambda: x + self.recall(recalled), lambda: x, name="recall")
        x = self.blocks(x)

        # Under each context goes the output at the next byte: a record of what followed it.
        self.memory[...] = self.memory[...].at[at[:, :-1]].add(jax.lax.stop_gradient(x[:, 1:]))
        return self.head(x)


def build(flags: argparse.Namespace) -> task.Trainer:
    memory_shape = (flags.memory_mib << 20) // (4 * WIDTH), WIDTH
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))
    if flags.accumulate > 1:
        optimizer = statefx.optax.multi_steps(optimizer, flags.accumulate)

    @nnx.jit
    def init() -> tuple[nnx.Module, nnx.Optimizer]:
        transformer = Transformer(memory_shape, nnx.Rngs(0))
        model = statefx.nnx.Resettable(transformer, flags.reset_every, strategy=flags.strategy)
        return model, nnx.Optimizer(model, optimizer, wrt=nnx.Param)

    graphdef, start = nnx.split(init())

    def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        def loss_of(model: nnx.Module) -> jax.Array:
            logits = model(tokens[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        model, updater = nnx.merge(graphdef, state)
        loss, grads = nnx.value_and_grad(loss_of)(model)
        updater.update(model, grads)
        return nnx.state((model, updater)), loss

    return task.Trainer(
        start,
        step,
        logits=lambda state, tokens: nnx.merge(graphdef, state)[0](tokens, advance=False),
        calls=lambda state: state[0]["calls"][...],
        memory_shape=memory_shape,
    )


if __name__ == "__main__":
    task.main(__doc__, build)
