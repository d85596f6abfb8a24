"""The gradient of layers that were written for the whole batch, with 15% of 16 x 128 tokens live and no `rate`.

The width is 256, and an MLP's is 1,024. "Gather by hand" runs the layer on the fewest tokens that hold the live ones,
a fixed number, and so draws other dropout. Nothing in the last two layers is row-wise. The table has 100,000 rows of 64
in each of two donated arrays, and `rate` is given there.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from common import Row, normal, ratio_row, stepper
from compare import race

import statefx

TITLE = "Whole layers under a mask"
BATCH, LENGTH, WIDTH = 16, 128, 256


class GatedMlp(nn.Module):
    product: Any = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = functools.partial(nn.Dense, dot_general_cls=self.product)
        gate, up = jnp.split(dense(8 * WIDTH)(nn.RMSNorm()(x)), 2, -1)
        return x + nn.Dropout(0.1, deterministic=self.product is not None)(dense(WIDTH)(nn.silu(gate) * up))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return GatedMlp()(x + nn.SelfAttention(4)(nn.RMSNorm()(x), mask=nn.make_causal_mask(x[..., 0])))


@jax.custom_vjp
def clipped_product(x: jax.Array, w: jax.Array) -> jax.Array:
    return x @ w


clipped_product.defvjp(
    lambda x, w: (x @ w, (x, w)),
    lambda saved, g: (g @ saved[1].T, jnp.clip(jnp.einsum("btd,bte->de", saved[0], g), -9, 9)),
)


class ClippedDense(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return clipped_product(x, self.param("w", nn.initializers.lecun_normal(), (WIDTH, WIDTH)))


def where(live: jax.Array, layer: Callable[..., Any], x: jax.Array) -> jax.Array:
    return jnp.where(live[..., None], layer(x), x)


def by_hand(most: int, live: jax.Array, layer: Callable[..., Any], x: jax.Array) -> jax.Array:
    (picked,), tokens = jnp.nonzero(live.ravel(), size=most, fill_value=live.size), x.reshape(live.size, -1)
    return tokens.at[picked].set(layer(tokens.at[picked].get(mode="clip")), mode="drop").reshape(x.shape)


def gradient(when: Callable[..., Any], module: nn.Module) -> Any:
    def loss(variables: Any, x: jax.Array, live: jax.Array, key: jax.Array) -> jax.Array:
        return (when(live, functools.partial(module.apply, variables, rngs=key), x) ** 2).mean()

    return jax.jit(jax.grad(loss, (0, 1)))


def rows(_: Any) -> Iterator[Row]:
    x, key = normal(0, BATCH, LENGTH, WIDTH), jax.random.key(0)
    live = jax.random.bernoulli(key, 0.15, (BATCH, LENGTH))
    layers = {
        "A gated MLP with dropout": GatedMlp(),
        "A block with attention": Block(),
        "A gated MLP in Flax's fp8": GatedMlp(nn.Fp8DirectDotGeneralOp),
        "A product that clips its weight's gradient": ClippedDense(),
    }
    for i, (label, module) in enumerate(layers.items()):
        forms: dict[str, Any] = {"statefx": statefx.when, "jnp.where": where}
        forms |= {"gather by hand": functools.partial(by_hand, int(live.sum()))} if i == 0 else {}
        args = module.init(key, x), x, live, key
        runs = {name: functools.partial(gradient(form, module), *args) for name, form in forms.items()}
        np.testing.assert_allclose(runs["statefx"]()[1], runs["jnp.where"]()[1], rtol=1e-3, atol=1e-7)
        yield ratio_row(label, race(runs, 3), "jnp.where")

    update = lambda w, m: (w - m / (1 + m * m), 0.9 * m + w)
    ours = lambda tables, hit: statefx.when(hit, update, *tables, rate=0.005)
    plain = lambda tables, hit: tuple(jnp.where(hit[:, None], *pair) for pair in zip(update(*tables), tables))
    forms = {"statefx": ours, "jnp.where": plain, "statefx under vmap": jax.vmap(ours)}
    table = (normal(0, 100_000, 64), normal(1, 100_000, 64)), jax.random.bernoulli(key, 0.005, (100_000,))
    steps = {name: stepper(lambda *args, form=form: (form(*args), None), *table) for name, form in forms.items()}
    yield ratio_row("An update of 0.5% of a table's rows", race(steps, 2), "jnp.where")
