"""Checks that several forms of one computation agree, and times them in turn."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np


def race(runs: Mapping[str, Callable[[], Any]], seconds: float = 1.0, least: int = 7) -> dict[str, float]:
    """The median time of each. They take turns, so that a busy machine slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for run in runs.values():
        jax.block_until_ready(run())
    order, deadline = list(runs), time.perf_counter() + seconds
    last = 0.0
    while len(times[order[0]]) < least or time.perf_counter() < deadline:
        for name in order:
            # A call returns before its memory is freed, so a short one would be charged for the long one before it.
            if times[name] and last > 2 * min(times[name]):
                jax.block_until_ready(runs[name]())
            start = time.perf_counter()
            jax.block_until_ready(runs[name]())
            times[name].append(last := time.perf_counter() - start)
        order.reverse()
    return {name: statistics.median(values) for name, values in times.items()}


def compare(forms: Mapping[str, Callable[..., Any]], *args: Any) -> None:
    """Prints a line for each form. The first is the reference."""
    compiled = {name: jax.jit(form).lower(*args).compile() for name, form in forms.items()}
    want, *others = (jax.tree.leaves(run(*args)) for run in compiled.values())
    for got in others:
        for a, b in zip(got, want, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=False)
    times = race({name: lambda run=run: run(*args) for name, run in compiled.items()}, least=3)
    for name, run in compiled.items():
        memory = run.memory_analysis().temp_size_in_bytes / 2**20
        print(f"{name:32} {times[name] * 1e3:9.2f} ms {memory:9.1f} MiB of temporary memory")
    print("All forms give the same result.")
