"""The time that tracing takes, beside each framework's own conditional."""

from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
from common import Row, best_of, ratio_row
from flax import nnx

import statefx

TITLE = "Tracing"
X, KEY = jnp.ones(8), jax.random.key(0)
Tracer = Callable[[], Any]


def tracer(loss: Callable[..., Any], *args: Any) -> Tracer:
    return lambda: jax.make_jaxpr(jax.grad(lambda *args: loss(*args), has_aux=True))(*args)


def guarded(layers: int, conds: int) -> set[int]:
    return {i * layers // conds for i in range(conds)}


def with_haiku(cond: Any, layers: int, conds: int) -> Tracer:
    """Each layer has two parameters and a running mean; `conds` of them run under a conditional."""

    class Layer(hk.Module):
        def __call__(self, x: jax.Array) -> jax.Array:
            hk.set_state("mean", hk.get_state("mean", x.shape, init=jnp.zeros) + x)
            return hk.Linear(8)(x)

    def forward(x: jax.Array) -> jax.Array:
        chosen = guarded(layers, conds) if cond and not hk.running_init() else ()
        for i in range(layers):
            x = cond(x[0] > 0, Layer(), lambda x: x, x) if i in chosen else Layer()(x)
        return x.sum()

    model = hk.without_apply_rng(hk.transform_with_state(forward))
    return tracer(model.apply, *jax.eval_shape(model.init, KEY, X), X)


def with_linen(cond: Any, layers: int, conds: int) -> Tracer:
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            self.variable("state", "mean", jnp.zeros, x.shape).value += x
            return nn.Dense(8)(x)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            chosen = guarded(layers, conds) if cond and not self.is_initializing() else ()
            for i in range(layers):
                layer = lambda _, x, i=i: Layer(name=f"layer{i}")(x)
                x = cond(x[0] > 0, layer, lambda _, x: x, self, x) if i in chosen else layer(self, x)
            return x.sum()

    variables = jax.eval_shape(Model().init, KEY, X)
    loss = lambda params, state, x: Model().apply({"params": params, "state": state}, x, mutable="state")
    return tracer(loss, variables["params"], variables["state"], X)


def with_nnx(cond: Any, layers: int, conds: int, whole: bool = True) -> Tracer:
    """The operand is the `whole` model, as `self` would be, or else one layer."""

    class Layer(nnx.Module):
        def __init__(self) -> None:
            self.linear, self.mean = (
                nnx.Linear(8, 8, kernel_init=nnx.initializers.zeros, rngs=rngs),
                nnx.Variable(X * 0),
            )

        def __call__(self, x: jax.Array) -> jax.Array:
            # Under a trace, `self.mean[...] +=` takes time that grows with the program, with or without conditionals.
            self.mean.set_value(self.mean.get_value() + x)
            return self.linear(x)

    def loss(params: Any, state: Any, x: jax.Array) -> Any:
        model, chosen = nnx.merge(graphdef, params, state, copy=True), guarded(layers, conds) if cond else ()
        for i in range(layers):
            held = model if whole else {i: model[i]}
            x = cond(x[0] > 0, lambda m, x, i=i: m[i](x), lambda m, x: x, held, x) if i in chosen else model[i](x)
        return x.sum(), nnx.state(model, nnx.Not(nnx.Param))

    rngs = nnx.Rngs(0)
    graphdef, params, state = nnx.split(nnx.List([Layer() for _ in range(layers)]), nnx.Param, ...)
    return tracer(loss, params, state, X)


def rows(_: Any) -> Iterator[Row]:
    frameworks: list[tuple[str, Any, Any, Any]] = [
        ("Haiku", with_haiku, statefx.haiku.cond, hk.cond),
        ("linen", with_linen, statefx.linen.cond, nn.cond),
        ("NNX", with_nnx, statefx.nnx.cond, nnx.cond),
    ]
    base = "the framework's cond"
    for label, model, ours, theirs in frameworks:
        conds = {"statefx": ours, base: theirs, "no conditionals": None}
        runs = {name: model(cond, 200, 12) for name, cond in conds.items()}
        yield ratio_row(f"{label}: gradient of 200 layers with 12 conditionals", best_of(runs, 2), base)
