"""Random branches with no `rate`, each under `auto` and beside `jnp.where`, at shares of 0.02, 0.1, 0.5 and 1.

They are products, attention, pointwise chains, indexing and small loops, on 8 to 8,192 lanes. The figures are for 40
seeds. The prices are fitted to 40 others (`--tuning-half`), except for the rule for pointwise branches.
"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from common import Plot, Row, where
from compare import race
from jax import lax

import statefx

TITLE = "A sweep of branches"
SHARES = 0.02, 0.1, 0.5, 1.0
HALF = 40
MOST_FLOPS = 2e9  # For all lanes. It keeps a call under about 20 ms.


class Case(NamedTuple):
    label: str
    branch: Callable[[Any, jax.Array], jax.Array]  # From the shared values and a lane's own, to its new own.
    shared: Any
    own: jax.Array


def normal(rng: np.random.Generator, *shape: int) -> jax.Array:
    return jnp.asarray(rng.standard_normal(shape, np.float32))


def width(rng: np.random.Generator, least: int, most: float) -> int:
    return 2 ** int(rng.integers(int(np.log2(least)), max(int(np.log2(most)), int(np.log2(least))) + 1))


def products(rng: np.random.Generator, lanes: int) -> Case:
    depth = int(rng.integers(1, 5))
    d = width(rng, 32, min(2048, (MOST_FLOPS / (2 * depth * lanes)) ** 0.5))
    layers = lambda ws, x: functools.reduce(lambda x, w: jnp.tanh(x @ w), ws, x)
    return Case(
        f"{depth} layers of {d}", layers, [normal(rng, d, d) / d**0.5 for _ in range(depth)], normal(rng, lanes, d)
    )


def attention(rng: np.random.Generator, lanes: int) -> Case:
    d = width(rng, 16, 64)
    length = width(rng, 4, min(256, (MOST_FLOPS / (16 * d * lanes)) ** 0.5))

    def attend(ws: Any, x: jax.Array) -> jax.Array:
        q, k, v = (x @ w for w in ws)
        return x + jax.nn.softmax(q @ k.T / d**0.5) @ v

    weights = [normal(rng, d, d) / d**0.5 for _ in range(3)]
    return Case(f"attention over {length} x {d}", attend, weights, normal(rng, lanes, length, d))


def pointwise(rng: np.random.Generator, lanes: int) -> Case:
    d = width(rng, 4, 2**20 / lanes)
    choices = [jnp.tanh, jnp.sin, jnp.exp, jax.nn.gelu, jax.nn.softplus, jnp.square, jax.nn.standardize]
    chain = [choices[i] for i in rng.integers(len(choices), size=rng.integers(1, 9))]
    apply = lambda _, x: functools.reduce(lambda x, f: f(0.5 * x), chain, x)
    return Case(f"{len(chain)} pointwise steps on {d}", apply, None, normal(rng, lanes, d))


def indexing(rng: np.random.Generator, lanes: int) -> Case:
    d, kind = width(rng, 16, min(4096, 2**18 / lanes)), int(rng.integers(3))

    def index(table: jax.Array, x: jax.Array) -> jax.Array:
        at = (jnp.abs(x) * 1000).astype(int) % len(table)
        if kind == 0:
            return table[at].sum(1)
        return jnp.zeros_like(x).at[at % d].add(x) if kind == 1 else jnp.sort(x)

    return Case(f"{['lookup', 'histogram', 'sort'][kind]} of {d}", index, normal(rng, 4096, 8), normal(rng, lanes, d))


def small_loop(rng: np.random.Generator, lanes: int) -> Case:
    trips = width(rng, 4, 32)
    d = width(rng, 8, min(512, (MOST_FLOPS / (4 * trips * lanes)) ** 0.5))
    loop = lambda w, x: lax.fori_loop(0, trips, lambda _, h: jnp.tanh(h @ w + x), x)
    return Case(f"{trips} trips on {d}", loop, normal(rng, d, d) / d**0.5, normal(rng, lanes, d))


KINDS = products, attention, pointwise, indexing, small_loop


def case(seed: int) -> Case:
    rng = np.random.default_rng(seed)
    return KINDS[seed % len(KINDS)](rng, width(rng, 8, 8192))


def step(cond: Any, branch: Callable[..., jax.Array]) -> Any:
    lane = lambda shared, pred, x: cond(pred, lambda: branch(shared, x), lambda: x)
    return jax.jit(jax.vmap(lane, (None, 0, 0)))


def taking(lanes: int, share: float) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).permutation(lanes) < max(round(share * lanes), 1))


def lowering(each: Case) -> str:
    args = each.shared, taking(len(each.own), 1), each.own
    return statefx.explain(step(statefx.cond, each.branch), *args).sites[0].lowering


def ratios(each: Case) -> list[float]:
    forms = {"statefx": step(statefx.cond, each.branch), "where": step(where, each.branch)}
    found = []
    for share in SHARES:
        args = each.shared, taking(len(each.own), share), each.own
        np.testing.assert_allclose(*(form(*args) for form in forms.values()), rtol=1e-2, atol=1e-3)
        runs = {name: functools.partial(form, *args) for name, form in forms.items()}
        times = race(runs, 0.06, least=5)
        if times["statefx"] > 1.05 * times["where"]:  # Close to the limit, a short race is mostly noise.
            times = race(runs, 0.8, least=15)
        found.append(times["statefx"] / times["where"])
    return found


def lowerings_after_calibrating(cases: list[Case], busy_processes: int) -> list[str]:
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy_processes)]
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, STATEFX_CACHE_DIR=folder):
        try:
            statefx.calibrate()
        finally:
            for spinner in spinners:
                spinner.kill()
                spinner.wait()
        return list(map(lowering, cases))


def rows(flags: Any) -> Iterator[Row | Plot]:
    cases = [case(seed) for seed in range(HALF) if flags.tuning_half] or [case(HALF + seed) for seed in range(HALF)]
    quiet, busy = (lowerings_after_calibrating(cases, count) for count in (0, 6))
    results = []
    for each, chosen in zip(cases, quiet):
        results.append(ratios(each))
        figures = " ".join(f"{ratio:.2f}" for ratio in results[-1])
        print(f"{len(each.own):5} lanes, {each.label:28} {chosen:7} {figures}", file=sys.stderr, flush=True)
    every = [ratio for own in results for ratio in own]
    worst = max(range(len(cases)), key=lambda i: max(results[i]))
    yield Row("The worst", max(every), f"{cases[worst].label}, {len(cases[worst].own)} lanes", base="jnp.where")
    yield Row("The geometric mean", statistics.geometric_mean(every), base="jnp.where")
    changed = [f"{each.label} ({a}, then {b})" for each, a, b in zip(cases, quiet, busy) if a != b]
    yield Row("Lowerings that change after calibrating beside six busy processes", len(changed), "; ".join(changed))
    points = {
        kind.__name__.replace("_", " "): [point for own in results[k :: len(KINDS)] for point in zip(SHARES, own)]
        for k, kind in enumerate(KINDS)
    }
    caption = "Time over jnp.where for each branch of the sweep"
    yield Plot("sweep", caption, "share of lanes", "time over jnp.where", {"auto": points}, "log", "log", joined=False)
