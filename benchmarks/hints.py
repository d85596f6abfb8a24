"""The branches of the sweep with a true `rate` of 0.02, 0.1, 0.5 and 0.9, over the same branch with no hint.

Every other one is differentiated. A hint that leaves the program as it is counts as 1, and temporary memory under
64 KiB counts as that much. The prices are fitted to other seeds (`--tuning-half`).
"""

import functools
import statistics
import sys
from collections.abc import Iterator
from typing import Any

import jax
import sweep
from common import Row
from compare import race

import statefx

TITLE = "What a true rate costs"
RATES = 0.02, 0.1, 0.5, 0.9
HALF, LEAST_BYTES = 30, 64 << 10


def lowered(case: sweep.Case, is_gradient: bool, rate: float | None) -> Any:
    step = sweep.step(functools.partial(statefx.cond, rate=rate, name="branch"), case.branch)
    if is_gradient:
        step = jax.jit(jax.grad(lambda *args, step=step: (step(*args) ** 2).sum(), (0, 2)))
    return step.lower(case.shared, sweep.taking(len(case.own), 1), case.own)


def ratios(case: sweep.Case, is_gradient: bool) -> Iterator[tuple[float, float]]:
    """Of time and of memory, for each rate."""
    blind = lowered(case, is_gradient, None)
    compiled = functools.cache(lambda program: program.compile())
    for rate in RATES:
        live = sweep.taking(len(case.own), rate)
        hinted = lowered(case, is_gradient, float(live.mean()))
        if hinted.as_text() == blind.as_text():
            yield 1.0, 1.0
            continue
        steps = {"hint": compiled(hinted), "none": compiled(blind)}
        runs = {name: functools.partial(step, case.shared, live, case.own) for name, step in steps.items()}
        times = race(runs, 0.06, least=5)
        if times["hint"] > 1.05 * times["none"]:  # Close to the limit, a short race is mostly noise.
            times = race(runs, 0.8, least=15)
        memory = [max(step.memory_analysis().temp_size_in_bytes, LEAST_BYTES) for step in steps.values()]
        yield times["hint"] / times["none"], memory[0] / memory[1]


def rows(flags: Any) -> Iterator[Row]:
    found = []
    for seed in range(HALF) if flags.tuning_half else range(sweep.HALF, sweep.HALF + HALF):
        case, is_gradient = sweep.case(seed), seed % 2 == 1
        label = f"{case.label}, {len(case.own)} lanes" + ", gradient" * is_gradient
        own = list(ratios(case, is_gradient))
        print(
            f"{seed:3} {label:50}", *(f"{time:.2f}/{memory:.2f}" for time, memory in own), file=sys.stderr, flush=True
        )
        found += [(*each, f"{label}, rate {rate}") for each, rate in zip(own, RATES)]
    for k, name in enumerate(("time", "temporary memory")):
        worst = max(found, key=lambda each, k=k: each[k])
        yield Row(f"The worst {name}", worst[k], worst[2], base="no hint")
        yield Row(f"The geometric mean of {name}", statistics.geometric_mean(each[k] for each in found), base="no hint")
        yield Row(f"Of {len(found)} cases, those over 1.1 in {name}", sum(each[k] > 1.1 for each in found))
