"""Timing, and the rows of the table."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from compare import race

MIB = 1 << 20


class Row(NamedTuple):
    case: str
    figure: float
    target: float | None  # The most that the figure may be.
    beside: str
    slack: bool = False  # Met by the target's absolute allowance.

    def __str__(self) -> str:
        met = self.target is None or self.figure <= self.target or self.slack
        target = "" if self.target is None else f"{self.target:.3g}{'' if met else ' MISSED'}"
        return f"| {self.case} | {self.figure:.3g} | {target} | {self.beside} |"


def duration(seconds: float) -> str:
    return (
        f"{seconds * 1e6:.3g} us"
        if seconds < 1e-3
        else f"{seconds * 1e3:.3g} ms"
        if seconds < 1
        else f"{seconds:.3g} s"
    )


def ratio_row(case: str, times: Mapping[str, float], base: str, target: float | None) -> Row:
    """statefx's time over that of `base`, with the others' beside it."""
    others = (f"{name} {value / times[base]:.3g}" for name, value in times.items() if name not in ("statefx", base))
    return Row(
        case, times["statefx"] / times[base], target, ", ".join([f"1 = {base}, {duration(times[base])}", *others])
    )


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
