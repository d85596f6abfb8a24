"""Compares a package's function under `vmap` with and without `statefx.rewrite`."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from common import Row, ratio_row
from compare import race

import statefx

BASE = "plain vmap"

_calibrate_once = functools.cache(statefx.calibrate)


class Measured(NamedTuple):
    """By the name of each form."""

    results: dict[str, Any]
    run_seconds: dict[str, float]
    compile_seconds: dict[str, float]

    def row(self, case: str, needed: float | None = None) -> Row:
        """`needed` is the share of the trips under `vmap` that are not those of a finished lane."""
        timed = ratio_row(case, self.run_seconds, BASE)
        more = {"share of trips needed": needed} if needed is not None else {}
        more["statefx, to compile"] = self.compile_seconds["statefx"] / self.compile_seconds[BASE]
        return timed._replace(others={**timed.others, **more})


def measure(
    fun: Callable[..., Any],
    args: Sequence[Any],
    others: Mapping[str, Callable[..., Any]] | None = None,
    seconds: float = 2.0,
) -> Measured:
    """`fun` takes one lane of `args`. Each of `others` takes them whole."""
    forms = {"statefx": jax.vmap(statefx.rewrite(fun)), BASE: jax.vmap(fun), **(others or {})}
    _calibrate_once()  # A device is measured once and remembered, so that is no part of compiling.
    jax.eval_shape(forms[BASE], *args)  # Nor is what a package loads on first use.
    runs, compile_seconds = {}, {}
    for name, form in forms.items():
        jax.clear_caches()  # Or the later forms would find the package's jitted functions traced.
        start = time.perf_counter()
        runs[name] = functools.partial(jax.jit(form).lower(*args).compile(), *args)
        compile_seconds[name] = time.perf_counter() - start
    return Measured({name: run() for name, run in runs.items()}, race(runs, seconds, least=3), compile_seconds)


def one_by_one(fun: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {"lax.map": lambda *args: jax.lax.map(lambda lane: fun(*lane), args)}


def arrays(tree: Any) -> list[np.ndarray]:
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return [np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in jax.tree.leaves(tree)]


def assert_same(measured: Measured, tolerance: float = 1e-5) -> None:
    for got, want in zip(arrays(measured.results["statefx"]), arrays(measured.results[BASE]), strict=True):
        if np.issubdtype(want.dtype, np.inexact):
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, want)
