"""Gradient accumulation over eight steps, with 4M parameters."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import optax
from common import MIB, Row, ratio_row, stepper
from compare import race

import statefx

K = 8


def step(optimizer: Any, state: Any, grads: Any) -> tuple[Any, None]:
    params, optimizer_state = state
    updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
    return (optax.apply_updates(params, updates), optimizer_state), None


def rows(_: Any) -> Iterator[Row]:
    params, grads = map(list, jax.random.normal(jax.random.key(0), (2, 16, 512, 512)))
    for label, inner, target in ("AdamW", optax.adamw(1e-3), 0.9), ("Muon", optax.contrib.muon(1e-3), 0.25):
        runs, peaks = {}, {}
        for name, wrap in ("statefx", statefx.optax.multi_steps), ("optax.MultiSteps", optax.MultiSteps):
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
        times = {name: seconds / K for name, seconds in race(runs, 3, least=3).items()}
        yield ratio_row(f"{label}, time", times, "optax.MultiSteps", target)
        theirs = peaks["optax.MultiSteps"]
        yield Row(
            f"{label}, peak memory", peaks["statefx"] / theirs, 1, f"1 = optax.MultiSteps, {theirs / MIB:.0f} MiB"
        )
