"""The same rare reset through each framework, and the training examples' whole steps."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import task
from common import MIB, Row, race_steps, ratio_row, stepper
from flax import nnx
from resets import CALLS, ROWS, WIDTH, read, write

import statefx

TITLE = "Resets in each framework"
SHAPE = (64 * MIB // 4 // WIDTH, WIDTH)
Model = tuple[Callable[..., Any], Any]  # A step, and its state.


def updated(memory: jax.Array, i: jax.Array, w: jax.Array) -> jax.Array:
    return write(memory, i, jnp.tanh(read(memory, i + ROWS) @ w))


def with_haiku(cond: Any) -> Model:
    def forward(i: jax.Array, w: jax.Array) -> None:
        hk.set_state("memory", updated(hk.get_state("memory"), i, w))
        if cond:
            cond(i % 5000 == 0, lambda: hk.set_state("memory", jnp.zeros(SHAPE)), lambda: None)

    apply = hk.transform_with_state(forward).apply
    return lambda state, *args: apply({}, state, None, *args)[::-1], {"~": {"memory": jnp.ones(SHAPE)}}


def with_linen(cond: Any) -> Model:
    class Memory(nn.Module):
        def __call__(self, i: jax.Array, w: jax.Array) -> None:
            self.put_variable("state", "memory", updated(self.get_variable("state", "memory"), i, w))
            if cond:
                cond(i % 5000 == 0, lambda m: m.put_variable("state", "memory", jnp.zeros(SHAPE)), lambda m: None, self)

    return lambda state, *args: Memory().apply(state, *args, mutable=True)[::-1], {"state": {"memory": jnp.ones(SHAPE)}}


def with_nnx(cond: Any) -> Model:
    graphdef, start = nnx.split(nnx.Dict(memory=nnx.Variable(jnp.ones(SHAPE))))

    def step(state: Any, i: jax.Array, w: jax.Array) -> tuple[Any, None]:
        model = nnx.merge(graphdef, state)
        model.memory[...] = updated(model.memory[...], i, w)
        if cond:
            cond(i % 5000 == 0, lambda m: m.memory.set_value(jnp.zeros(SHAPE)), lambda m: None, model)
        return nnx.state(model), None

    return step, start


def rows(_: Any) -> Iterator[Row]:
    for label, model, ours, theirs in [
        ("Haiku", with_haiku, statefx.haiku.cond, hk.cond),
        ("linen", with_linen, statefx.linen.cond, nn.cond),
        ("NNX", with_nnx, statefx.nnx.cond, nnx.cond),
    ]:
        conds = {"no reset": None, "statefx": ours, "the framework's cond": theirs}
        steps = {key: stepper(*model(cond), jnp.int32(7), jnp.eye(WIDTH), calls=CALLS) for key, cond in conds.items()}
        yield ratio_row(f"Write, then reset 64 MiB, in {label}", race_steps(steps, CALLS, "no reset"), "no reset")

    tokens = jnp.asarray(task.batch(task.load_text(None), 0))
    for example in "train_haiku", "train_linen", "train_nnx":
        build = importlib.import_module(example).build
        options = {"no reset": (None, "auto"), "statefx": (10**6, "auto"), "select": (10**6, "select")}
        steps = {key: training(build, *option, tokens) for key, option in options.items()}
        times = race_steps(steps, 1, "no reset", seconds=5)
        yield ratio_row(f"The whole step of {example}.py", times, "no reset")


def training(
    build: Callable[..., task.Trainer], every: int | None, strategy: str, tokens: jax.Array
) -> Callable[[], Any]:
    flags = task.parse_flags(None, [])
    flags.reset_every, flags.strategy = every, strategy
    trainer = build(flags)
    return stepper(trainer.step, trainer.state, tokens)
