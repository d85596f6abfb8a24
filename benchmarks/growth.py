"""The processor time to trace a gradient, over that for a quarter of the size. Four is linear.

"Memory" is the peak for a quarter of the size over that for a sixteenth. "Plain" is `lax.cond` or `lax.switch` for
leaves and branches, and the model without conditionals for layers.
"""

import functools
import gc
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from common import Row, duration
from tracing import Tracer, X, tracer, with_haiku, with_linen, with_nnx

import statefx

TITLE = "Growth of tracing"


def with_branches(switch: Any, count: int) -> Tracer:
    def loss(weights: list[jax.Array], x: jax.Array) -> Any:
        return switch(x.argmax(), [lambda w=w: jnp.tanh(w * x).sum() for w in weights]), None

    return tracer(loss, [X] * count, X)


def with_leaves(reset_if: Any, count: int) -> Tracer:
    return tracer(lambda state: (sum(reset_if(state[0] > 0, state)), None), [X[0]] * count)


def plain_reset(pred: jax.Array, state: list[jax.Array]) -> list[jax.Array]:
    return jax.lax.cond(pred, lambda: list(map(jnp.zeros_like, state)), lambda: state)


def with_layers(model: Callable[..., Tracer], cond: Any, count: int) -> Tracer:
    return model(cond, count, count // 10)


def peak_bytes(run: Tracer) -> int:
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def seconds(run: Tracer) -> float:
    gc.collect()
    start = time.process_time()
    run()
    return time.process_time() - start


def rows(_: Any) -> Iterator[Row]:
    layers = lambda model, **options: functools.partial(with_layers, functools.partial(model, **options))
    deep = "2,000 layers and 200 conditionals"
    cases: list[tuple[str, Callable[[Any, int], Tracer], int, Any, Any]] = [
        ("2,000 leaves", with_leaves, 2000, statefx.reset_if, plain_reset),
        ("64 branches", with_branches, 64, statefx.switch, jax.lax.switch),
        (f"Haiku, {deep}", layers(with_haiku), 2000, statefx.haiku.cond, None),
        (f"linen, {deep}", layers(with_linen), 2000, statefx.linen.cond, None),
        (f"NNX, {deep}", layers(with_nnx, whole=False), 2000, statefx.nnx.cond, None),
        ("The same with the whole model as operand", layers(with_nnx), 2000, statefx.nnx.cond, None),
    ]
    for label, make, size, ours, other in cases:
        tiny = make(ours, size // 16)
        tiny()
        times = {}
        for count in size // 4, size:
            times[count] = [seconds(make(form, count)) for form in (ours, other)]
        growth = [whole / quarter for quarter, whole in zip(*times.values())]
        # Tracking allocations is slow, so memory is compared one size down.
        memory = peak_bytes(make(ours, size // 4)) / peak_bytes(tiny)
        columns = {
            "Time": duration(times[size][0]),
            "Memory": memory,
            "Plain": growth[1],
            "Plain, time": duration(times[size][1]),
        }
        yield Row(label, growth[0], others=columns)
