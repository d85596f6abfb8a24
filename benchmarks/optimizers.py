"""Gradient accumulation over eight steps, with 4M parameters."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from common import Row, mebibytes, ratio_row, stepper
from compare import race

import statefx

TITLE = "Gradient accumulation"
K = 8


def step(optimizer: Any, state: Any, grads: Any) -> tuple[Any, None]:
    params, optimizer_state = state
    updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
    return (optax.apply_updates(params, updates), optimizer_state), None


def by_hand(inner: Any, k: int) -> Any:
    """Accumulation under `lax.cond`, with the accumulator cleared apart so that XLA does not copy it."""

    def init(params: Any) -> Any:
        return jnp.int32(0), optax.tree.zeros_like(params), inner.init(params)

    def update(grads: Any, state: Any, params: Any) -> Any:
        count, total, inner_state = state
        total, is_last = jax.tree.map(lambda t, g: t + g / k, total, grads), count == k - 1
        wait = lambda: (optax.tree.zeros_like(total), inner_state)
        updates, inner_state = jax.lax.cond(is_last, lambda: inner.update(total, inner_state, params), wait)
        total = jax.lax.cond(is_last, optax.tree.zeros_like, lambda total: total, total)
        return updates, ((count + 1) % k, total, inner_state)

    return optax.GradientTransformation(init, update)


def rows(_: Any) -> Iterator[Row]:
    params, grads = map(list, jax.random.normal(jax.random.key(0), (2, 16, 512, 512)))
    for label, inner in ("AdamW", optax.adamw(1e-3)), ("Muon", optax.contrib.muon(1e-3)):
        runs, peaks = {}, {}
        forms = {"statefx": statefx.optax.multi_steps, "optax.MultiSteps": optax.MultiSteps, "lax.cond": by_hand}
        for name, wrap in forms.items():
            optimizer = wrap(inner, K)
            jitted, state = (
                jax.jit(functools.partial(step, optimizer), donate_argnums=0),
                (params, optimizer.init(params)),
            )
            memory = jitted.lower(state, grads).compile().memory_analysis()
            peaks[name] = (
                memory.argument_size_in_bytes
                + memory.output_size_in_bytes
                - memory.alias_size_in_bytes
                + memory.temp_size_in_bytes
            )
            runs[name] = stepper(jitted, state, grads, calls=K)
        times = {name: seconds / K for name, seconds in race(runs, 3, least=7).items()}
        yield ratio_row(f"{label}, time", times, "optax.MultiSteps")
        yield ratio_row(f"{label}, peak memory", peaks, "optax.MultiSteps", mebibytes)
