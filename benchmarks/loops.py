"""`statefx.while_loop` under `vmap`, with `strategy="auto"`. In an uneven loop most lanes take a few trips and a
few take hundreds, unless the row says that the lengths are spread evenly. The heavy body is two layers of 768 units
with shared weights. The form by hand shrinks the batch by a factor of four at a time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from common import Row, best_of, ratio_row
from compare import race
from jax import lax

import statefx

TITLE = "Loops"
VMAP, MAP = "vmap(lax.while_loop)", "lax.map"


def normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape)


def uneven(lanes: int, most: int) -> jax.Array:
    return jnp.minimum(most, 2 / jax.random.uniform(jax.random.key(2), (lanes,))).astype(int)


def layers(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.tanh(jnp.tanh(x @ w) @ w)


def pointwise(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.tanh(w * x) + 0.1


def lane(while_loop: Callable[..., Any], body: Callable[..., Any], w: jax.Array, n: jax.Array, x: jax.Array) -> Any:
    return while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, body(w, s[1])), (n, x))[1]


def forms(body: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {
        "statefx": jax.vmap(functools.partial(lane, statefx.while_loop, body), (None, 0, 0)),
        VMAP: jax.vmap(functools.partial(lane, lax.while_loop, body), (None, 0, 0)),
        MAP: lambda w, n, x: lax.map(lambda row: lane(lax.while_loop, body, w, *row), (n, x)),
    }


def shrinking_by_hand(w: jax.Array, n: jax.Array, x: jax.Array) -> jax.Array:
    def step(s: Any) -> Any:
        return s[0] - 1, jnp.where(s[0][:, None] > 0, layers(w, s[1]), s[1])

    for size in (512, 128, 32, 8, 2):
        at = jnp.argsort(n <= 0)[:size]
        left, y = lax.while_loop(lambda s, size=size: (s[0] > 0).sum() > size // 4, step, (n[at], x[at]))
        n, x = n.at[at].set(left), x.at[at].set(y)
    return x


def timed(funs: dict[str, Callable[..., Any]], *args: Any, seconds: float = 0.5) -> dict[str, float]:
    return race({name: functools.partial(jax.jit(fun), *args) for name, fun in funs.items()}, seconds, least=3)


def over_the_better(case: str, times: dict[str, float]) -> Row:
    base = "the better of the two"
    return ratio_row(case, times | {base: min(times[VMAP], times[MAP])}, base)


def row_writes() -> Row:
    """Each of 32 lanes fills some rows of its own 2 MiB."""

    def own(while_loop: Callable[..., Any], n: jax.Array, x: jax.Array, rows: jax.Array) -> jax.Array:
        def trip(s: Any) -> Any:
            i, x, rows = s
            return i + 1, pointwise(0.5, x), rows.at[i].set(x)

        return while_loop(lambda s: s[0] < n, trip, (0, x, rows))[2]

    def by_hand(n: jax.Array, x: jax.Array, rows: jax.Array) -> jax.Array:
        def trip(s: Any) -> Any:
            i, x, rows = s
            live = (i < n)[:, None]
            return i + 1, jnp.where(live, pointwise(0.5, x), x), rows.at[:, i].set(jnp.where(live, x, rows[:, i]))

        return lax.while_loop(lambda s: (s[0] < n).any(), trip, (0, x, rows))[2]

    def runner(fun: Callable[..., jax.Array]) -> Callable[[], jax.Array]:
        jitted, box = jax.jit(fun, donate_argnums=2), [jnp.zeros((32, 1024, 512))]

        def run() -> jax.Array:
            box[0] = jitted(n, x, box[0])
            return box[0]

        return run

    n, x = jax.random.randint(jax.random.key(0), (32,), 1, 128), normal(1, 32, 512)
    times = race({"statefx": runner(jax.vmap(functools.partial(own, statefx.while_loop))), "by hand": runner(by_hand)})
    plain = runner(jax.vmap(functools.partial(own, lax.while_loop)))
    times |= best_of({VMAP: lambda: plain().block_until_ready()}, 2)
    return ratio_row("One row a trip written to 2 MiB a lane", times, "by hand")


def compile_time(case: str, body: Callable[..., Any], *args: Any) -> Row:
    def compile_afresh(name: str) -> None:
        jax.jit(forms(body)[name]).lower(*args).compile()

    times = best_of({name: functools.partial(compile_afresh, name) for name in ("statefx", VMAP, MAP)})
    return ratio_row(f"Time to compile, {case}", times, VMAP)


def rows(_: Any) -> Iterator[Row]:
    heavy = normal(0, 768, 768) / 28, uneven(512, 400), normal(1, 512, 768)
    times = timed(forms(layers) | {"by hand": shrinking_by_hand}, *heavy)
    yield ratio_row("512 uneven lanes, heavy body", times, VMAP)
    yield over_the_better("512 uneven lanes, heavy body", times)
    spread = jax.random.randint(jax.random.key(3), (256,), 1, 32)
    times = timed(forms(layers), heavy[0], spread, heavy[2][:256])
    yield over_the_better("256 lanes with lengths spread evenly, heavy body", times)

    half = jnp.float32(0.5)
    cheap = {"one number": (), "8 numbers": (8,), "256 numbers": (256,)}
    for name, shape in cheap.items():
        times = timed(forms(pointwise), half, uneven(8192, 400), normal(1, 8192, *shape))
        yield over_the_better(f"8,192 uneven lanes, cheap body on {name}", times)
    times = timed(forms(pointwise), half, uneven(512, 400), normal(1, 512, 8))
    remark = "JAX hands a batched program to another thread, and runs this lax.map in the caller's"
    yield over_the_better("512 uneven lanes, cheap body on 8 numbers", times)._replace(beside=remark)

    times = timed(forms(layers), heavy[0], jnp.full(128, 10), heavy[2][:128], seconds=2)
    yield ratio_row("128 even lanes, heavy body", times, VMAP)
    for name, shape in cheap.items():
        times = timed(forms(pointwise), half, jnp.full(512, 200), normal(1, 512, *shape))
        yield ratio_row(f"512 even lanes, cheap body on {name}", times, VMAP)
    yield compile_time("heavy body", layers, *heavy)
    yield compile_time("cheap body", pointwise, half, uneven(512, 400), normal(1, 512, 8))

    loops = {"statefx": statefx.while_loop, "lax.while_loop": lax.while_loop}
    for case, body, args in [
        ("heavy body", layers, (heavy[0], 100, heavy[2][0])),
        ("cheap body on 8 numbers", pointwise, (half, 20_000, normal(1, 8))),
        ("cheap body on 256 numbers", pointwise, (half, 20_000, normal(1, 256))),
    ]:
        times = timed({name: functools.partial(lane, loop, body) for name, loop in loops.items()}, *args)
        yield ratio_row(f"No vmap, {case}", times, "lax.while_loop")
    yield row_writes()
