"""Timing, and what a group of benchmarks yields.

A group is a module with a `TITLE`, a docstring that becomes its text in docs/benchmarks.md, and a function
`rows(flags)` that yields `Row`s and `Plot`s. Rows with the same `base` share a table, with a column for each form.
"""

import math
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
