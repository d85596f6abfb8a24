"""The steps that are timed on an accelerator, and counted for an absent one."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import forms
import jax
import jax.numpy as jnp
import optax
from jax import lax

import statefx
import statefx.optax


class Case(NamedTuple):
    label: str
    forms: forms.Forms
    inputs: Callable[[], tuple[Any, ...]]
    has_state: bool = False  # Then the first argument is donated, and the first result is its next value.
    checked: Callable[[Any], Any] = lambda results: results  # The part that all forms must agree on.


def noise(*shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
    return jax.random.normal(jax.random.key(len(shape)), shape, dtype) / shape[-min(len(shape), 2)] ** 0.5


def share(rate: float, *shape: int) -> jax.Array:
    return jax.random.bernoulli(jax.random.key(0), rate, shape)


def lax_reset(fires: jax.Array, state: jax.Array) -> jax.Array:
    return lax.cond(fires, jnp.zeros_like, lambda state: state, state)


def read_then_reset(reset: Any, state: jax.Array, i: jax.Array, w: jax.Array, barrier: bool = False) -> Any:
    rows = lax.dynamic_slice_in_dim(state, i, 96)
    if barrier:
        rows, state = lax.optimization_barrier((rows, state))
    return reset(i % 4000 == 0, state), jnp.tanh(rows @ w).sum()


def attend(query: jax.Array, keys: jax.Array) -> jax.Array:
    return jnp.einsum("ht,htd->hd", jax.nn.softmax(jnp.einsum("hd,htd->ht", query, keys)), keys)


def adam_step(optimizer: Any, state: Any, grads: Any) -> Any:
    updates, optimizer_state = optimizer.update(grads, state[1], state[0])
    return (optax.apply_updates(state[0], updates), optimizer_state), None


def cases(shrink: int = 1) -> Iterator[Case]:
    """At `shrink=1` each fills a GPU of the H100's class. Widths and counts are divided by it."""
    width, count = 2048 // shrink, 2048 // shrink
    yield Case(
        "Read, then a reset that does not fire",
        {
            "statefx": functools.partial(read_then_reset, statefx.reset_if),
            "by hand": functools.partial(read_then_reset, lax_reset),
            "expert": functools.partial(read_then_reset, lax_reset, barrier=True),
        },
        lambda: (noise(128 * count, width // 2, dtype=float), jnp.int32(7), noise(width // 2, width // 2, dtype=float)),
        has_state=True,
    )
    resets = {
        "statefx": lambda cache, done: (statefx.reset_if(done, cache, axis=0), None),
        "by hand": lambda cache, done: (jnp.where(done[:, None, None], 0, cache), None),
    }
    yield Case("A reset of 1 row in 64", resets, lambda: (noise(64, 2 * count, width), jnp.arange(64) == 5), True)

    weights = lambda *lead, hidden: (noise(*lead, width, hidden), noise(*lead, hidden, width))
    batch = lambda rate: (noise(16, count, width), share(rate, 16, count))
    tokens = forms.tokens() | {"expert": forms.gathered_tokens(0.125)}
    layer = lambda rate: lambda: (weights(hidden=4 * width), *batch(rate))
    yield Case("A tenth of the tokens", tokens, layer(0.1))
    yield Case("The same, gradient", forms.gradients(tokens), layer(0.1))
    yield Case("The same, all tokens", forms.gradients(forms.tokens()), layer(1.0))
    head = lambda expert: forms.gradients(forms.head() | {"expert": expert})
    words = lambda rate: lambda: (noise(width, 16 * width), *batch(rate))
    yield Case("A head's gradient, a quarter live", head(forms.gathered_head(0.3125)), words(0.25))
    yield Case("A head's gradient, all live", head(forms.tiled_head), words(1.0))
    route = lambda: jax.random.randint(jax.random.key(0), (8 * count, 8), 0, 64)
    yield Case(
        "Experts' gradient, 8 of 64",
        forms.gradients(forms.experts() | {"expert": forms.experts(capacity=1.25)["by hand"]}),
        lambda: (weights(64, hidden=width // 2), noise(8 * count, width), route()),
    )

    slots = {
        "statefx": jax.vmap(lambda live, query, keys: statefx.when(live, lambda query: attend(query, keys), query)),
        "by hand": jax.vmap(lambda live, query, keys: jnp.where(live, attend(query, keys), query)),
    }
    yield Case(
        "A quarter of 64 decode slots",
        slots,
        lambda: (share(0.25, 64), noise(64, 16, 128), noise(64, 16, 2 * count, 128)),
    )
    trips = lambda: jnp.where(share(0.03, 8 * count), 40, 2)
    yield Case("Uneven loops", forms.loops(), lambda: (weights(hidden=4 * width), noise(8 * count, width), trips()))

    guarded, adam = statefx.optax.skip_spikes(optax.adam(1e-3)), optax.adam(1e-3)
    params = lambda: [noise(2 * width, 2 * width, dtype=float) for _ in range(8)]

    def by_hand(state: Any, grads: Any) -> Any:
        (new, inner), _ = adam_step(adam, (state[0], state[1].inner_state), grads)
        both = new, state[1]._replace(inner_state=inner)
        return optax.tree.where(jnp.isfinite(optax.tree.norm(grads)), both, state), None

    steps = {"statefx": functools.partial(adam_step, guarded), "by hand": by_hand}
    inputs = lambda: ((params(), guarded.init(params())), params())
    yield Case("Adam, skipping spikes", steps, inputs, has_state=True, checked=lambda results: results[0][0])
