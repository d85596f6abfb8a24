"""Random stacks of layers under random masks, against the `jnp.where` form. Layers mix lanes, draw, and write state."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, normal
from program_draws import seeds
from program_sizes import preferring

import statefx.nnx


class Model(nnx.Module):
    def __init__(self, width):
        self.w = nnx.Param(normal(0, width, width) / width**0.5)
        self.mean, self.rngs = nnx.BatchStat(jnp.zeros(width)), nnx.Rngs(0)


def remembered(model, x):
    model.mean[...] = 0.5 * model.mean[...] + x.mean((0, 1))
    return x - model.mean[...]


def overwritten(model, x):
    model.mean[...] = jnp.tanh(x[0, -1])
    return x


def clipped(model, x, *, by_all):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g / (1 + abs(g).max()) if by_all else g.clip(-0.1, 0.1),))
    return identity(x)


dense = lambda model, x: jnp.tanh(x @ model.w[...])
LAYERS = {
    "dense": dense,
    "residual": lambda model, x: x + jax.nn.relu(x @ model.w[...].T),
    "flat": lambda model, x: dense(model, x.reshape(-1, x.shape[-1])).reshape(x.shape),
    "time first": lambda model, x: dense(model, x.swapaxes(0, 1).reshape(-1, x.shape[-1])).reshape(x.shape),
    "norm": lambda _, x: jax.nn.standardize(x, epsilon=1.0),
    "sum along features": lambda _, x: jnp.sin(jnp.cumsum(x, -1)),
    "sum along time": lambda _, x: jnp.sin(jnp.cumsum(x, 1)),
    "roll": lambda _, x: jnp.roll(x, 1, 0),
    "shift": lambda model, x: dense(model, jnp.pad(x, ((0, 0), (1, 1), (0, 0))))[:, 2:],
    "first token": lambda model, x: x * dense(model, x[:, :1]),
    "positions": lambda _, x: x + jnp.sin(jnp.arange(x.shape[1]))[:, None],
    "attention": lambda _, x: jax.nn.softmax(jnp.einsum("btd,bsd->bts", x, x)) @ x,
    "cache": lambda model, x: x.at[jnp.arange(len(x)), jnp.arange(len(x)) % x.shape[1]].set(dense(model, x[:, 0])),
    "dropout": lambda model, x: x * jax.random.bernoulli(model.rngs(), 0.7, x.shape),
    "noise": lambda model, x: x + jax.random.normal(model.rngs(), x.shape[1:]),
    "statistic": remembered,
    "write": overwritten,
    "clip": functools.partial(clipped, by_all=False),
    "scaled gradient": functools.partial(clipped, by_all=True),
}
NESTS = ("remat", "jit", "scan", "cond", "mask")


def block(rng, depth):
    nest = lambda: (rng.choice(NESTS), block(rng, depth - 1))
    return [
        nest() if depth and rng.random() < 0.3 else rng.choice([*LAYERS, "dense"]) for _ in range(rng.randint(1, 4))
    ]


def by_where(index, funs, model, x):
    index = jnp.expand_dims(index, range(index.ndim, x.ndim))
    return jnp.select([index == b for b in range(len(funs))], [fun(model, x) for fun in funs])


def twice(layer, model, x):
    step = lambda carry: (carry[0], layer(*carry))
    return nnx.scan(step, in_axes=nnx.Carry, out_axes=nnx.Carry, length=2)((model, x))[1]


def transformed(transform, layer, model, x):
    return transform(lambda model, x: layer(model, x))(model, x)


def run(switch, statements, model, x):
    for statement in statements:
        if isinstance(statement, str):
            x = LAYERS[statement](model, x)
            continue
        kind, inner = statement[0], functools.partial(run, switch, statement[1])
        if kind == "scan":
            x = twice(inner, model, x)
        elif kind == "cond":
            x = nnx.cond(model.w[0, 0] > 0, inner, dense, model, x)
        elif kind == "mask":
            x = switch(np.arange(x.shape[1])[None] % 2, [inner, dense], model, x)
        else:
            x = transformed(getattr(nnx, kind), inner, model, x)
    return x


@pytest.mark.parametrize("seed", seeds())
def test_random_layers_under_a_mask(seed):
    rng = random.Random(seed)
    shape = tuple(rng.choice([2, 4, 4, 6]) for _ in range(3))
    lanes = rng.choice([shape[:2], shape[:2], shape[:1], (*shape[:2], 1), (1, shape[1]), (1, 1), shape])
    blocks, lowering = [block(rng, 2) for _ in range(rng.choice([2, 2, 3]))], rng.choice(["gather", "loop", "select"])
    print(shape, lanes, lowering, blocks)
    graphdef, params, state = nnx.split(Model(shape[-1]), nnx.Param, ...)

    def loss(switch, params, x, index):
        model = nnx.merge(graphdef, params, state, copy=True)
        y = switch(index, [functools.partial(run, switch, each) for each in blocks], model, x)
        return jnp.sin(y).sum() + model.mean[...].sum(), (y, nnx.state(model))

    args = params, normal(seed, *shape), np.random.default_rng(seed).integers(len(blocks), size=lanes)
    step = lambda switch: jax.jit(jax.grad(functools.partial(loss, switch), (0, 1), has_aux=True))(*args)
    with jax.numpy_rank_promotion("allow"), preferring(lowering):
        assert_close(step(statefx.nnx.switch), step(by_where), 1e-3)
    if seed % 100 == 99:  # A long run would fill the memory.
        jax.clear_caches()
