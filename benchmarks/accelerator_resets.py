"""A periodic reset as `select`, as `cond` and as `auto`, beside `jnp.where` and `lax.cond` behind a barrier.

A step reads 16 rows of a float32 state, multiplies them by a matrix, may write them back, and then resets the state on
every so many steps. Each form makes 256 steps, so the resets that fire are in its time. The steps are calls from Python
that are not waited for, or one `scan`. The prices are fitted to other sizes (`--tuning-half`).
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from accelerator_cases import lax_reset
from common import Row, assert_agree, compile_all, duration, mebibytes
from compare import race
from jax import lax

import statefx

TITLE = "A periodic reset on an accelerator"
WIDTH, ROWS, STEPS = 256, 16, 256
KIBIBYTES = {"reported": (64, 2 << 10, 16 << 10, 64 << 10, 1 << 20), "tuning": (32, 512, 8 << 10, 32 << 10, 256 << 10)}
PERIODS = 2, 16, 256
FORMS = "auto", "select", "cond", "jnp.where", "lax.cond"


class Case(NamedTuple):
    is_scanned: bool
    writes: bool
    kibibytes: int
    period: int


def step(case: Case, form: str, carry: tuple[jax.Array, ...], w: jax.Array) -> tuple[jax.Array, ...]:
    i, total, state = carry
    rows = lax.dynamic_slice_in_dim(state, i * ROWS % len(state), ROWS)
    if form == "lax.cond":
        rows, state = lax.optimization_barrier((rows, state))
    rows = jnp.tanh(rows @ w + 1)
    if case.writes:
        state = lax.dynamic_update_slice_in_dim(state, rows, (i + 1) * ROWS % len(state), 0)
    fires = (i > 0) & (i % case.period == 0)
    if form == "jnp.where":
        state = jnp.where(fires, 0, state)
    elif form == "lax.cond":
        state = lax_reset(fires, state)
    else:
        state = statefx.periodic_reset(i, state, every=case.period, strategy=form)
    return i + 1, total + rows, state


def start(kibibytes: int) -> tuple[jax.Array, ...]:
    return jnp.int32(1), jnp.zeros((ROWS, WIDTH)), jnp.full((kibibytes * 256 // WIDTH, WIDTH), 0.5)


def lower(case: Case, form: str, w: jax.Array) -> Any:
    one = functools.partial(step, case, form)
    scanned = lambda carry, w: lax.scan(lambda carry, _: (one(carry, w), None), carry, length=STEPS)[0]
    carry = jax.eval_shape(lambda: start(case.kibibytes))
    return jax.jit(scanned if case.is_scanned else one, donate_argnums=0).lower(carry, w)


def runner(case: Case, compiled: Any, w: jax.Array) -> Callable[[], Any]:
    carry = start(case.kibibytes)

    def run() -> Any:
        nonlocal carry
        for _ in range(1 if case.is_scanned else STEPS):
            carry = compiled(carry, w)
        return carry

    return run


def rows(flags: Any) -> Iterator[Row]:
    sizes = KIBIBYTES["tuning" if flags.tuning_half else "reported"][: 1 if jax.default_backend() == "cpu" else None]
    every = itertools.starmap(Case, itertools.product((False, True), (True, False), sizes, PERIODS))
    cases = [case for case in every if case.writes or case.period == PERIODS[-1]]
    w = jnp.asarray(np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / WIDTH)
    lowered = {(case, form): lower(case, form, w) for case in cases for form in FORMS}
    compiled, regrets = compile_all(lowered), []
    for case in cases:
        runs = {form: runner(case, compiled[case, form], w) for form in FORMS}
        want = runs["jnp.where"]()
        for form in set(FORMS) - {"jnp.where"}:
            assert_agree(f"{case}, {form}", runs[form](), want, 1e-3)
        times = {form: time / STEPS for form, time in race(runs, 0.15, least=3).items()}
        chosen = "cond" if "stablehlo.case" in lowered[case, "auto"].as_text() else "select"
        regrets.append(times[chosen] / min(times["select"], times["cond"]))
        label = f"{'Scan' if case.is_scanned else 'Calls'}, {'write' if case.writes else 'read'}"
        ratios = {form: times[form] / times["jnp.where"] for form in ("select", "cond", "lax.cond")}
        yield Row(
            f"{label}, {mebibytes(case.kibibytes << 10)}, every {case.period}",
            times["auto"] / times["jnp.where"],
            base="jnp.where",
            unit=duration(times["jnp.where"]),
            others=ratios | {"auto picks": chosen},
            heading="auto",
        )
    heading = "What auto picks, over the faster of select and cond"
    yield Row("The worst", max(regrets), heading=heading)
    yield Row("The geometric mean", statistics.geometric_mean(regrets), heading=heading)
