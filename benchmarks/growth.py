"""How the processor time and the memory of tracing grow. Four times the size should cost four times as much."""

import functools
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from common import Row, duration
from tracing import Tracer, X, tracer, with_haiku, with_linen, with_nnx

import statefx


def with_branches(count: int) -> Tracer:
    def loss(weights: list[jax.Array], x: jax.Array) -> Any:
        return statefx.switch(x.argmax(), [lambda w=w: jnp.tanh(w * x).sum() for w in weights]), None

    return tracer(loss, [X] * count, X)


def with_leaves(count: int) -> Tracer:
    return tracer(lambda state: (sum(statefx.reset_if(state[0] > 0, state)), None), [X[0]] * count)


def peak_bytes(run: Tracer) -> int:
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def seconds(run: Tracer) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def rows(_: Any) -> Iterator[Row]:
    cases: dict[str, Callable[[int], Tracer]] = {
        "2,000 leaves": lambda part: with_leaves(2000 // part),
        "64 branches": lambda part: with_branches(64 // part),
    }
    for label, model, cond in [
        ("Haiku", with_haiku, statefx.haiku.cond),
        ("linen", with_linen, statefx.linen.cond),
        ("NNX", with_nnx, statefx.nnx.cond),
    ]:
        cases[f"{label}, 2,000 layers and 200 conditionals"] = functools.partial(scaled, model, cond)
    for label, make in cases.items():
        tiny, quarter, whole = map(make, (16, 4, 1))
        tiny()
        times = [seconds(quarter), seconds(whole)]
        # Tracking allocations is slow, so memory is compared one size down.
        memory = peak_bytes(quarter) / peak_bytes(tiny)
        beside = f"{duration(times[1])}; memory, a quarter over a sixteenth, {memory:.3g}"
        yield Row(f"{label}, over a quarter of that", times[1] / times[0], None, beside)


def scaled(model: Callable[..., Tracer], cond: Any, part: int) -> Tracer:
    return model(cond, 2000 // part, 200 // part)
