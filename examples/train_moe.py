"""Trains a Flax NNX transformer with routed experts on bytes, beside the dense, masked form of the same model.

- `statefx.dispatch` runs each token through its two experts alone, with no capacity and no dropped tokens.
- `statefx.nnx.cond` with a mask lets a token skip a block.
- `statefx.nnx.Resettable` restarts the routers' counts periodically.
- `statefx.optax.multi_steps` accumulates gradients, and `skip_spikes` drops a poisoned batch.

The layers are stacked, scanned and rematerialised. With `--mesh`, the batch is split over all devices, the weights are
fully sharded, and the experts have an axis of their own.
"""

import argparse
import pathlib
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import task
from flax import nnx
from jax import P

import statefx
import statefx.nnx
import statefx.optax

VOCABULARY, HEADS, TOP_K = 256, 4, 2
BALANCE = 0.01  # The weight of the loss that spreads tokens over the experts.
# Rounding now and then routes a token differently, so the two runs drift a little apart.
TOLERANCES = {"float32": 0.02, "bfloat16": 0.05}
BATCH_SPLIT = P(("data", "expert"))


def mlp(flags: argparse.Namespace, rngs: nnx.Rngs) -> nnx.Module:
    wide = nnx.Linear(flags.width, 2 * flags.width, dtype=flags.dtype, rngs=rngs)
    return nnx.Sequential(wide, nnx.gelu, nnx.Linear(2 * flags.width, flags.width, dtype=flags.dtype, rngs=rngs))


def run_expert(expert: nnx.Module, x: jax.Array) -> jax.Array:
    return expert(x)


class Experts(nnx.Module):
    """Each token gets a weighted sum of the experts that its router scores highest."""

    def __init__(self, flags: argparse.Namespace, dense: bool, rngs: nnx.Rngs) -> None:
        self.dense = dense
        self.norm = nnx.LayerNorm(flags.width, rngs=rngs)
        self.router = nnx.Linear(flags.width, flags.experts, rngs=rngs)
        # One module, whose weights have an axis of experts.
        self.stacked = nnx.vmap(lambda rngs: mlp(flags, rngs))(rngs.split(flags.experts))
        self.load = nnx.Variable(jnp.zeros(flags.experts, jnp.int32))  # Tokens for each expert since the last reset.

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The output for each token, and the loss for an uneven load."""
        count = self.load.shape[0]
        x = self.norm(x)
        scores = jax.nn.softmax(self.router(x))
        gates, chosen = jax.lax.top_k(scores, TOP_K)

        self.load[...] += jax.nn.one_hot(chosen, count, dtype=jnp.int32).sum((0, 1, 2))
        shares = self.load[...] / self.load[...].sum()
        imbalance = count * shares @ scores.mean((0, 1))

        if self.dense:
            mask = jnp.einsum("btk,btke->bte", gates, jax.nn.one_hot(chosen, count))
            outputs = jax.vmap(run_expert, (0, None))(self.stacked, jax.lax.with_sharding_constraint(x, P("data")))
            outputs = jax.lax.with_sharding_constraint(outputs, P("expert", "data"))
            return jnp.einsum("bte,ebtw->btw", mask, outputs), imbalance
        outputs = statefx.dispatch(chosen, run_expert, self.stacked, x[:, :, None], axis_name="expert")
        return jnp.einsum("btk,btkw->btw", gates, outputs), imbalance


class Skippable(nnx.Module):
    """A block that a token enters only if its gate is positive."""

    def __init__(self, flags: argparse.Namespace, dense: bool, rngs: nnx.Rngs) -> None:
        self.dense = dense
        self.norm = nnx.LayerNorm(flags.width, rngs=rngs)
        self.gate = nnx.Linear(flags.width, 1, bias_init=nnx.initializers.constant(-1), rngs=rngs)
        self.mlp = mlp(flags, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.norm(x)
        gates = jnp.tanh(self.gate(x))
        if self.dense:
            return jnp.where(gates > 0, gates * self.mlp(x), 0)
        return statefx.nnx.cond(gates[..., 0] > 0, lambda x, gate: gate * self.mlp(x), lambda *_: 0.0, x, gates)


class Layer(nnx.Module):
    def __init__(self, flags: argparse.Namespace, dense: bool, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(flags.width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, flags.width, decode=False, dtype=flags.dtype, rngs=rngs)
        self.experts = Experts(flags, dense, rngs)
        self.skippable = Skippable(flags, dense, rngs)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = jax.lax.with_sharding_constraint(x, BATCH_SPLIT)
        x += self.attention(self.norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        routed, imbalance = self.experts(x)
        x += routed
        return x + self.skippable(x), imbalance


class Transformer(nnx.Module):
    def __init__(self, flags: argparse.Namespace, dense: bool, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, flags.width, embedding_init=nnx.initializers.normal(1.0), rngs=rngs)
        self.positions = nnx.Param(0.1 * rngs.normal((1, flags.length, flags.width)))
        self.layers = nnx.vmap(lambda rngs: Layer(flags, dense, rngs))(rngs.split(flags.layers))
        self.head = nnx.Sequential(
            nnx.LayerNorm(flags.width, rngs=rngs), nnx.Linear(flags.width, VOCABULARY, rngs=rngs)
        )

    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        run_layers = nnx.scan(nnx.remat(lambda x, layer: layer(x)))
        x, imbalances = run_layers(self.embed(tokens) + self.positions[...], self.layers)
        return self.head(x), imbalances.sum()


class Metrics(NamedTuple):
    loss: jax.Array
    skipped: jax.Array  # Batches so far.
    load: jax.Array  # Of the first layer's experts.


class Training(NamedTuple):
    init: Callable[[], Any]  # Gives the state.
    step: Any  # From the state and tokens, to the next state and `Metrics`.
    shapes: tuple[Any, jax.ShapeDtypeStruct]  # Of the state and the tokens, with their shardings.


def placement(mesh: jax.sharding.Mesh, path: Any, x: jax.ShapeDtypeStruct) -> jax.NamedSharding:
    """Experts lie on their axis. A matrix, or the optimizer's state for one, is also split over that of the data."""
    name = jax.tree_util.keystr(path)
    leading = (None, "expert") if "'stacked'" in name else (None,) if "'layers'" in name else ()
    is_split = x.ndim >= len(leading) + 2 and x.shape[len(leading)] % mesh.shape["data"] == 0
    return jax.NamedSharding(mesh, P(*leading, "data") if is_split else P(*leading[: x.ndim]))


def training(flags: argparse.Namespace, mesh: jax.sharding.Mesh, dense: bool) -> Training:
    # With `skip_spikes` outermost, a bad batch never reaches the accumulator.
    guarded = statefx.optax.skip_spikes(statefx.optax.multi_steps(optax.adamw(3e-3), flags.accumulate))

    def make() -> tuple[nnx.Module, nnx.Optimizer]:
        # The counts are the model's only state, so they are all that is reset.
        model = statefx.nnx.Resettable(Transformer(flags, dense, nnx.Rngs(0)), flags.reset_every)
        return model, nnx.Optimizer(model, guarded, wrt=nnx.Param)

    def step(state: Any, tokens: jax.Array) -> tuple[Any, Metrics]:
        def objective(model: nnx.Module) -> tuple[jax.Array, jax.Array]:
            logits, imbalance = model(tokens[:, :-1])
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
            return loss + BALANCE * imbalance, loss

        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            model, optimizer = nnx.merge(graphdef, state)
            grads, loss = nnx.grad(objective, has_aux=True)(model)
            optimizer.update(model, grads)
            metrics = Metrics(loss, optimizer.opt_state.skipped[...], model.inner.layers.experts.load[0])
        return nnx.state((model, optimizer)), metrics

    graphdef, shapes = nnx.split(nnx.eval_shape(make))
    shardings = jax.tree.map_with_path(lambda path, x: placement(mesh, path, x), shapes)
    shapes = jax.tree.map(lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), shapes, shardings)
    split, whole = jax.NamedSharding(mesh, BATCH_SPLIT), jax.NamedSharding(mesh, P())
    return Training(
        jax.jit(lambda: nnx.state(make()), out_shardings=shardings),
        jax.jit(step, out_shardings=(shardings, whole), donate_argnums=0),
        (shapes, jax.ShapeDtypeStruct((flags.batch, flags.length + 1), jnp.int32, sharding=split)),
    )


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, size = parser.add_argument, {"type": task.positive, "metavar": "N"}
    add("--steps", default=100, help="batches to train on (100)", **size)
    add("--layers", default=2, help="layers of attention, experts and a block to skip (2)", **size)
    add("--experts", default=16, help="experts in each layer (16)", **size)
    add("--width", default=128, help="features of a token (128)", **size)
    add("--batch", default=16, help="sequences in a batch (16)", **size)
    add("--length", default=64, help="tokens in a sequence (64)", **size)
    add("--accumulate", default=2, help="batches for each update of the weights (2)", **size)
    add("--reset-every", default=25, help="batches between resets of the routers' counts (25)", **size)
    add("--poison", type=int, default=30, metavar="STEP", help="the step whose batch is corrupt; 0 for none (30)")
    add("--mesh", nargs="?", const="2x2", metavar="DATAxEXPERT", help="devices along each axis (2x2); a CPU is divided")
    add("--dtype", choices=list(TOLERANCES), help="of the products (bfloat16 with --mesh, or else float32)")
    add("--checkpoint", type=pathlib.Path, metavar="DIR", help="save there every 50 steps and at the end, and resume")
    add("--coordinator", metavar="HOST:PORT", help="of process 0, for a run of several processes")
    add("--processes", default=1, help="how many there are (1)", **size)
    add("--process", type=int, default=0, metavar="N", help="which this is (0)")
    flags = parser.parse_args(argv)
    flags.dtype = flags.dtype or ("bfloat16" if flags.mesh else "float32")
    if not (shape := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", flags.mesh or "1x1")):
        parser.error("--mesh takes two numbers, as in 2x4")
    flags.mesh = data, expert = tuple(map(int, shape.groups()))
    if flags.experts < TOP_K or flags.width % HEADS:
        parser.error(f"--experts must be {TOP_K} or more, and --width a multiple of {HEADS}")
    if flags.experts % expert or flags.batch % (data * expert) or (data * expert) % flags.processes:
        parser.error("the expert axis must divide --experts, the devices --batch, and --processes the devices")
    return flags


def make_mesh(flags: argparse.Namespace) -> jax.sharding.Mesh:
    count = flags.mesh[0] * flags.mesh[1]
    if count > flags.processes:
        jax.config.update("jax_num_cpu_devices", count // flags.processes)
    if flags.processes > 1:
        jax.distributed.initialize(flags.coordinator, flags.processes, flags.process)
        if jax.default_backend() == "cpu":  # There the processes hang in a step that comes from the cache.
            jax.config.update("jax_enable_compilation_cache", False)
    if jax.device_count() < count:
        task.fail(f"--mesh needs {count} devices, but there are {jax.device_count()}")
    return jax.sharding.Mesh(np.reshape(jax.devices()[:count], flags.mesh), ("data", "expert"))


def batch(flags: argparse.Namespace, text: np.ndarray, step: int) -> np.ndarray:
    """Depends on the step alone, so that all processes, and a resumed run, see the same data."""
    starts = np.random.default_rng(step).integers(len(text) - flags.length, size=(flags.batch, 1))
    tokens = text[starts + np.arange(flags.length + 1)].astype(np.int32)
    if step == flags.poison:
        tokens[0, 0] = VOCABULARY  # No such token, so its embedding is NaN.
    return tokens


def main(argv: Sequence[str] | None = None) -> task.History:
    flags = parse_flags(argv)
    mesh, text = make_mesh(flags), task.load_text(None)
    forms = {name: training(flags, mesh, dense=name == "dense") for name in ("statefx", "dense")}
    seconds: dict[str, list[float]] = {name: [] for name in forms}

    with task.checkpoints(flags, {name: form.init() for name, form in forms.items()}) as (states, history, save):
        for step in range(len(history) + 1, flags.steps + 1):
            tokens, metrics = jax.device_put(batch(flags, text, step), forms["statefx"].shapes[1].sharding), {}
            for name, form in forms.items():  # They take turns, so that a busy machine slows both alike.
                start = time.perf_counter()
                states[name], own = form.step(states[name], tokens)
                metrics[name] = jax.device_get(own)
                seconds[name].append(time.perf_counter() - start)
            ours, dense = metrics.values()
            history.append({"dense": float(dense.loss)} | {name: x.tolist() for name, x in ours._asdict().items()})
            if step in (1, flags.poison, flags.steps) or step % 10 == 0:
                print(
                    f"step {step:4}: loss {ours.loss:.4f} (dense {dense.loss:.4f}), {ours.skipped} skipped, "
                    f"busiest expert {ours.load.max() / ours.load.sum():.0%}"
                )
            if step % 50 == 0 or step == flags.steps:
                save(states, history)

    if len(seconds["dense"]) > 1:
        ours_time, dense_time = (1e3 * np.mean(each[1:]) for each in seconds.values())  # The first step compiles.
        print(f"a step: statefx {ours_time:.1f} ms, dense {dense_time:.1f} ms, {ours_time / dense_time:.2f} of it")
    losses, dense_losses = (np.array([row[name] for row in history]) for name in ("loss", "dense"))
    if not np.allclose(losses, dense_losses, rtol=0, atol=TOLERANCES[flags.dtype], equal_nan=True):
        task.fail(f"the losses of the two forms differ by more than {TOLERANCES[flags.dtype]}")
    print(f"The losses match: they differ by at most {np.nan_to_num(abs(losses - dense_losses)).max():.1e}.")
    return history


if __name__ == "__main__":
    main()
