"""Random layers in random conditionals are initialised as if every branch ran, in order."""

import functools
import random
import types

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close
from program_apis import Ours
from program_blocks import Nest, branch
from program_draws import nest, seeds
from program_steps import Scope

import statefx


def layers_and_nests(rng, depth):
    """A number in a block stands for one of two kinds of layer."""
    block = [rng.randrange(2) for _ in range(rng.randrange(3))]
    if depth == 2 or (depth and rng.random() < 0.5):
        inner = nest(rng, rng.choice(["cond", "switch"]), lambda: layers_and_nests(rng, depth - 1))
        block.insert(rng.randint(0, len(block)), inner)
    return block


def all_in_order(index, funs, *operands, **_):
    return [fun(*operands) for fun in funs][min(max(int(index), 0), len(funs) - 1)]


IN_ORDER = types.SimpleNamespace(
    cond=lambda p, t, f, *operands, **_: all_in_order(1 - p, [t, f], *operands), switch=all_in_order
)


def build(forms, layers, block, scope, x):
    for statement in block:
        if isinstance(statement, Nest):
            x = branch(forms, statement, scope, 0, functools.partial(build, forms, layers), x)
        else:
            x = layers[statement]()(x)
    return x


@pytest.mark.parametrize("seed", seeds(share=0.1))
def test_initialisation(seed):
    rng = random.Random(seed)
    block, framework = layers_and_nests(rng, 2), ["haiku", "linen"][seed % 2]
    scope = Scope(Ours, {}, jnp.array([rng.randrange(5) for _ in range(3)]))

    def with_haiku(ours):
        layers = [lambda: hk.Linear(2), lambda: hk.nets.MLP([2])]
        return hk.transform(lambda x: build(statefx.haiku if ours else IN_ORDER, layers, block, scope, x))

    def with_linen(ours):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                lift = lambda fun: lambda _, *xs: fun(*xs)
                api = types.SimpleNamespace(
                    cond=lambda p, t, f, *xs, **kw: statefx.linen.cond(p, lift(t), lift(f), self, *xs, **kw),
                    switch=lambda i, funs, *xs, **kw: statefx.linen.switch(i, list(map(lift, funs)), self, *xs, **kw),
                )
                return build(api if ours else IN_ORDER, [lambda: nn.Dense(2), nn.LayerNorm], block, scope, x)

        return Model()

    make = with_haiku if framework == "haiku" else with_linen
    x, key = jnp.array([1.0, -2.0]), jax.random.key(0)
    variables = make(True).init(key, x)
    assert_close(variables, make(False).init(key, x), 0)
    args = (variables, None, x) if make is with_haiku else (variables, x)
    assert_close(make(True).apply(*args), make(False).apply(*args), 1e-4)
