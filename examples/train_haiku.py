"""Trains a Haiku transformer on bytes. It reads and writes a large memory, which is cleared periodically.

statefx is used three times: `statefx.haiku.cond` skips a layer, `Resettable` clears the memory without copying it on
the other steps, and `multi_steps` accumulates gradients. The model and its step are all here. `task.main` only feeds
the step batches of text, and looks after flags, checkpoints and plots.
"""

import argparse
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import optax
import task

import statefx.haiku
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


def norm(x: jax.Array) -> jax.Array:
    return hk.LayerNorm(-1, create_scale=True, create_offset=True)(x)


class Transformer(hk.Module):
    def __init__(self, memory_shape: tuple[int, int]) -> None:
        super().__init__()
        self.memory_shape = memory_shape

    def __call__(self, tokens: jax.Array) -> jax.Array:
        length = tokens.shape[1]
        x = hk.Embed(VOCABULARY, WIDTH)(tokens)
        x += hk.get_parameter("positions", (length, WIDTH), init=hk.initializers.RandomNormal(0.1))

        memory = hk.get_state("memory", self.memory_shape, init=jnp.zeros)
        at = addresses(tokens, len(memory))
        recalled = memory[at]
        # Just after a clearing there is nothing to recall, and the layer is skipped.
        x = statefx.haiku.cond(recalled.any(), lambda: x + hk.Linear(WIDTH)(norm(recalled)), lambda: x, name="recall")

        causal = jnp.tri(length, dtype=bool)[None, None]
        for _ in range(LAYERS):
            attention = hk.MultiHeadAttention(HEADS, WIDTH // HEADS, w_init=hk.initializers.VarianceScaling())
            normed = norm(x)
            x += attention(normed, normed, normed, mask=causal)
            x += hk.nets.MLP([4 * WIDTH, WIDTH], activation=jax.nn.gelu)(norm(x))
        x = norm(x)

        # Under each context goes the output at the next byte: a record of what followed it.
        hk.set_state("memory", memory.at[at[:, :-1]].add(jax.lax.stop_gradient(x[:, 1:])))
        return hk.Linear(VOCABULARY)(x)


def build(flags: argparse.Namespace) -> task.Trainer:
    memory_shape = (flags.memory_mib << 20) // (4 * WIDTH), WIDTH

    @hk.without_apply_rng
    @hk.transform_with_state
    def model(tokens: jax.Array, advance: bool = True) -> jax.Array:
        wrapped = statefx.haiku.Resettable(Transformer(memory_shape), flags.reset_every, strategy=flags.strategy)
        return wrapped(tokens, advance=advance)

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))
    if flags.accumulate > 1:
        optimizer = statefx.optax.multi_steps(optimizer, flags.accumulate)

    @jax.jit
    def init() -> dict[str, Any]:
        params, state = model.init(jax.random.key(0), jnp.zeros((1, task.LENGTH), int))
        return {"params": params, "model": state, "optimizer": optimizer.init(params)}

    def step(state: dict[str, Any], tokens: jax.Array) -> tuple[dict[str, Any], jax.Array]:
        def loss_of(params: Any) -> tuple[jax.Array, Any]:
            logits, model_state = model.apply(params, state["model"], tokens[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(), model_state

        (loss, model_state), grads = jax.value_and_grad(loss_of, has_aux=True)(state["params"])
        updates, optimizer_state = optimizer.update(grads, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "model": model_state, "optimizer": optimizer_state}, loss

    return task.Trainer(
        init(),
        step,
        logits=lambda state, tokens: model.apply(state["params"], state["model"], tokens, advance=False)[0],
        calls=lambda state: state["model"]["resettable"]["statefx_calls"],
        memory_shape=memory_shape,
    )


if __name__ == "__main__":
    task.main(__doc__, build)
