"""Timing, and what a group of benchmarks yields.

A group is a module with a `TITLE`, a docstring that becomes its text in docs/benchmarks.md, and a function
`rows(flags)` that yields `Row`s and `Plot`s. Rows with the same `base` share a table, with a column for each form.
"""

import concurrent.futures
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from compare import race

MIB = 1 << 20


class Row(NamedTuple):
    case: str
    figure: float  # statefx's.
    beside: str = ""  # A remark in words. Figures go in `others`.
    base: str = ""  # The form that counts as 1, if the figures are ratios.
    unit: str = ""  # What that form measured, such as "211 us".
    others: Mapping[str, float | str] = {}  # Further columns, one figure each.
    heading: str = "statefx"  # Of `figure`.


class Plot(NamedTuple):
    """A sweep, drawn to docs/plots/<name>.png."""

    name: str
    caption: str
    x_label: str
    y_label: str
    panels: Mapping[str, Mapping[str, Sequence[tuple[float, float]]]]  # For each title, each form's points.
    x_scale: str = "linear"
    y_scale: str = "linear"
    joined: bool = True  # Whether lines join the points.


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.3g} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def mebibytes(count: float) -> str:
    return f"{count / MIB:,.0f} MiB" if count >= 100 * MIB else f"{count / MIB:.3g} MiB"


def ratio_row(case: str, values: Mapping[str, float], base: str, unit: Callable[[float], str] = duration) -> Row:
    """The value of "statefx" and of each other form over that of `base`. For bytes, pass `unit=mebibytes`."""
    others = {name: value / values[base] for name, value in values.items() if name not in ("statefx", base)}
    return Row(case, values["statefx"] / values[base], base=base, unit=unit(values[base]), others=others)


def stepper(step: Callable[..., Any], state: Any, *args: Any, calls: int = 1) -> Callable[[], Any]:
    """Runs `state, output = step(state, *args)` on its own donated copy of the state."""
    jitted = step if hasattr(step, "lower") else jax.jit(step, donate_argnums=0)
    box = [jax.tree.map(jnp.array, state)]

    def run() -> Any:
        for _ in range(calls):
            box[0], output = jax.block_until_ready(jitted(box[0], *args))
        return output

    return run


def compile_all(lowered: Mapping[Any, Any]) -> dict[Any, Any]:
    """Compiles on all cores. For an accelerator, compiling takes far longer than the timing."""
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(lowered, pool.map(lambda each: each.compile(), lowered.values())))


def queued(run: Callable[..., Any], *args: Any, calls: int = 8) -> Callable[[], Any]:
    """Makes several calls and waits for none, as a training loop does. A wait inside a call then shows."""

    def run_all() -> Any:
        for _ in range(calls):
            result = run(*args)
        return result

    return run_all


def assert_agree(label: str, got: Any, want: Any, tolerance: float = 0.03) -> None:
    """Compares norms on the device. The default tolerance is for bfloat16."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        error, size = map(float, _norms(a, b))
        assert error <= tolerance * size, f"{label}: the results differ by {error:.3g}, and their norm is {size:.3g}."


@jax.jit
def _norms(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    a, b = a.astype(jnp.float32).ravel(), b.astype(jnp.float32).ravel()
    return jnp.linalg.norm(a - b), jnp.linalg.norm(b)


def race_steps(steps: Mapping[str, Callable[[], Any]], calls: int, base: str, seconds: float = 2.0) -> dict[str, float]:
    """Each form races `base` alone: one that rewrites all the state would leave the others a cold cache."""
    times = {}
    for name in steps.keys() - {base}:
        pair = race({name: steps[name], base: steps[base]}, seconds if name == "statefx" else seconds / 4, least=3)
        times[name] = pair[name] / pair[base]
        if name == "statefx":
            unit = pair[base] / calls
    return {name: times.get(name, 1.0) * unit for name in steps}


def best_of(runs: Mapping[str, Callable[[], Any]], rounds: int = 3) -> dict[str, float]:
    """For work on the host, such as tracing and compiling: the least time of each, taken in turn."""
    times = dict.fromkeys(runs, math.inf)
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name] = min(times[name], time.perf_counter() - start)
    return times


def where(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(pred, a, b), true_fun(*operands), false_fun(*operands))


def normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape)


def temp_bytes(fun: Any, *args: Any) -> int:
    jitted = fun if hasattr(fun, "lower") else jax.jit(fun)
    return jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes
