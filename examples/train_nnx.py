"""Trains a Flax NNX transformer that reads and writes a large memory, and clears it periodically."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import task
from flax import nnx
from task import HEADS, LAYERS, LENGTH, VOCABULARY, WIDTH

import statefx.nnx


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
        self.positions = nnx.Param(0.1 * rngs.normal((LENGTH, WIDTH)))
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(LAYERS)), nnx.LayerNorm(WIDTH, rngs=rngs))
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        at = task.addresses(tokens, self.memory.shape[0])
        x = self.blocks(self.embed(tokens) + self.recall(self.memory[at]) + self.positions[...])
        self.memory[...] = task.remember(self.memory[...], at, x)
        return self.head(x)


def build(flags: argparse.Namespace) -> task.Trainer:
    @nnx.jit
    def init() -> tuple[Any, Any]:
        transformer = Transformer(task.memory_shape(flags), nnx.Rngs(0))
        model = statefx.nnx.Resettable(transformer, flags.reset_every, strategy=flags.strategy)
        return model, nnx.Optimizer(model, task.optimizer(flags), wrt=nnx.Param)

    graphdef, start = nnx.split(init())

    def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        model, optimizer = nnx.merge(graphdef, state)
        loss, grads = nnx.value_and_grad(lambda model: task.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]))(model)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer)), loss

    return task.Trainer(
        start,
        step,
        logits=lambda state, tokens: nnx.merge(graphdef, state)[0](tokens, advance=False),
        calls=lambda state: state[0]["calls"][...],
    )


if __name__ == "__main__":
    task.main(__doc__, build)
