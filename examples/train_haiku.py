"""Trains a Haiku transformer that reads and writes a large memory, and clears it periodically."""

import argparse
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import optax
import task
from task import HEADS, LAYERS, LENGTH, VOCABULARY, WIDTH

import statefx.haiku


def norm(x: jax.Array) -> jax.Array:
    return hk.LayerNorm(-1, create_scale=True, create_offset=True)(x)


class Transformer(hk.Module):
    def __init__(self, memory_shape: tuple[int, int]) -> None:
        super().__init__()
        self.memory_shape = memory_shape

    def __call__(self, tokens: jax.Array) -> jax.Array:
        memory = hk.get_state("memory", self.memory_shape, init=jnp.zeros)
        at = task.addresses(tokens, len(memory))
        x = hk.Embed(VOCABULARY, WIDTH)(tokens) + hk.Linear(WIDTH)(norm(memory[at]))
        x += hk.get_parameter("positions", (LENGTH, WIDTH), init=hk.initializers.RandomNormal(0.1))
        causal = jnp.tri(LENGTH, dtype=bool)[None, None]
        for _ in range(LAYERS):
            attention = hk.MultiHeadAttention(HEADS, WIDTH // HEADS, w_init=hk.initializers.VarianceScaling())
            x += attention(*[norm(x)] * 3, mask=causal)
            x += hk.nets.MLP([4 * WIDTH, WIDTH], activation=jax.nn.gelu)(norm(x))
        x = norm(x)
        hk.set_state("memory", task.remember(memory, at, x))
        return hk.Linear(VOCABULARY)(x)


def build(flags: argparse.Namespace) -> task.Trainer:
    @hk.without_apply_rng
    @hk.transform_with_state
    def model(tokens: jax.Array, advance: bool = True) -> jax.Array:
        transformer = Transformer(task.memory_shape(flags))
        wrapped = statefx.haiku.Resettable(transformer, flags.reset_every, strategy=flags.strategy)
        return wrapped(tokens, advance=advance)

    optimizer = task.optimizer(flags)

    @jax.jit
    def init() -> dict[str, Any]:
        params, state = model.init(jax.random.key(0), jnp.zeros((1, LENGTH), int))
        return {"params": params, "model": state, "optimizer": optimizer.init(params)}

    def step(state: dict[str, Any], tokens: jax.Array) -> tuple[dict[str, Any], jax.Array]:
        def loss_of(params: Any) -> tuple[jax.Array, Any]:
            logits, model_state = model.apply(params, state["model"], tokens[:, :-1])
            return task.cross_entropy(logits, tokens[:, 1:]), model_state

        (loss, model_state), grads = jax.value_and_grad(loss_of, has_aux=True)(state["params"])
        updates, optimizer_state = optimizer.update(grads, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "model": model_state, "optimizer": optimizer_state}, loss

    return task.Trainer(
        init(),
        step,
        logits=lambda state, tokens: model.apply(state["params"], state["model"], tokens, advance=False)[0],
        calls=lambda state: state["model"]["resettable"]["statefx_calls"],
    )


if __name__ == "__main__":
    task.main(__doc__, build)
