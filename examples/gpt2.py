"""The weights and layers of a pretrained GPT-2 in Flax NNX, for serve_gpt2.py and finetune_gpt2.py."""

import json
import pathlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import safetensors.numpy
import tokenizers
from flax import nnx

Weights = Mapping[str, jax.Array]
Config = Mapping[str, Any]

DEFAULT = "distilbert/distilgpt2"

# The settings that these layers implement. The first value of each is what a config means if it leaves the setting out.
SUPPORTED = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),  # All are the approximation by tanh.
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "tie_word_embeddings": (True,),
    "add_cross_attention": (False,),
}


def linear(weights: Weights, name: str) -> nnx.Linear:
    kernel, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
    return nnx.Linear(*kernel.shape, kernel_init=lambda *_: kernel, bias_init=lambda *_: bias, rngs=nnx.Rngs(0))


def layer_norm(weights: Weights, name: str, config: Config) -> nnx.LayerNorm:
    return nnx.LayerNorm(
        config["n_embd"],
        epsilon=config["layer_norm_epsilon"],
        scale_init=lambda *_: weights[f"{name}.weight"],
        bias_init=lambda *_: weights[f"{name}.bias"],
        rngs=nnx.Rngs(0),
    )


class Block(nnx.Module):
    """The layers of one block. A subclass says how it attends."""

    def __init__(self, weights: Weights, name: str, config: Config) -> None:
        self.heads = config["n_head"]
        self.attention_norm = layer_norm(weights, f"{name}.ln_1", config)
        self.query_key_value = linear(weights, f"{name}.attn.c_attn")
        self.attention_out = linear(weights, f"{name}.attn.c_proj")
        self.mlp = nnx.Sequential(
            layer_norm(weights, f"{name}.ln_2", config),
            linear(weights, f"{name}.mlp.c_fc"),
            nnx.gelu,
            linear(weights, f"{name}.mlp.c_proj"),
        )


class Gpt2(nnx.Module):
    """All the weights. A subclass says how they are run."""

    def __init__(self, weights: Weights, config: Config, block: Callable[[str], Block]) -> None:
        """`block` makes one from its name."""
        self.embeddings = nnx.Param(weights["wte.weight"])
        self.positions = nnx.Param(weights["wpe.weight"])
        self.blocks = nnx.List([block(f"h.{i}") for i in range(config["n_layer"])])
        self.norm = layer_norm(weights, "ln_f", config)

    def logits(self, x: jax.Array) -> jax.Array:
        return jnp.einsum("...d,vd->...v", self.norm(x), self.embeddings[...])


def load(name: str) -> tuple[Weights, Config, tokenizers.CompiledTokenizer]:
    """From a folder if there is one of that name, and otherwise from the Hugging Face Hub."""

    def fetch(file: str) -> pathlib.Path:
        folder = pathlib.Path(name)
        return folder / file if folder.is_dir() else pathlib.Path(huggingface_hub.hf_hub_download(name, file))

    try:
        config = json.loads(fetch("config.json").read_bytes())
        if config.get("model_type") != "gpt2":
            raise ValueError(f"its model_type is {config.get('model_type')!r}, not 'gpt2'")
        for setting, values in SUPPORTED.items():
            if config.get(setting, values[0]) not in values:
                raise ValueError(f"its {setting} is {config[setting]!r}, and this example implements {values[0]!r}")
        tokenizer = tokenizers.Tokenizer.from_file(fetch("tokenizer.json")).compile()
        stored = safetensors.numpy.load_file(fetch("model.safetensors"))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        sys.exit(f"error: cannot load {name}: {error}")
    weights = {key.removeprefix("transformer."): jnp.asarray(x, jnp.float32) for key, x in stored.items()}
    return weights, config, tokenizer
