"""Random branches in bfloat16 at an accelerator's sizes, under `auto` and beside `jnp.where`.

They are MLPs, attention within each lane, and pointwise chains. Each cell has the time when 2%, 10%, 50% and all of the
lanes take the branch. The prices are fitted to other seeds (`--tuning-half`).
"""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import forms
import jax
import jax.numpy as jnp
import numpy as np
from common import Row, assert_agree, compile_all, duration, queued, where
from compare import race
from sweep import SHARES, step, taking, width

import statefx

TITLE = "A sweep of branches on an accelerator"
HALF, CALLS, RATE = 12, 4, 0.1
CONDS = {
    "jnp.where": where,
    "auto": statefx.cond,
    "gather": functools.partial(statefx.cond, strategy="gather"),
    "rate": functools.partial(statefx.cond, rate=RATE),
}


class Case(NamedTuple):
    label: str
    branch: Callable[[Any, jax.Array], jax.Array]  # From the weights and a lane's value, to its new value.
    weights: list[tuple[int, int]]  # Their shapes.
    lanes: tuple[int, ...]  # The shape of all lanes' values.


def attend(weights: Any, x: jax.Array) -> jax.Array:
    q, k, v = (x @ w for w in weights)
    return x + jax.nn.softmax(q @ k.T / x.shape[1] ** 0.5) @ v


def case(seed: int, shrink: int) -> Case:
    rng = np.random.default_rng(seed)
    if seed % 4 == 0:
        lanes, length, d = width(rng, 16, 1024) // shrink + (shrink > 1), width(rng, 64, 512), width(rng, 128, 512)
        return Case(f"Attention over {length} x {d}", attend, [(d, d)] * 3, (lanes, length, d))
    if seed % 12 == 1:
        lanes, d = width(rng, 4096, 65536) // shrink, width(rng, 256, 4096)
        return Case(f"Pointwise on {d}", lambda _, x: jax.nn.gelu(jnp.sin(x)), [], (lanes, d))
    lanes, d = width(rng, 512, 65536) // shrink, width(rng, 256, 4096) // shrink
    return Case(f"An MLP of {d}", lambda w, x: x + forms.mlp(w, x), [(d, 4 * d), (4 * d, d)], (lanes, d))


def inputs(each: Case) -> tuple[list[jax.Array], jax.Array]:
    noise = lambda shape: jax.random.normal(jax.random.key(shape[0]), shape, jnp.bfloat16)
    return [noise(shape) / shape[0] ** 0.5 for shape in each.weights], noise(each.lanes)


def rows(flags: Any) -> Iterator[Row]:
    shrink = 128 if jax.default_backend() == "cpu" else 1
    cases = [case(seed + (0 if flags.tuning_half else HALF), shrink) for seed in range(HALF)]
    lowered = {}
    for k, each in enumerate(cases):
        lowered[k, "inputs"] = jax.jit(functools.partial(inputs, each)).lower()
        weights, x = lowered[k, "inputs"].out_info
        for name, cond in CONDS.items():
            lowered[k, name] = step(cond, each.branch).lower(weights, taking(len(x), 1), x)
    compiled, every, hinted = compile_all(lowered), [], []
    for k, each in enumerate(cases):
        (weights, x), times = compiled[k, "inputs"](), {}
        for share in SHARES:
            runs = {name: queued(compiled[k, name], weights, taking(len(x), share), x, calls=CALLS) for name in CONDS}
            for name, run in runs.items():
                assert_agree(f"{each.label}, {name}", run(), runs["jnp.where"]())
            times[share] = race(runs, 0.1, least=3)
        ratios = lambda name, times=times: [own[name] / own["jnp.where"] for own in times.values()]
        every += ratios("auto")
        hinted.append(times[RATE]["rate"] / times[RATE]["auto"])
        others = {name: " / ".join(f"{ratio:.2f}" for ratio in ratios(name)) for name in ("auto", "gather")}
        others[f"rate={RATE}, at that share"] = f"{times[RATE]['rate'] / times[RATE]['jnp.where']:.2f}"
        label, unit = f"{each.label}, {len(x):,} lanes", duration(times[1.0]["jnp.where"] / CALLS)
        yield Row(label, max(ratios("auto")), base="jnp.where", unit=unit, others=others, heading="auto, at worst")
    yield Row("auto over jnp.where, at worst", max(every))
    yield Row("auto over jnp.where, the geometric mean", statistics.geometric_mean(every))
    yield Row("A true rate over no hint, at worst", max(hinted))
