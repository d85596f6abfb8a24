"""A batched `switch` under `auto`, with no hint and with its true `rates`, beside each strategy forced.

The grid world has a dozen small rules, which move, paint or count. The buckets attend over a prefix of each lane's
cache. The prices are fitted to other sizes (`--tuning-half`).
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from common import Row, assert_agree, duration, normal
from compare import race

import statefx

TITLE = "Switches"
FORCED = "select", "gather", "loop"


class Case(NamedTuple):
    label: str
    branches: list[Callable[..., Any]]
    index: np.ndarray
    operands: tuple[jax.Array, ...]


def grid_world(lanes: int, side: int) -> Case:
    def move(step: tuple[int, int], grid: jax.Array, at: jax.Array) -> Any:
        to = jnp.clip(at + jnp.array(step), 0, side - 1)
        return grid, jnp.where(grid[to[0], to[1]] > 3, at, to)

    def paint(colour: int, grid: jax.Array, at: jax.Array) -> Any:
        return grid.at[at[0], at[1]].set((grid[at[0], at[1]] + colour) % 5), at

    def spread(axis: int, grid: jax.Array, at: jax.Array) -> Any:
        return jnp.where((jnp.roll(grid, 1, axis) == 2) & (grid == 0), 2, grid), at

    def find(colour: int, grid: jax.Array, at: jax.Array) -> Any:
        return grid, jnp.stack(jnp.divmod(jnp.argmax(grid == colour), side))

    rules = {move: [(0, 1), (1, 0), (0, -1), (-1, 0)], paint: [1, 2, 3, 4], spread: [0, 1], find: [1, 3]}
    branches = [functools.partial(rule, each) for rule, settings in rules.items() for each in settings]
    draw = np.random.default_rng(0).integers
    operands = jnp.asarray(draw(5, size=(lanes, side, side))), jnp.asarray(draw(side, size=(lanes, 2)))
    return Case(f"A grid world of {side} x {side}, {lanes:,} lanes", branches, draw(12, size=lanes), operands)


def small_layers(lanes: int, width: int) -> Case:
    layer = lambda w, x: jnp.tanh(x @ w)
    branches = [functools.partial(layer, normal(b, width, width) / width**0.5) for b in range(12)]
    index = np.random.default_rng(0).integers(12, size=lanes)
    return Case(f"A dozen layers of {width}, {lanes:,} lanes", branches, index, (normal(0, lanes, width),))


def formulas(lanes: int, width: int) -> Case:
    curves = jnp.sin, jnp.tanh, jnp.exp, jax.nn.softplus, jax.nn.softmax, jnp.cumsum
    branches = [lambda x, f=f, scale=scale: f(scale * x) for f in curves for scale in (0.5, -1)]
    index = np.random.default_rng(0).integers(12, size=lanes)
    return Case(f"A dozen formulas on {width}, {lanes:,} lanes", branches, index, (normal(0, lanes, width),))


def buckets(lanes: int, length: int) -> Case:
    def attend(prefix: int, keys: jax.Array, values: jax.Array, query: jax.Array) -> jax.Array:
        scores = jnp.einsum("hd,htd->ht", query, keys[:, :prefix])
        return jnp.einsum("ht,htd->hd", jax.nn.softmax(scores), values[:, :prefix])

    branches = [functools.partial(attend, length // part) for part in (16, 4, 1)]
    index = np.searchsorted([0.4, 0.93], np.linspace(0, 1, lanes))
    operands = normal(0, lanes, 4, length, 64), normal(1, lanes, 4, length, 64), normal(2, lanes, 4, 64) / 8
    return Case(f"Length buckets up to {length:,}, {lanes} lanes", branches, index, operands)


SIZES = {
    # Those to fit the prices to, and those to report.
    grid_world: ([(256, 8), (4096, 12), (512, 32)], [(128, 16), (1024, 9), (2048, 24)]),
    small_layers: ([(128, 16), (4096, 32)], [(512, 8), (1024, 64)]),
    formulas: ([(4096, 4), (256, 128)], [(1024, 16), (64, 512)]),
    buckets: ([(8, 2048), (32, 2048), (128, 128)], [(16, 4096), (64, 512)]),
}


def step(case: Case, **hints: Any) -> Any:
    return jax.jit(jax.vmap(lambda index, *operands: statefx.switch(index, case.branches, *operands, **hints)))


def rows(flags: Any) -> Iterator[Row]:
    for make, halves in SIZES.items():
        for sizes in halves[not flags.tuning_half]:
            case = make(*sizes)
            rates = np.bincount(case.index, minlength=len(case.branches)) / len(case.index)
            hints = {"auto": {}, "true rates": {"rates": rates.tolist()}} | {
                name: {"strategy": name} for name in FORCED
            }
            args = jnp.asarray(case.index), *case.operands
            runs = {name: functools.partial(step(case, **hint), *args) for name, hint in hints.items()}
            for name, run in runs.items():
                assert_agree(f"{case.label}, {name}", run(), runs["select"](), 1e-4)
            times = race(runs, 0.5)
            best = min(times[name] for name in FORCED)
            others = {name: time / best for name, time in times.items() if name != "auto"}
            picks = statefx.explain(step(case), *args).sites[0].lowering
            base = "the best forced strategy"
            yield Row(
                case.label,
                times["auto"] / best,
                base=base,
                unit=duration(best),
                others=others | {"auto picks": picks},
                heading="auto",
            )
