"""Programs whose files earlier releases wrote to this folder. Changing one makes those files useless."""

import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import statefx

FILES = pathlib.Path(__file__).parent / "v0_1_0"
SAVED_AFTER, STEPS = 5, 10  # The checkpoint is in mid-period, and resets fire on both sides of it.


def wave(phase, *shape):
    """Fixed inputs that depend on no random number generator."""
    return np.sin(phase + np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)


# Steps with plans.


def one_lane(w, x):
    x = statefx.cond(x[0] > 0, lambda: jnp.tanh(x @ w), lambda: x, name="layer")
    for _ in range(2):  # The repeat has a key of its own.
        x = statefx.cond(x[1] > 0, lambda x: jax.nn.gelu(x @ w), lambda x: 2 * x, x)
    return statefx.switch(jnp.argmax(x[:3]), [jnp.sin, lambda x: w @ x, jnp.negative], x)


def scalar_step(w, xs):
    def nested(x):
        return statefx.cond(x[2] > 0, lambda: jnp.exp(w @ x), lambda: x)

    x = statefx.cond(xs[0, 0] > 0, nested, jnp.cos, one_lane(w, xs[0]))
    return x, statefx.periodic_reset(jnp.argmax(x), w.at[0].set(x), every=3)


def batched_step(w, xs):
    return jax.vmap(one_lane, (None, 0))(w, xs)


def scalar_gradient(w, xs):
    return jax.value_and_grad(lambda w: one_lane(w, xs[0]).sum())(w)


def batched_gradient(w, xs):
    return jax.value_and_grad(lambda w: batched_step(w, xs).sum())(w)


PLANNED = [scalar_step, batched_step, scalar_gradient, batched_gradient]
PLANNED_ARGUMENTS = wave(0, 8, 8) / 3, wave(1, 16, 8)


# Runs with checkpoints. Each model has a constant initial value, and one that has to be recorded.


class Run(NamedTuple):
    state: Any
    step: Callable  # (state, x) -> state, output

    def outputs(self, state, steps):
        step, seen = jax.jit(self.step), []
        for i in steps:
            state, output = step(state, wave(i, 3))
            seen.append(output.tolist())
        return state, seen


def haiku_resettable():
    class Cell(hk.Module):
        def __call__(self, x):
            total = hk.get_state("total", (3,), init=jnp.ones) + x
            trace = hk.get_state("trace", (3,), init=lambda *_: jnp.arange(3.0))
            trace = statefx.haiku.cond(x[0] > 0, lambda: hk.Linear(3)(trace), lambda: hk.Linear(3)(x))
            hk.set_state("total", total)
            hk.set_state("trace", trace)
            return total + trace

    model = hk.without_apply_rng(hk.transform_with_state(lambda x: statefx.haiku.Resettable(Cell(), 3)(x)))

    def step(saved, x):
        output, state = model.apply(saved["params"], saved["state"], x)
        return saved | {"state": state}, output

    params, state = jax.jit(model.init)(jax.random.key(0), wave(0, 3))
    return Run({"params": params, "state": state}, step)


def linen_resettable():
    class Cell(nn.Module):
        @nn.compact
        def __call__(self, x):
            total = self.variable("memory", "total", jnp.ones, 3)
            trace = self.variable("memory", "trace", jnp.arange, 3.0)
            total.value += x
            trace.value = statefx.linen.cond(
                x[0] > 0, lambda _: nn.Dense(3)(trace.value), lambda _: nn.Dense(3)(x), self
            )
            return total.value + trace.value

    model = statefx.linen.Resettable(Cell(), 3)

    def step(variables, x):
        output, changed = model.apply(variables, x, mutable=["memory", "statefx"])
        return variables | changed, output

    return Run(jax.jit(model.init)(jax.random.key(0), wave(0, 3)), step)


def nnx_resettable():
    class Cell(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.asarray(wave(0, 3, 3)))
            self.total = nnx.Variable(jnp.ones(3))
            self.trace = nnx.BatchStat(jnp.arange(3.0))

        def __call__(self, x):
            self.total[...] += x
            self.trace[...] = statefx.nnx.cond(x[0] > 0, lambda: self.trace[...] @ self.w[...], lambda: x)
            return self.total[...] + self.trace[...]

    graphdef, start = nnx.split(statefx.nnx.Resettable(Cell(), 3))

    def step(saved, x):
        state = jax.tree.map(jnp.asarray, start)
        nnx.replace_by_pure_dict(state, saved)
        model = nnx.merge(graphdef, state)
        output = model(x)
        return nnx.to_pure_dict(nnx.state(model)), output

    return Run(nnx.to_pure_dict(start), step)


def optimizing(optimizer):
    def step(saved, x):
        params = saved["params"]
        updates, state = optimizer.update(params - x, saved["optimizer"], params)
        return {"params": params + updates, "optimizer": state}, params + updates

    return Run({"params": jnp.ones(3), "optimizer": optimizer.init(jnp.ones(3))}, step)


def optax_multi_steps():
    return optimizing(statefx.optax.multi_steps(optax.adam(0.1), 3, should_skip_update_fn=optax.skip_not_finite))


def optax_periodic_reset():
    return optimizing(statefx.optax.periodic_reset(optax.adam(0.1), every=3))


CHECKPOINTED = [haiku_resettable, linen_resettable, nnx_resettable, optax_multi_steps, optax_periodic_reset]


# What 0.2.0 added.


def optax_skip_spikes():
    run = optimizing(statefx.optax.skip_spikes(optax.adam(0.1), window=4, patience=3))
    # A spike on each side of the checkpoint: the first input is sin(step).
    spiky = lambda saved, x: run.step(saved, jnp.where((x[0] < -0.7) & (x[0] > -0.8) | (x[0] > 0.98), 100 * x, x))
    return Run(run.state, spiky)


def loops_and_experts(w, xs):
    def lane(w, x):
        x = statefx.while_loop(lambda x: x @ x > 1, lambda x: jnp.tanh(x @ w) / 2, x)
        x = statefx.dispatch(jnp.argmax(x[:3]), lambda own, x: jnp.sin(x @ own), jnp.stack([w, -w, w.T]), x)
        return statefx.scan(lambda x, row: (statefx.when(row[0] > 0, jnp.cos, x), x), x, w, checkpoints=2)[1]

    return jax.value_and_grad(lambda w: jax.vmap(lane, (None, 0))(w, xs).sum())(w)


# What 0.3.0 added.


def masked_sites(w, xs):
    def loss(w):
        x = jnp.stack([xs, -xs])
        x = statefx.when(x[..., 0] > 0, lambda x: x + jax.nn.silu(x @ w), x)
        x = statefx.when(x[..., 1] > 0, lambda x: jax.nn.relu(x @ w.T), x, rate=0.1)
        x = statefx.dispatch(x[..., :3].argmax(-1), lambda own, x: jnp.sin(x @ own), jnp.stack([w, -w, w.T]), x)
        return statefx.cond(x[:, :1, 0] > 0, lambda x: x @ w[0], lambda _: 0.0, x[:, :1], name="head").sum()

    return jax.value_and_grad(loss)(w)


# For each release: its folder, the steps with plans, and the runs with checkpoints and plans.
RELEASES = {
    "0.1.0": (FILES, PLANNED, CHECKPOINTED),
    "0.2.0": (FILES.with_name("v0_2_0"), [loops_and_experts], [optax_skip_spikes, optax_multi_steps]),
    "0.3.0": (FILES.with_name("v0_3_0"), [masked_sites], []),
}
