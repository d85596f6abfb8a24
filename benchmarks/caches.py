"""Decoding with 32 slots and no `rate`. Half of the slots write one row of their own 2 MiB caches, which are donated.

For idle slots, all share 108 MiB of weights. The form by hand sorts the busy slots to the front and switches
between passes of 4, 8, 16 and 32.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from common import Row, mebibytes, ratio_row, stepper, where
from compare import race
from jax import lax

import statefx

TITLE = "Caches and idle slots"
SLOTS = 32


def normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape)


def masked_write(cache: jax.Array, busy: jax.Array, i: jax.Array, row: jax.Array) -> jax.Array:
    return cache.at[i].set(jnp.where(busy, row, cache[i]))


def attend(caches: list[jax.Array], query: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    keys, values = caches
    return caches, jax.nn.softmax(keys @ query) @ values


def cache_rows() -> Iterator[Row]:
    args = jnp.arange(SLOTS) % 2 == 0, jnp.arange(SLOTS), normal(0, SLOTS, 512)
    cache = jnp.zeros((SLOTS, 1024, 512))

    def write(cond: Any, c: jax.Array, busy: jax.Array, i: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
        return cond(busy, lambda: c.at[i].set(row), lambda: c), None

    def append_then_attend(cond: Any, cs: list[jax.Array], busy: jax.Array, i: jax.Array, row: jax.Array) -> Any:
        return attend(cond(busy, lambda: [c.at[i].set(row) for c in cs], lambda: cs), row)

    def guarded_whole(cond: Any, cs: list[jax.Array], busy: jax.Array, i: jax.Array, row: jax.Array) -> Any:
        return cond(busy, lambda: attend([c.at[i].set(row) for c in cs], row), lambda: (cs, row))

    decode_by_hand = lambda cs, busy, i, row: attend([masked_write(c, busy, i, row) for c in cs], row)
    cases: dict[str, tuple[Callable[..., Any], Callable[..., Any], Any]] = {
        "Write one row": (write, lambda *xs: (masked_write(*xs), None), cache),
        "Append to K and V in a branch, then attend": (append_then_attend, decode_by_hand, [cache, cache]),
        "Append and attend in a branch": (guarded_whole, decode_by_hand, [cache, cache]),
    }
    memory = []
    for label, (step, by_hand, state) in cases.items():
        forms = {"by hand": by_hand, "statefx": functools.partial(step, statefx.cond)}
        forms["jnp.where"] = functools.partial(step, where)
        jitted = {name: jax.jit(jax.vmap(form), donate_argnums=0) for name, form in forms.items()}
        runs = {name: stepper(form, state, *args, calls=4) for name, form in jitted.items()}
        # jnp.where races alone, since it flushes the processor's caches.
        times = race({"jnp.where": runs.pop("jnp.where")}, 0, 3) | race(runs)
        yield ratio_row(label, times, "by hand")
        sizes = {
            name: f.lower(state, *args).compile().memory_analysis().temp_size_in_bytes for name, f in jitted.items()
        }
        sizes["the caches"] = sum(x.nbytes for x in jax.tree.leaves(state))
        memory.append(ratio_row(f"{label}: temporary memory", sizes, "the caches", mebibytes))
    yield from memory


def layers(weights: Any, x: jax.Array) -> jax.Array:
    for up, down in weights:
        x = x + jax.nn.gelu(x @ up) @ down
    return x


def ladder(weights: Any, busy: jax.Array, x: jax.Array) -> jax.Array:
    order = jnp.argsort(~busy)

    def rung(size: int) -> jax.Array:
        slots = order[:size]
        return x.at[slots].set(jnp.where(busy[slots, None], layers(weights, x[slots]), x[slots]))

    return lax.switch((busy.sum() > jnp.array([4, 8, 16])).sum(), [functools.partial(rung, n) for n in (4, 8, 16, 32)])


def rows(_: Any) -> Iterator[Row]:
    yield from cache_rows()
    weights = [(normal(i, 768, 3072) / 28, normal(i + 9, 3072, 768) / 55) for i in range(6)]
    slot = lambda cond, weights, busy, x: cond(busy, lambda: layers(weights, x), lambda: x)
    forms = {
        "statefx": jax.jit(jax.vmap(functools.partial(slot, statefx.cond), (None, 0, 0))),
        "jnp.where": jax.jit(jax.vmap(functools.partial(slot, where), (None, 0, 0))),
        "by hand": jax.jit(ladder),
    }
    for count in 2, 8, 16, 32:
        args = weights, jnp.arange(SLOTS) < count, normal(0, SLOTS, 768)
        times = race({name: functools.partial(form, *args) for name, form in forms.items()})
        times["the better of the two"] = min(times["jnp.where"], times["by hand"])
        yield ratio_row(f"{count} of {SLOTS} slots busy", times, "the better of the two")
