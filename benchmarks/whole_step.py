"""Tuning against trying every combination of lowerings, and compiling with a large constant.

The order of close plans changes from run to run.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import Row, best_of, ratio_row, stepper
from compare import race
from jax import lax
from lanes import compile_afresh

import statefx

TITLE = "Tuning and constants"
EVERY = 4


def two_buffers(state: Any, i: jax.Array) -> tuple[Any, None]:
    small, large = state
    small = statefx.periodic_reset(i, jnp.sin(small) + 1, every=EVERY, name="small")
    return (small, statefx.periodic_reset(i, large.at[:64].add(small), every=EVERY, name="large")), None


def decay(state: Any, i: jax.Array) -> tuple[Any, None]:
    """All of the state is rewritten anyway, so a select can ride along."""
    first = statefx.periodic_reset(i, state[0], every=EVERY, name="first") * 0.9 + 1
    return (first, statefx.periodic_reset(i, state[1], every=EVERY, name="second") * 0.9 + first), None


def inner_loop(state: Any, i: jax.Array) -> tuple[Any, None]:
    def body(carry: Any, j: jax.Array) -> tuple[Any, None]:
        a = statefx.periodic_reset(j, carry[0] + 1, every=EVERY, name="a")
        return (a, statefx.periodic_reset(j, carry[1] + a, every=EVERY, name="b")), None

    return lax.scan(body, state, i + jnp.arange(500))


def early_exit(state: Any, _: jax.Array) -> tuple[Any, jax.Array]:
    w, xs = state

    def lane(x: jax.Array) -> jax.Array:
        x = statefx.cond(x[0] > 1.5, lambda: jnp.tanh(x @ w) @ w, lambda: x, name="rare")
        return statefx.cond(x[1] > -2.5, lambda: jnp.tanh(x @ w), lambda: x, name="common")

    return state, jax.vmap(lane)(xs)


def tuned(name: str, step: Callable[..., Any], state: Any) -> Row:
    jitted = jax.jit(step, donate_argnums=0)
    plan = statefx.tune(jitted, state, jnp.int32(1), progress=False)

    def over_a_period(lowerings: tuple[str, ...]) -> Callable[[], Any]:
        entries = {k: dataclasses.replace(e, lowering=x) for (k, e), x in zip(plan.entries.items(), lowerings)}
        planned = statefx.Plan(entries, plan.device).apply(jitted)
        counts = itertools.cycle([jnp.int32(i + 1) for i in range(EVERY)])
        return stepper(_Counting(planned, counts), state, calls=EVERY)

    everything = itertools.product(*(entry.seconds for entry in plan.entries.values()))
    runs = {"+".join(lowerings): over_a_period(lowerings) for lowerings in everything}
    times = race(runs, 2, least=15)
    chosen, auto = ("+".join(getattr(e, field) for e in plan.entries.values()) for field in ("lowering", "automatic"))
    forms = {"statefx": times[chosen], "auto": times[auto], "the best plan": min(times.values())}
    per_step = {form: seconds / EVERY for form, seconds in forms.items()}
    return ratio_row(f"Tuned, of {len(runs)} plans: {name}", per_step, "the best plan")


class _Counting:
    """A jitted step that supplies its own step number."""

    def __init__(self, jitted: Any, counts: Iterator[jax.Array]) -> None:
        self.jitted, self.counts, self.lower = jitted, counts, jitted.lower

    def __call__(self, state: Any) -> Any:
        return self.jitted(state, next(self.counts))


def rows(_: Any) -> Iterator[Row]:
    yield tuned("a small and a large buffer", two_buffers, (jnp.ones(64), jnp.ones(1 << 22)))
    yield tuned("state that decays", decay, (jnp.ones(1 << 21), jnp.ones(1 << 21)))
    yield tuned("tiny resets in a scan", inner_loop, (jnp.ones(256), jnp.ones(256)))
    w, xs = jax.random.normal(jax.random.key(0), (2, 512, 256))
    yield tuned("a rare and a common branch under vmap", early_exit, (w[:256] / 16, xs))

    size = 100_000
    indices = np.random.default_rng(0).integers(size, size=(10_000_000, 2), dtype=np.int32)
    args = jax.ShapeDtypeStruct((len(indices),), jnp.float32), jax.ShapeDtypeStruct((size,), jnp.float32)

    def product(indices: Any, values: jax.Array, x: jax.Array) -> jax.Array:
        indices = jnp.asarray(indices)
        return jnp.zeros(size).at[indices[:, 0]].add(values * x[indices[:, 1]])

    def hoisted() -> Any:
        open_fun, consts = statefx.hoist_constants(functools.partial(product, indices), *args)
        return compile_afresh(open_fun, consts, *args)

    plain = lambda: compile_afresh(functools.partial(product, indices), *args)
    shielded = lambda: compile_afresh(lambda *args: product(statefx.constant(indices), *args), *args)
    times = best_of({"statefx": shielded, "closed over": plain}, 2)
    yield ratio_row(
        "Compiling over 10M x 2 indices, with constant",
        times,
        "closed over",
    )
    times = best_of({"statefx": hoisted, "passed by hand": lambda: compile_afresh(product, indices, *args)})
    yield ratio_row("The same with hoist_constants, its own time included", times, "passed by hand")
