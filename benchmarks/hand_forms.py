"""Steps with no hints, beside what an expert would write for each.

The adapters are the gradient of a product of rank 16, one for each of 8 requests of 256 tokens; by hand the weights are
indexed. The experts are those [above](#experts), on 4,096 tokens; by hand each has room for 1.25 times its share, and
drops the rest. The decoder's step has grouped queries and a donated cache of [slots, length, heads, width]; by hand all
slots run. The unrolled layers are the gradient of 24 MLPs under one mask, and by hand that is `jnp.where`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import experts
import forms
import jax
import jax.numpy as jnp
from common import Row, assert_agree, best_of, mebibytes, normal, ratio_row, stepper, temp_bytes
from compare import race
from lanes import compile_afresh

import statefx

TITLE = "Beside an expert's form"


def compared(label: str, steps: forms.Forms, *args: Any) -> Iterator[Row]:
    jitted = {name: jax.jit(step) for name, step in steps.items()}
    assert_agree(label, jitted["statefx"](*args), jitted["by hand"](*args), 0.1)  # A capacity drops a few tokens.
    yield ratio_row(label, race({name: functools.partial(step, *args) for name, step in jitted.items()}, 2), "by hand")
    memory = {name: temp_bytes(step, *args) for name, step in jitted.items()}
    yield ratio_row("The same, temporary memory", memory, "by hand", mebibytes)


def decode(w: jax.Array, cache: Any, x: jax.Array, at: jax.Array) -> Any:
    slots = jnp.arange(len(x))
    keys, values = (rows.at[slots, at].set(jnp.einsum("bd,dhe->bhe", x, each)) for rows, each in zip(cache, w))
    scores = jnp.einsum("bhge,bshe->bhgs", x.reshape(len(x), 2, 2, -1), keys)
    is_written = jnp.arange(keys.shape[1]) <= at[:, None, None, None]
    mixed = jnp.einsum("bhgs,bshe->bhge", jax.nn.softmax(scores, where=is_written), values)
    return (keys, values), mixed.reshape(x.shape), at + 1


def idle_slots() -> Iterator[Row]:
    def ours(cache: Any, w: jax.Array, x: jax.Array, at: jax.Array, busy: jax.Array) -> Any:
        return statefx.when(busy, functools.partial(decode, w), cache, x, at)[:2]

    steps = {"statefx": ours, "by hand": lambda cache, w, x, at, _: decode(w, cache, x, at)[:2]}
    cache = normal(0, 16, 2048, 2, 64), normal(1, 16, 2048, 2, 64)
    args = cache, normal(2, 2, 256, 2, 64), normal(3, 16, 256), 100 * jnp.arange(16), jnp.arange(16) % 4 == 0
    runs = {name: stepper(step, *args) for name, step in steps.items()}
    assert_agree("Idle slots", runs["statefx"]()[::4], runs["by hand"]()[::4], 1e-4)
    yield ratio_row("A decoder's step, 4 of 16 slots busy", race(runs, 2), "by hand")
    memory = {name: temp_bytes(jax.jit(step, donate_argnums=0), *args) for name, step in steps.items()}
    memory["the cache"] = sum(rows.nbytes for rows in cache)
    yield ratio_row("A decoder's step, temporary memory", memory, "the cache", mebibytes)


def unrolled(layer: Callable[..., jax.Array], weights: list[forms.Weights], x: jax.Array, live: jax.Array) -> jax.Array:
    for w in weights:
        x = layer(w, x, live)
    return x


def rows(_: Any) -> Iterator[Row]:
    adapters = {
        "statefx": lambda w, x, which: statefx.dispatch(which, lambda w, x: x @ w[0] @ w[1], w, x),
        "by hand": lambda w, x, which: x @ w[0][which] @ w[1][which],
    }
    w = normal(0, 8, 1024, 16), normal(1, 8, 16, 1024)
    which = jnp.array([0, 3, 6, 2, 5, 1, 4, 0])
    yield from compared("An adapter for each request", forms.gradients(adapters), w, normal(2, 8, 256, 1024), which)

    routed = {name: experts.gradient(form) for name, form in forms.experts(capacity=1.25).items()}
    route = jax.random.randint(jax.random.key(3), (4096, 1), 0, 64)
    yield from compared("One of 64 experts, even routing", routed, experts.inputs(64)[0], normal(2, 4096, 128), route)
    yield from idle_slots()

    stacks = forms.gradients({name: functools.partial(unrolled, layer) for name, layer in forms.tokens().items()})
    args = [(normal(0, 128, 512), normal(1, 512, 128))] * 24, normal(2, 8, 128, 128), jnp.ones((8, 128), bool)
    compiles = {name: functools.partial(compile_afresh, stack, *args) for name, stack in stacks.items()}
    yield ratio_row("24 unrolled layers, time to trace and compile", best_of(compiles), "by hand")
