"""A batched predicate: 1,024 lanes, and four shared 512x512 layers in one branch.

The branch is compiled twice, for a pass over some lanes and one over all, beside the code that gathers them. A gradient
does that for both its passes. A `rate` below 0.2 compiles one size, and is slower when every lane takes the branch.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import Plot, Row, best_of, ratio_row, where
from compare import race
from jax import lax

import statefx

TITLE = "A batched predicate"
LANES, WIDTH = 1024, 512
SHARES = 0.02, 0.1, 1.0  # Those in the table. The plot has more.


def inputs() -> tuple[list[jax.Array], jax.Array]:
    weights = jax.random.normal(jax.random.key(0), (4, WIDTH, WIDTH)) / WIDTH**0.5
    return list(weights), jax.random.normal(jax.random.key(1), (LANES, WIDTH))


def network(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    for w in weights:
        x = jnp.tanh(x @ w)
    return x


def forward(cond: Any, weights: Any, x: jax.Array, preds: jax.Array, looped: bool = False) -> jax.Array:
    lane = lambda pair: cond(pair[0], functools.partial(network, weights), lambda x: x, pair[1])
    return lax.map(lane, (preds, x)) if looped else jax.vmap(lane)((preds, x))


def gradient(fun: Callable[..., Any]) -> Callable[..., Any]:
    return jax.grad(lambda *args: (fun(*args) ** 2).sum(), (0, 1))


def taking(share: float) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).permutation(LANES) < round(share * LANES))


def rows(_: Any) -> Iterator[Row | Plot]:
    weights, x = inputs()
    forms = {"statefx": functools.partial(forward, statefx.cond), "jnp.where": functools.partial(forward, where)}
    # A low rate compiles the branch for one size, not two.
    rare = {"statefx with rate=0.1": functools.partial(forward, functools.partial(statefx.cond, rate=0.1))}
    slow = {
        "lax.map": functools.partial(forward, lax.cond, looped=True),
        "vmap(lax.cond)": functools.partial(forward, lax.cond),
    }
    curves: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for column, (label, wrap) in enumerate({"Forward": lambda f: f, "Gradient": gradient}.items()):
        jitted = {name: jax.jit(wrap(f)) for name, f in (forms | rare | slow).items()}
        # Every lane of vmap(lax.cond) does all the work, so once is enough; its gradient needs gigabytes.
        broadcast = functools.partial(jitted["vmap(lax.cond)"], weights, x, taking(0.1))
        fixed = {} if column else race({"vmap(lax.cond)": broadcast}, 0, 1)
        for share in sorted({*SHARES, 0.0, 0.25, 0.5, 0.75}):
            runs = {name: functools.partial(f, weights, x, taking(share)) for name, f in jitted.items()}
            times = race(
                {name: runs[name] for name in forms | (rare if share == 1 else {})}, 2 if share in SHARES else 0.5
            )
            times |= {} if column else race({"lax.map": runs["lax.map"]}, 0, 3) | fixed
            for name in "statefx", "jnp.where":
                curves.setdefault(label, {}).setdefault(name, []).append((100 * share, 1e3 * times[name]))
            if share in SHARES:
                yield ratio_row(f"{label}, {share:.0%} of the lanes", times, "jnp.where")
        compiles = {
            name: functools.partial(compile_afresh, wrap(f), weights, x, taking(0.1))
            for name, f in (forms | rare).items()
        }
        yield ratio_row(f"{label}, time to trace and compile", best_of(compiles, 5), "jnp.where")
    yield Plot("lanes", "Time against the share of lanes that take the branch", "lanes (%)", "ms", curves)

    conds: dict[str, Any] = {"statefx": statefx.cond, "jnp.where": where, "vmap(lax.cond)": lax.cond}
    values = jax.random.normal(jax.random.key(2), (1 << 20,))
    cheap = lambda cond: jax.jit(jax.vmap(lambda v: cond(v > 0, lambda v: 2 * v + 1, jnp.square, v)))
    times = race({name: functools.partial(cheap(cond), values) for name, cond in conds.items()}, 2)
    yield ratio_row("Cheap elementwise branches, a million lanes", times, "jnp.where")

    def nest(cond: Any, depth: int, w: jax.Array, x: jax.Array) -> jax.Array:
        return cond(x[depth] > 0, lambda: nest(cond, depth - 1, w, jnp.tanh(x @ w)), lambda: x) if depth else x

    for depth in 2, 4, 8:
        nests = {name: jax.vmap(functools.partial(nest, conds[name], depth), (None, 0)) for name in forms}
        times = best_of({name: functools.partial(compile_afresh, f, weights[0], x) for name, f in nests.items()}, 2)
        yield ratio_row(f"Time to compile conditionals nested {depth} deep", times, "jnp.where")


def compile_afresh(fun: Callable[..., Any], *args: Any) -> Any:
    return jax.jit(lambda *args: fun(*args)).lower(*args).compile()
