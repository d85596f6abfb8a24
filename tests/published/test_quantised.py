"""Flax's fp8 and Qwix's int8, as they ship, under a mask."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, normal

import statefx.linen
import statefx.nnx

qwix = pytest.importorskip("qwix")
X = normal(0, 4, 8, 16)
MASK = np.asarray(X[..., 0] > 0)
INT8 = {"weight_qtype": "int8", "act_qtype": "int8"}
PROVIDERS = {
    "training": lambda: qwix.QtProvider([qwix.QtRule(**INT8)]),
    "quantised gradients": lambda: qwix.QtProvider([qwix.QtRule(**INT8, bwd_qtype="int8")]),
    "static scales": lambda: qwix.QtProvider([qwix.QtRule(**INT8, act_static_scale=True)]),
    "after training": lambda: qwix.PtqProvider([qwix.QuantizationRule(**INT8)]),
    "adapters": lambda: qwix.LoraProvider(module_path=".*", weight_qtype="int8", rank=2, alpha=1.0),
}


def where(mask, fun, *operands):
    return jnp.where(mask[..., None], fun(*operands), operands[-1])


class Mlp(nnx.Module):
    def __init__(self, when):
        rngs = nnx.Rngs(0)
        self.when, self.up, self.down = when, nnx.Linear(16, 32, rngs=rngs), nnx.Linear(32, 16, rngs=rngs)

    def __call__(self, x):
        return self.when(MASK, lambda x: self.down(nnx.relu(self.up(x))), x)


class LinenMlp(nn.Module):
    skips: bool
    product: type | None = None

    @nn.compact
    def __call__(self, x):
        dense = lambda width, x: nn.Dense(width, dot_general_cls=self.product)(x)
        return (statefx.linen.when if self.skips else where)(
            MASK, lambda _, x: dense(16, nn.relu(dense(32, x))), self, x
        )


@pytest.mark.parametrize("provider", PROVIDERS)
def test_an_nnx_model_that_qwix_converts(provider):
    def run(when):
        options = {"rngs": nnx.Rngs(1)} if provider == "adapters" else {}
        model = qwix.quantize_model(Mlp(when), PROVIDERS[provider](), X, **options)
        outputs = model(X), nnx.jit(lambda model, x: model(x))(model, X)
        grad = nnx.grad(lambda model, x: jnp.sin(model(x)).sum(), argnums=(0, 1))
        grads = None if provider in ("after training", "adapters") else (grad(model, X), nnx.jit(grad)(model, X))
        return outputs, grads, nnx.state(model)

    assert_close(run(functools.partial(statefx.nnx.when, strategy="gather")), run(where), 1e-3)


@pytest.mark.parametrize("provider", list(PROVIDERS)[:3])
def test_a_linen_model_that_qwix_converts(provider):
    def run(skips):
        model = qwix.quantize_model(LinenMlp(skips), PROVIDERS[provider]())
        variables = model.init(jax.random.key(0), X)
        apply = lambda params: model.apply(variables | {"params": params}, X, mutable="quant_stats")
        loss = lambda params: (jnp.sin((outputs := apply(params))[0]).sum(), outputs)
        return variables, apply(variables["params"]), jax.jit(jax.grad(loss, has_aux=True))(variables["params"])

    assert_close(run(True), run(False), 1e-3)


def test_fp8_training_keeps_the_plain_scales():
    def train(skips):
        model, optimizer = LinenMlp(skips, nn.Fp8DirectDotGeneralOp), optax.sgd(0.1)

        def step(variables, _):
            loss, grads = jax.value_and_grad(lambda variables: (model.apply(variables, X) ** 2).mean())(variables)
            updates, _ = optimizer.update(grads["params"], optimizer.init(grads["params"]))
            # Flax hands out the new scales as the gradients of the old ones.
            return grads | {"params": optax.apply_updates(variables["params"], updates)}, loss

        return jax.lax.scan(step, model.init(jax.random.key(0), X), length=25)

    assert_close(train(True), train(False), 1e-3)
