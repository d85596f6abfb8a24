"""Runs a training example: flags, batches of text, devices, checkpoints and plots. It holds no part of a model."""

import argparse
import contextlib
import itertools
import json
import pathlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
import tqdm

import statefx

BATCH, LENGTH = 16, 64


class Trainer(NamedTuple):
    """What an example provides. All of `state` is saved in a checkpoint."""

    state: Any
    step: Callable[[Any, jax.Array], tuple[Any, jax.Array]]  # (state, tokens) -> state, loss
    logits: Callable[[Any, jax.Array], jax.Array]  # Leaves the memory and its schedule alone.
    calls: Callable[[Any], jax.Array]  # Calls since the memory was last cleared.
    memory_shape: tuple[int, int]  # Arrays of this shape are split between devices.


def positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def parse_flags(description: str | None, argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add, path = parser.add_argument, pathlib.Path
    add("--text", type=path, metavar="FILE", help="text to train on (default: Python's own help topics)")
    add("--steps", type=positive, default=300, help="steps in all, those before a restart included (300)")
    add("--reset-every", type=positive, default=100, metavar="N", help="steps between clearings of the memory (100)")
    add("--memory-mib", type=positive, default=64, metavar="MIB", help="size of the memory (64)")
    add("--strategy", choices=["auto", "cond", "select"], default="auto", help="how the memory is cleared (auto)")
    add("--accumulate", type=positive, default=1, metavar="K", help="steps for each update of the weights (1)")
    add("--devices", type=positive, default=1, metavar="N", help="split the batch and the memory; CPUs are emulated")
    add("--checkpoint", type=path, metavar="DIR", help="save here, and resume from what is here")
    add("--checkpoint-every", type=positive, default=25, metavar="N", help="steps between checkpoints (25)")
    add("--metrics", type=path, metavar="FILE", help="write step, loss and resets as JSON lines")
    add("--plot", type=path, metavar="FILE", help="draw the loss and the resets")
    add("--explain", action="store_true", help="print what the compiler made of the step")
    add("--tune", action="store_true", help="time each lowering in the real step first")
    return parser.parse_args(argv)


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")


def load_text(path: pathlib.Path | None) -> np.ndarray:
    if path is None:
        from pydoc_data.topics import topics

        data = "\n".join(topics.values()).encode()
    else:
        try:
            data = path.read_bytes()
        except OSError as error:
            fail(f"cannot read {path}: {error.strerror}")
        if len(data) <= LENGTH:
            fail(f"{path} is {'too short' if data else 'empty'}; training needs at least {LENGTH + 1} bytes")
    return np.frombuffer(data, np.uint8)


def batch(text: np.ndarray, step: int) -> np.ndarray:
    """Depends on the step alone, so that a resumed run sees the same data."""
    starts = np.random.default_rng(step).integers(len(text) - LENGTH, size=(BATCH, 1))
    return text[starts + np.arange(LENGTH + 1)].astype(np.int32)


def make_mesh(count: int) -> jax.sharding.Mesh:
    if BATCH % count:
        fail(f"--devices must divide the batch size, {BATCH}")
    if count > 1:
        jax.config.update("jax_num_cpu_devices", count)
    if len(jax.devices()) < count:
        fail(f"--devices is {count}, but there are {len(jax.devices())}")
    return jax.sharding.Mesh(jax.devices()[:count], ("data",))


def main(description: str | None, build: Callable[[argparse.Namespace], Trainer]) -> None:
    flags = parse_flags(description)
    text, mesh = load_text(flags.text), make_mesh(flags.devices)
    for output in filter(None, (flags.metrics, flags.plot)):
        if not output.parent.is_dir():
            fail(f"cannot write {output}: there is no folder {output.parent}")
    trainer = build(flags)

    def placement(x: jax.Array) -> jax.NamedSharding:
        return jax.NamedSharding(mesh, jax.P(None, "data") if x.shape == trainer.memory_shape else jax.P())

    shardings, split = jax.tree.map(placement, trainer.state), jax.NamedSharding(mesh, jax.P("data"))
    state = jax.device_put(trainer.state, shardings)
    step = jax.jit(trainer.step, in_shardings=(shardings, split), out_shardings=(shardings, None), donate_argnums=0)
    if flags.tune:
        plan = statefx.tune(step, state, batch(text, 0))
        print(plan)
        step = plan.apply(step)
    if flags.explain:
        print(statefx.explain(step, state, batch(text, 0)))

    with checkpoints(flags, state) as (state, history, save), metrics(flags.metrics, history) as log:
        first, started, calls = len(history), 0.0, int(trainer.calls(state))
        bar = tqdm.trange(first, flags.steps, initial=first, total=flags.steps, unit="step")
        for i in bar:
            state, loss = step(state, batch(text, i))
            before, calls = calls, int(trainer.calls(state))
            resets = (history[-1]["resets"] if history else 0) + (calls <= before)
            history.append({"step": i + 1, "loss": float(loss), "resets": resets})
            log(history[-1])
            if (i + 1) % flags.checkpoint_every == 0 or i + 1 == flags.steps:
                save(state, history)
            started = started or time.perf_counter()  # After the step that compiled.
            speed = (i - first) * BATCH * LENGTH / (time.perf_counter() - started)
            bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens/s, {resets} resets", refresh=False)
    print(f"loss {history[0]['loss']:.3f} -> {history[-1]['loss']:.3f} after {len(history)} steps")
    print(f"sample: {sample(trainer, state, text)!r}")
    if flags.plot:
        plot(flags.plot, history)


History = list[dict[str, Any]]


@contextlib.contextmanager
def checkpoints(flags: argparse.Namespace, state: Any) -> Iterator[tuple[Any, History, Callable[[Any, History], Any]]]:
    """The state and history to go on from, and a function that saves them."""
    if flags.checkpoint is None:
        yield state, [], lambda *_: None
        return
    import orbax.checkpoint as ocp

    def save(state: Any, history: History) -> None:
        parts = {"state": ocp.args.StandardSave(state), "history": ocp.args.JsonSave({"steps": history})}
        manager.save(len(history), args=ocp.args.Composite(**parts))

    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    with ocp.CheckpointManager(flags.checkpoint.resolve(), options=options) as manager:
        history = []
        if (latest := manager.latest_step()) is not None:
            wanted = ocp.args.Composite(state=ocp.args.StandardRestore(state), history=ocp.args.JsonRestore())
            try:
                restored = manager.restore(latest, args=wanted)
            except ValueError:
                fail(f"{flags.checkpoint} is from another example, or other sizes or --accumulate; use a new folder")
            state, history = restored["state"], restored["history"]["steps"]
        yield state, history, save


@contextlib.contextmanager
def metrics(path: pathlib.Path | None, history: History) -> Iterator[Callable[[dict[str, Any]], Any]]:
    """Starts the file again from the checkpoint's history, so that no step is in it twice."""
    if path is None:
        yield lambda _: None
        return
    with path.open("w", buffering=1) as file:
        file.writelines(json.dumps(row) + "\n" for row in history)
        yield lambda row: file.write(json.dumps(row) + "\n")


def sample(trainer: Trainer, state: Any, text: np.ndarray, length: int = 160) -> str:
    predict = jax.jit(lambda state, window: trainer.logits(state, window)[0, -1])
    tokens, rng = text[:LENGTH].tolist(), np.random.default_rng(0)
    for _ in range(length):
        logits = np.asarray(predict(state, np.int32([tokens[-LENGTH:]])))
        tokens.append(int(np.argmax(logits / 0.7 + rng.gumbel(size=len(logits)))))
    return bytes(tokens[LENGTH:]).decode("ascii", errors="backslashreplace")


def plot(path: pathlib.Path, history: History) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss (nats a byte)")
    axes.plot([row["step"] for row in history], [row["loss"] for row in history], label="loss")
    cleared = [row["step"] for previous, row in itertools.pairwise(history) if row["resets"] > previous["resets"]]
    axes.vlines(cleared, *axes.get_ylim(), colors="grey", linestyles=":", label="memory cleared")
    axes.legend()
    figure.savefig(path)
