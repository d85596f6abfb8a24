"""Array predicates in batch-first code, with no `rate`.

The head is the gradient of a cross-entropy over 8,192 words, for 16 x 128 tokens of width 128. "Top-k by hand" gathers
a fixed number of tokens, the fewest that hold the live ones. Decoding has 16 rows and a cache of 128 MiB, with its four
layers first and scanned over; the masked step runs every row and drops the idle rows' writes.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import Row, best_of, mebibytes, normal, ratio_row, stepper, temp_bytes
from compare import race
from jax import lax
from lanes import compile_afresh

import statefx

TITLE = "Masks"


def token_loss(w: jax.Array, h: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(h @ w, targets)


def heads(most: int) -> dict[str, Any]:
    def by_mask(w: jax.Array, h: jax.Array, targets: jax.Array, live: jax.Array) -> jax.Array:
        return statefx.cond(live, functools.partial(token_loss, w), lambda *_: 0.0, h, targets)

    def by_vmap(w: jax.Array, *args: jax.Array) -> jax.Array:
        token = lambda h, target, live: statefx.cond(live, lambda: token_loss(w, h, target), lambda: 0.0)
        return jax.vmap(jax.vmap(token))(*args)

    def by_hand(w: jax.Array, h: jax.Array, targets: jax.Array, live: jax.Array) -> jax.Array:
        flags, picked = lax.top_k(live.ravel().astype(float), most)
        return flags * token_loss(w, h.reshape(live.size, -1)[picked], targets.ravel()[picked])

    forms = {"statefx": by_mask, "jnp.where": lambda *args: jnp.where(args[3], token_loss(*args[:3]), 0)}
    forms |= {"statefx under vmap": by_vmap, "top-k by hand": by_hand}
    return {name: jax.grad(lambda *args, f=f: f(*args).sum(), (0, 1)) for name, f in forms.items()}


def decoders(w: jax.Array) -> dict[str, Any]:
    attend = lambda keys, x: x + jax.nn.softmax(keys @ x) @ keys

    def masked(cache: jax.Array, x: jax.Array, at: jax.Array, live: jax.Array) -> Any:
        def layer(i: jax.Array, carry: Any) -> Any:
            places = i, jnp.arange(len(x)), jnp.where(live, at, cache.shape[2])
            new = carry[0].at[places].set(carry[1] @ w[i], mode="drop")
            return new, jax.vmap(attend)(new[i], carry[1])

        new, y = lax.fori_loop(0, len(w), layer, (cache, x))
        return new, jnp.where(live[:, None], y, x)

    def row(cache: jax.Array, x: jax.Array, at: jax.Array, live: jax.Array) -> Any:
        layer = lambda x, own: (attend(keys := own[1].at[at].set(x @ own[0]), x), keys)
        return statefx.when(live, lambda cache, x: lax.scan(layer, x, (w, cache))[::-1], cache, x)

    return {"statefx": jax.vmap(row, (1, 0, 0, 0), (1, 0)), "masked": masked}


def rows(_: Any) -> Iterator[Row]:
    order = jnp.asarray(np.random.default_rng(0).permutation(2048).reshape(16, 128))
    for label, count in ("a quarter", 512), ("all", 2048):
        args = normal(0, 128, 8192) / 11, normal(1, 16, 128, 128), jnp.ones((16, 128), int), order < count
        runs = {name: functools.partial(jax.jit(form), *args) for name, form in heads(count).items()}
        np.testing.assert_allclose(runs["statefx"]()[0], runs["jnp.where"]()[0], rtol=1e-2, atol=1e-3)
        yield ratio_row(f"The head, {label} of the tokens", race(runs, 3), "jnp.where")
    forms = heads(512)
    memory = {name: temp_bytes(form, *args) for name, form in forms.items()}
    yield ratio_row("The head, temporary memory", memory, "jnp.where", mebibytes)
    compiles = {name: functools.partial(compile_afresh, form, *args) for name, form in forms.items()}
    yield ratio_row("The head, time to trace and compile", best_of(compiles), "jnp.where")

    forms, cache = decoders(normal(0, 4, 256, 256) / 16), jnp.zeros((4, 16, 2048, 256))
    for count in 2, 16:
        args = cache, normal(1, 16, 256), jnp.arange(16), jnp.arange(16) < count
        steps = {name: stepper(form, *args) for name, form in forms.items()}
        yield ratio_row(f"Decoding {count} of 16 rows", race(steps, 2), "masked")
    memory = {name: temp_bytes(jax.jit(form, donate_argnums=0), *args) for name, form in forms.items()}
    yield ratio_row("Decoding, temporary memory", memory, "masked", mebibytes)
