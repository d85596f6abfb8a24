"""How the processor time and the memory of tracing grow. Four times the size should cost four times as much."""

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
    cases: list[tuple[str, Callable[[Any, int], Tracer], int, Any, str, Any]] = [
        ("2,000 leaves", with_leaves, 2000, statefx.reset_if, "lax.cond", plain_reset),
        ("64 branches", with_branches, 64, statefx.switch, "lax.switch", jax.lax.switch),
        (f"Haiku, {deep}", layers(with_haiku), 2000, statefx.haiku.cond, "no conditionals", None),
        (f"linen, {deep}", layers(with_linen), 2000, statefx.linen.cond, "no conditionals", None),
        (f"NNX, {deep}", layers(with_nnx, whole=False), 2000, statefx.nnx.cond, "no conditionals", None),
        ("The same with the whole model as operand", layers(with_nnx), 2000, statefx.nnx.cond, "no conditionals", None),
    ]
    for label, make, size, ours, name, other in cases:
        tiny = make(ours, size // 16)
        tiny()
        times = {}
        for count in size // 4, size:
            times[count] = [seconds(make(form, count)) for form in (ours, other)]
        growth = [whole / quarter for quarter, whole in zip(*times.values())]
        # Tracking allocations is slow, so memory is compared one size down.
        memory = peak_bytes(make(ours, size // 4)) / peak_bytes(tiny)
        beside = f"{duration(times[size][0])}; memory {memory:.3g}; {name} {growth[1]:.3g}, {duration(times[size][1])}"
        yield Row(label, growth[0], None, beside)
