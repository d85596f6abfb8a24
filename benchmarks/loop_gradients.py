"""Reverse mode through `statefx.while_loop`, beside the checkpointed `while_loop` of Equinox with as many
checkpoints, and through `statefx.scan`. Needs Equinox."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox.internal
import grid_gradient
import jax
import jax.numpy as jnp
from common import MIB, Row, mebibytes, ratio_row
from compare import race
from loops import lane, layers, normal, pointwise, uneven

import statefx

TITLE = "Gradients of loops"


def loops(checkpoints: int) -> dict[str, Callable[..., Any]]:
    return {
        "statefx": functools.partial(statefx.while_loop, checkpoints=checkpoints),
        "Equinox": functools.partial(equinox.internal.while_loop, kind="checkpointed", checkpoints=checkpoints),
    }


def measured(funs: dict[str, Callable[..., Any]], *args: Any) -> tuple[dict[str, float], dict[str, float]]:
    """The time and the temporary memory of each."""
    compiled = {name: jax.jit(fun).lower(*args).compile() for name, fun in funs.items()}
    times = race({name: functools.partial(run, *args) for name, run in compiled.items()}, least=3)
    return times, {name: run.memory_analysis().temp_size_in_bytes for name, run in compiled.items()}


def gradient(while_loop: Callable[..., Any], body: Callable[..., Any]) -> Callable[..., Any]:
    return jax.grad(lambda w, n, x: lane(while_loop, body, w, n, x).sum(), (0, 2))


def gradient_of_batch(while_loop: Callable[..., Any]) -> Callable[..., Any]:
    batch = jax.vmap(functools.partial(lane, while_loop, layers), (None, 0, 0))
    return jax.grad(lambda *args: batch(*args).sum(), (0, 2))


def rows(_: Any) -> Iterator[Row]:
    w, near_one = normal(0, 256, 256) / 10, jnp.float32(0.999)

    def drift(w: jax.Array, x: jax.Array) -> jax.Array:
        return x + 1e-3 * pointwise(w, -x)

    for case, body, checkpoints, args in [
        ("200 trips of a heavy body", layers, 16, (w, 200, normal(1, 64, 256))),
        ("40 trips of a heavy body", layers, 32, (w, 40, normal(1, 64, 256))),
        ("2,000 trips on 4,096 numbers", drift, 32, (near_one, 2000, normal(1, 4096))),
        ("2,000 trips on 8 numbers", drift, 32, (near_one, 2000, normal(1, 8))),
    ]:
        times, memory = measured({name: gradient(loop, body) for name, loop in loops(checkpoints).items()}, *args)
        yield ratio_row(f"Time, {case}, {checkpoints} checkpoints", times, "Equinox")
        yield ratio_row(f"Memory, {case}, {checkpoints} checkpoints", memory, "Equinox", unit=mebibytes)

    args = w, uneven(256, 100), normal(1, 256, 256)
    times, _ = measured({name: gradient_of_batch(loop) for name, loop in loops(16).items()}, *args)
    yield ratio_row("Time, grad of a vmap of 256 uneven lanes", times, "Equinox")
    args = w, uneven(256, 100)[:32], normal(1, 32, 256)
    each = {name: jax.vmap(gradient(loop, layers), (None, 0, 0)) for name, loop in loops(16).items()}
    yield ratio_row("Time, vmap of a grad of 32 uneven lanes", measured(each, *args)[0], "Equinox")

    base = "lax.scan, step checkpointed"
    grids = {
        "statefx": grid_gradient.gradient(statefx.cond, 4000, scan=functools.partial(statefx.scan, checkpoints=90)),
        base: grid_gradient.gradient(statefx.cond, 4000, jax.checkpoint),
    }
    times, memory = measured(grids, jnp.float32(0.2), jax.random.uniform(jax.random.key(0), (grid_gradient.SIDE,) * 2))
    case = "4,000 steps of a 128x128 grid with statefx.scan and 90 checkpoints"
    yield ratio_row(f"Time, {case}", times, base)
    yield Row(f"MiB of temporary memory, {case}", memory["statefx"] / MIB, others={base: memory[base] / MIB})
