"""Tunix's Qwen3, as it ships, with masks around its own MLP, its block and its head."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, normal
from jax import P

import statefx.nnx

qwen3 = pytest.importorskip("tunix.models.qwen3.model")
B, T, D, WORDS = 4, 8, 32, 256
TOKENS = np.arange(B * T).reshape(B, T) * 7 % WORDS
POSITIONS, CAUSAL = np.tile(np.arange(T), (B, 1)), np.tile(np.tri(T, dtype=bool), (B, 1, 1))
MASKS = {"tokens": TOKENS % 3 == 0, "sequences": np.arange(B) == 0}


def decoder(**options):
    sizes = {"embed_dim": D, "hidden_dim": 4 * D, "num_heads": 4, "head_dim": 8, "num_kv_heads": 2}
    config = qwen3.ModelConfig(num_layers=2, vocab_size=WORDS, rope_theta=10_000, norm_eps=1e-6, **sizes)
    model = qwen3.Qwen3(dataclasses.replace(config, **options), rngs=nnx.Rngs(0))
    # Its MLPs start at zero, where a fault would not show.
    params = jax.tree.map(lambda x: x + normal(x.size, *x.shape) / 8, nnx.state(model, nnx.Param))
    nnx.update(model, params)
    return nnx.Dict(net=model, drop=nnx.Dropout(0.2, rngs=nnx.Rngs(1)))


def where(mask, true_fun, false_fun, *operands, **_):
    taken = true_fun(*operands)
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, taken.ndim)), taken, false_fun(*operands))


def loss(cond, model, mask):
    net, keep = model.net, lambda x: x
    first, last = net.layers
    x = net.embedder.encode(TOKENS)
    x = cond(mask, lambda x: model.drop(first(x, POSITIONS, None, CAUSAL)[1]), keep, x, name="block")
    x = cond(mask, lambda x: x + model.drop(last.mlp(last.post_attention_layernorm(x))), keep, x, name="mlp")
    head = lambda x: optax.softmax_cross_entropy_with_integer_labels(
        net.compute_final_logits(net.final_norm(x)), TOKENS
    )
    return cond(mask, head, lambda _: 0.0, x, name="head").mean()


def step(cond, graphdef):
    def run(params, rest, mask):
        model = nnx.merge(graphdef, params, rest, copy=True)
        return loss(cond, model, mask), nnx.state(model, nnx.RngState)

    return jax.jit(jax.value_and_grad(run, has_aux=True))


@pytest.mark.parametrize("remat", ["NONE", "BLOCK", "DECODER"])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("devices", ["one", "mesh"])
def test_masks_equal_the_plain_form_and_skip(devices, mask, remat):
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    with jax.set_mesh(mesh) if devices == "mesh" else contextlib.nullcontext():
        graphdef, params, rest = nnx.split(decoder(remat_config=qwen3.RematConfig[remat]), nnx.Param, ...)
        live = MASKS[mask]
        if devices == "mesh":
            params, live = jax.device_put((params, live), (nnx.get_partition_spec(params), P("fsdp")))
        ours = step(functools.partial(statefx.nnx.cond, strategy="gather"), graphdef)
        assert_close(ours(params, rest, live), step(where, graphdef)(params, rest, live), 1e-4)
        shares = {site.name: site.row_wise_share for site in statefx.explain(ours, params, rest, live).sites}
    assert shares["mlp"] > 0.95 and shares["head"] > 0.95 and shares["block"] > (0.6 if mask == "tokens" else 0.95)
