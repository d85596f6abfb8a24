"""How close `auto` comes to the better forced strategy for a periodic reset, and what calibration takes.

Each row is the worst of periods 2, 100 and 10,000, with steps that fire and steps that do not weighted by the period.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from common import Row, duration, ratio_row, stepper
from compare import race

import statefx
from statefx._cost import calibration

TITLE = "The choice for one predicate"
STRATEGIES = "auto", "cond", "select"


def step(strategy: str, every: int, memory: jax.Array, i: jax.Array) -> tuple[jax.Array, None]:
    written = jax.lax.dynamic_update_slice(memory, jnp.full(16, i, memory.dtype), (i % 16,))
    return statefx.periodic_reset(i, written, every=every, strategy=strategy), None


def mean_times(size: int, every: int) -> dict[str, float]:
    """Steps that fire and steps that do not are timed apart, and weighted by the period."""
    calls = 20 if size < 1 << 22 else 1
    jitted = {name: jax.jit(functools.partial(step, name, every), donate_argnums=0) for name in STRATEGIES}
    means = dict.fromkeys(STRATEGIES, 0.0)
    for i, weight in (every, 1 / every), (every + 1, 1 - 1 / every):
        runs: dict[str, Callable[[], Any]] = {
            name: stepper(f, jnp.ones(size // 4), jnp.int32(i), calls=calls) for name, f in jitted.items()
        }
        # select races alone where it would flush the cache for the others.
        groups = [STRATEGIES] if calls > 1 else [STRATEGIES[:2], STRATEGIES[2:]]
        for group in groups:
            for name, seconds in race({name: runs[name] for name in group}, 0.2, least=11).items():
                means[name] += weight * seconds / calls
    return means


def rows(_: Any) -> Iterator[Row]:
    start = time.perf_counter()
    constants = calibration.measure(jax.devices()[0])
    seconds = time.perf_counter() - start
    measured = {
        "A branch": duration(constants.branch_seconds),
        "A lane": duration(constants.lane_seconds),
        "GB/s": constants.bytes_per_second / 1e9,
        "GFLOP/s": constants.flops_per_second / 1e9,
    }
    yield Row("Calibration, seconds", seconds, others=measured)
    for label, size in (
        ("1 KiB", 1 << 10),
        ("64 KiB", 1 << 16),
        ("4 MiB", 1 << 22),
        ("64 MiB", 1 << 26),
        ("256 MiB", 1 << 28),
    ):
        results = {every: mean_times(size, every) for every in (2, 100, 10_000)}
        gaps = {every: (t["auto"], min(t["cond"], t["select"])) for every, t in results.items()}
        every = max(gaps, key=lambda every: gaps[every][0] / gaps[every][1])
        auto, best = gaps[every]
        times = {"statefx": auto, "the better": best} | {name: results[every][name] for name in STRATEGIES[1:]}
        yield ratio_row(f"{label}, period {every:,}", times, "the better")
