"""How close `auto` comes to the better forced strategy, and what calibration takes."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from common import Row, duration, stepper
from compare import race

import statefx
from statefx._cost import calibration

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
            for name, seconds in race({name: runs[name] for name in group}, 0.4, least=15).items():
                means[name] += weight * seconds / calls
    return means


def rows(_: Any) -> Iterator[Row]:
    start = time.perf_counter()
    constants = calibration.measure(jax.devices()[0])
    measured = f"branch {duration(constants.branch_seconds)}, lane {duration(constants.lane_seconds)}, "
    measured += f"{constants.bytes_per_second / 1e9:.3g} GB/s, {constants.flops_per_second / 1e9:.3g} GFLOP/s"
    yield Row("Calibration, seconds", time.perf_counter() - start, 2, measured)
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
        within = all(auto <= max(1.1 * best, best + 5e-6) for auto, best in gaps.values())
        beside = f"period {every}: " + ", ".join(f"{name} {duration(s)}" for name, s in results[every].items())
        yield Row(
            f"auto over the better strategy, {label}, worst period",
            gaps[every][0] / gaps[every][1],
            1.1,
            beside,
            within,
        )
