"""Trains a Flax NNX transformer with routed experts on bytes, beside the dense, masked form of the same model.

- `statefx.dispatch` runs each token through its two experts alone, with no capacity and no dropped tokens.
- `statefx.nnx.cond` lets a token skip a block.
- `statefx.nnx.Resettable` restarts the routers' counts periodically.
- `statefx.optax.multi_steps` accumulates gradients, and `skip_spikes` drops a poisoned batch.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import statefx
import statefx.nnx
import statefx.optax

VOCABULARY, WIDTH, HIDDEN, HEADS = 256, 128, 256, 4
BATCH, LENGTH = 16, 64
TOP_K = 2
BALANCE = 0.01  # The weight of the loss that spreads tokens over the experts.
TOLERANCE = 0.02  # Rounding now and then routes a token differently, so the two runs drift a little apart.


def mlp(rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Sequential(nnx.Linear(WIDTH, HIDDEN, rngs=rngs), nnx.gelu, nnx.Linear(HIDDEN, WIDTH, rngs=rngs))


def run_expert(expert: nnx.Module, x: jax.Array) -> jax.Array:
    return expert(x)


class Experts(nnx.Module):
    """Each token gets a weighted sum of the experts that its router scores highest."""

    def __init__(self, count: int, dense: bool, rngs: nnx.Rngs) -> None:
        self.dense = dense
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.router = nnx.Linear(WIDTH, count, rngs=rngs)
        self.experts = nnx.vmap(mlp)(rngs.split(count))  # One module, whose weights have an axis of experts.
        self.load = nnx.Variable(jnp.zeros(count, jnp.int32))  # Tokens for each expert since the last reset.

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The output for each token, and the loss for an uneven load."""
        count = self.load.shape[0]
        x = self.norm(x)
        scores = jax.nn.softmax(self.router(x))
        gates, chosen = jax.lax.top_k(scores, TOP_K)

        self.load[...] += jnp.bincount(chosen.ravel(), length=count)
        shares = self.load[...] / self.load[...].sum()
        imbalance = count * shares @ scores.mean(axis=0)

        if self.dense:
            mask = jnp.einsum("tk,tke->te", gates, jax.nn.one_hot(chosen, count))
            return jnp.einsum("te,etw->tw", mask, jax.vmap(run_expert, (0, None))(self.experts, x)), imbalance

        def token(x: jax.Array, gates: jax.Array, chosen: jax.Array) -> jax.Array:
            return gates @ jax.vmap(lambda index: statefx.dispatch(index, run_expert, self.experts, x))(chosen)

        return jax.vmap(token)(x, gates, chosen), imbalance


class Skippable(nnx.Module):
    """A block that a token enters only if its gate is positive."""

    def __init__(self, dense: bool, rngs: nnx.Rngs) -> None:
        self.dense = dense
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.gate = nnx.Linear(WIDTH, 1, bias_init=nnx.initializers.constant(-1), rngs=rngs)
        self.mlp = mlp(rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.norm(x)
        gates = jnp.tanh(self.gate(x))
        if self.dense:
            return jnp.where(gates > 0, gates * self.mlp(x), 0)

        def token(x: jax.Array, gate: jax.Array) -> jax.Array:
            return statefx.nnx.cond(gate > 0, lambda: gate * self.mlp(x), lambda: jnp.zeros_like(x))

        return jax.vmap(token)(x, gates[:, 0])


class Layer(nnx.Module):
    def __init__(self, experts: int, dense: bool, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.experts = Experts(experts, dense, rngs)
        self.skippable = Skippable(dense, rngs)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        x += self.attention(self.norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        tokens = x.reshape(-1, WIDTH)
        routed, imbalance = self.experts(tokens)
        tokens += routed
        tokens += self.skippable(tokens)
        return tokens.reshape(x.shape), imbalance


class Transformer(nnx.Module):
    def __init__(self, layers: int, experts: int, dense: bool, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, WIDTH, embedding_init=nnx.initializers.normal(1.0), rngs=rngs)
        self.positions = nnx.Param(0.1 * rngs.normal((1, LENGTH, WIDTH)))
        self.layers = nnx.List([Layer(experts, dense, rngs) for _ in range(layers)])
        self.head = nnx.Sequential(nnx.LayerNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, VOCABULARY, rngs=rngs))

    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, total_imbalance = self.embed(tokens) + self.positions[...], jnp.zeros(())
        for layer in self.layers:
            x, imbalance = layer(x)
            total_imbalance += imbalance
        return self.head(x), total_imbalance


class Metrics(NamedTuple):
    loss: jax.Array
    skipped: jax.Array  # Batches so far.
    load: jax.Array  # Of the first layer's experts.


def trainer(flags: argparse.Namespace, dense: bool) -> Callable[[np.ndarray], Metrics]:
    """A function that trains on one more batch each time it is called."""
    # With `skip_spikes` outermost, a bad batch never reaches the accumulator.
    guarded = statefx.optax.skip_spikes(statefx.optax.multi_steps(optax.adamw(3e-3), flags.accumulate))

    @nnx.jit
    def init() -> tuple[nnx.Module, nnx.Optimizer]:
        # The counts are the model's only state, so they are all that is reset.
        model = statefx.nnx.Resettable(Transformer(flags.layers, flags.experts, dense, nnx.Rngs(0)), flags.reset_every)
        return model, nnx.Optimizer(model, guarded, wrt=nnx.Param)

    graphdef, state = nnx.split(init())

    @jax.jit(donate_argnums=0)
    def step(state: Any, tokens: jax.Array) -> tuple[Any, Metrics]:
        def objective(model: nnx.Module) -> tuple[jax.Array, jax.Array]:
            logits, imbalance = model(tokens[:, :-1])
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
            return loss + BALANCE * imbalance, loss

        model, optimizer = nnx.merge(graphdef, state)
        grads, loss = nnx.grad(objective, has_aux=True)(model)
        optimizer.update(model, grads)
        metrics = Metrics(loss, optimizer.opt_state.skipped[...], model.inner.layers[0].experts.load[...])
        return nnx.state((model, optimizer)), metrics

    def train(tokens: np.ndarray) -> Metrics:
        nonlocal state
        state, metrics = step(state, tokens)
        return jax.device_get(metrics)

    return train


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--steps", type=int, default=100, help="batches to train on (100)")
    add("--layers", type=int, default=2, metavar="N", help="layers of attention, experts and a block to skip (2)")
    add("--experts", type=int, default=16, metavar="N", help="experts in each layer (16)")
    add("--accumulate", type=int, default=2, metavar="K", help="batches for each update of the weights (2)")
    add("--reset-every", type=int, default=25, metavar="N", help="batches between resets of the routers' counts (25)")
    add("--poison", type=int, default=30, metavar="STEP", help="the step whose batch is corrupt; 0 for none (30)")
    flags = parser.parse_args(argv)
    if min(flags.layers, flags.accumulate, flags.reset_every) < 1 or min(flags.steps, flags.experts) < 2:
        parser.error("--steps and --experts must be 2 or more; --layers, --accumulate and --reset-every 1 or more")
    return flags


def main(argv: Sequence[str] | None = None) -> list[Metrics]:
    flags = parse_flags(argv)
    text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int32)  # Python's own help topics.
    rng = np.random.default_rng(0)
    forms = {"statefx": trainer(flags, dense=False), "dense": trainer(flags, dense=True)}
    history: dict[str, list[Metrics]] = {name: [] for name in forms}
    seconds: dict[str, list[float]] = {name: [] for name in forms}

    for step in range(1, flags.steps + 1):
        tokens = text[rng.integers(len(text) - LENGTH, size=(BATCH, 1)) + np.arange(LENGTH + 1)]
        if step == flags.poison:
            tokens[0, 0] = VOCABULARY  # No such token, so its embedding is NaN.
        for name, train in forms.items():  # They take turns, so that a busy machine slows both alike.
            start = time.perf_counter()
            history[name].append(train(tokens))
            seconds[name].append(time.perf_counter() - start)
        if step in (1, flags.poison, flags.steps) or step % 10 == 0:
            ours, dense = history["statefx"][-1], history["dense"][-1]
            print(
                f"step {step:4}: loss {ours.loss:.4f} (dense {dense.loss:.4f}), {ours.skipped} skipped, "
                f"busiest expert {ours.load.max() / ours.load.sum():.0%}"
            )

    ours_time, dense_time = (np.mean(seconds[name][1:]) for name in forms)  # The first step compiles.
    print(
        f"a step: statefx {ours_time * 1e3:.1f} ms, dense {dense_time * 1e3:.1f} ms, {ours_time / dense_time:.2f} of it"
    )
    ours_losses, dense_losses = (np.array([metrics.loss for metrics in history[name]]) for name in forms)
    if not np.allclose(ours_losses, dense_losses, rtol=0, atol=TOLERANCE, equal_nan=True):
        sys.exit(f"error: the losses of the two forms differ by more than {TOLERANCE}")
    print(f"The losses match: they differ by at most {np.nanmax(abs(ours_losses - dense_losses)):.1e}.")
    return history["statefx"]


if __name__ == "__main__":
    main()
