"""A step writes to or reads large state, and a reset of that state does not fire.

`jnp.where` is nearly free where XLA can fuse it with an update in place, as for the one row, and rewrites all the state
elsewhere. "Rewriting the state" multiplies it by a mask. Before JAX 0.12, `lax.cond` also copies the state when the
no-op is its true branch.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from common import MIB, Row, race_steps, ratio_row, stepper, where
from jax import lax

import statefx

TITLE = "A reset that does not fire"
WIDTH, ROWS, CALLS = 256, 64, 10
Reset = Callable[[Any, jax.Array], jax.Array]


def keep(memory: jax.Array) -> jax.Array:
    return memory


def forms(noop_first: bool = False) -> dict[str, Reset]:
    def using(cond: Callable[..., Any]) -> Reset:
        if noop_first:
            return lambda fires, memory: cond(~fires, keep, jnp.zeros_like, memory)
        return lambda fires, memory: cond(fires, jnp.zeros_like, keep, memory)

    conds: dict[str, Any] = {"statefx": statefx.cond, "lax.cond": lax.cond, "jnp.where": where}
    return {"no reset": lambda _, memory: memory} | {name: using(cond) for name, cond in conds.items()}


def read(memory: jax.Array, i: jax.Array) -> jax.Array:
    return lax.dynamic_slice_in_dim(memory, i, ROWS)


def write(memory: jax.Array, i: jax.Array, rows: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(memory, rows, i, 0)


def write_then_reset(reset: Reset, memory: jax.Array, i: jax.Array, w: jax.Array) -> tuple[jax.Array, Any]:
    return reset(i % 5000 == 0, write(memory, i, jnp.tanh(read(memory, i + ROWS) @ w))), None


def scanned(reset: Reset, memory: jax.Array, i: jax.Array, w: jax.Array) -> tuple[jax.Array, Any]:
    return lax.scan(lambda memory, i: write_then_reset(reset, memory, i, w), memory, i + jnp.arange(4))


def read_then_reset(reset: Reset, memory: jax.Array, i: jax.Array, w: jax.Array) -> tuple[jax.Array, Any]:
    rows = read(memory, i)
    return reset(i % 5000 == 0, memory), jnp.tanh(rows @ w)


def under_grad(reset: Reset, memory: jax.Array, i: jax.Array, w: jax.Array) -> tuple[jax.Array, Any]:
    def loss(w: jax.Array) -> tuple[jax.Array, jax.Array]:
        new = reset(i % 5000 == 0, write(memory, i, jnp.tanh(w[:ROWS] @ w)))
        return (read(new, i - 2) ** 2).sum(), new

    return jax.grad(loss, has_aux=True)(w)[::-1]


def rows(_: Any) -> Iterator[Row]:
    cases: list[tuple[str, Any, int, bool]] = [
        ("Write, then reset 64 MiB", write_then_reset, 64, False),
        ("The same, the no-op as the true branch", write_then_reset, 64, True),
        ("Write, then reset 256 MiB", write_then_reset, 256, False),
        ("Write, then reset 64 MiB, in scan", scanned, 64, False),
        ("The same, the no-op as the true branch", scanned, 64, True),
        ("Read, then reset 64 MiB", read_then_reset, 64, False),
        ("Write, reset 64 MiB, read, under grad", under_grad, 64, False),
    ]
    for case, step, mib, noop_first in cases:
        args = jnp.ones((mib * MIB // 4 // WIDTH, WIDTH)), jnp.int32(7), jnp.eye(WIDTH)
        steps = {name: stepper(functools.partial(step, f), *args, calls=CALLS) for name, f in forms(noop_first).items()}
        yield ratio_row(case, race_steps(steps, CALLS, "no reset", 1.0), "no reset")

    memory, done = jnp.ones((64, MIB // 4)), jnp.arange(64) == 5
    by_row = {
        "statefx": lambda memory, done: (statefx.reset_if(done, memory, axis=0), None),
        "rewriting the state": lambda memory, done: (memory * ~done[:, None], None),
        "jnp.where": lambda memory, done: (jnp.where(done[:, None], 0, memory), None),
    }
    steps = {name: stepper(step, memory, done, calls=CALLS) for name, step in by_row.items()}
    base = "rewriting the state"
    yield ratio_row("One row of 64 in 64 MiB", race_steps(steps, CALLS, base), base)
