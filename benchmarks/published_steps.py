"""Other people's models and losses, as their packages ship them, with `statefx.rewrite` around the loss.

Needs `pip install dm-haiku "transformers<5" google-tunix gemma "kauldron>=1.3" "numba>=0.60" "sentencepiece==0.2.1"`.

Each row times the loss and its gradient, and checks both against the plain ones. The models are scaled down, with
random weights. Transformers ships no loss, so its models get Optax's cross-entropy times a mask. The last column is the
share of the plain step's FLOPs that `explain` counts behind the mask. Tracing is in CPU time.
"""

import functools
import gc
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import Row, assert_agree, ratio_row
from compare import race
from flax import nnx

import statefx

TITLE = "Published training steps"
BATCH, LENGTH, WIDTH, LAYERS, WORDS = 8, 128, 128, 2, 4096
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


class Step(NamedTuple):
    loss: Callable[..., Any]  # From the model and the batch to the loss and its metrics.
    params: Any
    batch: Callable[[np.ndarray], Any]  # From the flags of the tokens that have a label.
    graphdef: Any = None  # Of an NNX model.

    def gradient(self, wrap: Wrap) -> Callable[..., Any]:
        loss = wrap(self.loss)
        if self.graphdef is None:
            return jax.value_and_grad(loss, has_aux=True)
        return lambda params, batch: nnx.value_and_grad(loss, has_aux=True)(nnx.merge(self.graphdef, params), batch)


def tokens() -> np.ndarray:
    return np.random.default_rng(0).integers(3, WORDS, (BATCH, LENGTH), np.int32)


def labelled(share: float) -> np.ndarray:
    """Each sequence ends in its labelled tokens."""
    return np.tile(np.arange(LENGTH) >= LENGTH - round(share * LENGTH), (BATCH, 1))


def haiku_transformer() -> Step:
    from examples.transformer import dataset, train

    train.NUM_LAYERS, train.MODEL_SIZE, train.NUM_HEADS, dataset.VOCAB_SIZE = LAYERS, WIDTH, 4, WORDS
    batch = lambda live: dataset.Batch(np.where(live[:, ::-1], tokens(), dataset.PAD_TOKEN), np.roll(tokens(), -1, 1))
    params = jax.jit(train.loss_fn.init)(jax.random.key(0), batch(labelled(1)))
    return Step(lambda params, batch: (train.loss_fn.apply(params, jax.random.key(1), batch), ()), params, batch)


def masked_words(family: str) -> Step:
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 4}
    config = getattr(transformers, f"{family}Config")(vocab_size=WORDS, num_hidden_layers=LAYERS, **sizes)
    model = getattr(transformers, f"Flax{family}ForMaskedLM")(config, _do_init=False)

    def loss(params: Any, batch: Any) -> Any:
        inputs, labels = batch
        logits = model(inputs, params=params, dropout_rng=jax.random.key(1), train=True).logits
        weights = jnp.where(labels > 0, 1.0, 0.0)
        losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, WORDS))
        return (losses * weights).sum() / weights.sum(), ((logits.argmax(-1) == labels) * weights).sum()

    scattered = lambda live: np.random.default_rng(1).permuted(live, axis=1)
    params = jax.jit(lambda: model.init_weights(jax.random.key(0), (1, 8)))()
    return Step(loss, params, lambda live: (tokens(), np.where(scattered(live), tokens(), -100)))


def gemma_with_kauldron() -> Step:
    from gemma import gm
    from kauldron import kd

    config = gm.nn.config.TransformerConfig(
        **_sizes(),
        num_embed=WORDS,
        final_logit_softcap=30.0,
        use_post_attn_norm=True,
        use_post_ffw_norm=True,
        attention_types=(gm.nn.AttentionType.GLOBAL,) * LAYERS,
    )
    model = gm.nn.Transformer(config=config, dtype=jnp.float32)
    entropy = kd.losses.SoftmaxCrossEntropyWithIntLabels(logits="logits", labels="labels")

    def loss(params: Any, batch: Any) -> Any:
        inputs, labels, mask = batch
        return entropy(logits=model.apply(params, inputs).logits, labels=labels, mask=mask), ()

    batch = lambda live: (tokens(), np.roll(tokens(), -1, 1)[..., None], live[..., None])
    return Step(loss, _random(jax.eval_shape(model.init, jax.random.key(0), tokens())), batch)


def _sizes() -> dict[str, int]:
    return {"embed_dim": WIDTH, "hidden_dim": 3 * WIDTH, "num_heads": 4, "head_dim": WIDTH // 4, "num_kv_heads": 2}


def _random(shapes: Any) -> Any:
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(x.ndim == 1, 0.05, x.shape), jnp.float32), shapes)


def qwen(**options: Any) -> nnx.Module:
    from tunix.models.qwen3 import model

    config = model.ModelConfig(LAYERS, WORDS, **_sizes(), rope_theta=10_000, norm_eps=1e-6, **options)
    return model.Qwen3(config, rngs=nnx.Rngs(0))


def gemma() -> nnx.Module:
    from tunix.models.gemma3 import model

    config = model.ModelConfig(
        num_layers=LAYERS, num_embed=WORDS, **_sizes(), sliding_window_size=64, param_dtype=jnp.float32
    )
    return model.Gemma3(config, rngs=nnx.Rngs(0))


def _tunix(make: Callable[[], nnx.Module], loss_fn: Callable[..., Any], batch: Callable[[np.ndarray], Any]) -> Step:
    def loss(model: nnx.Module, batch: Any) -> Any:
        output = loss_fn(model, batch)
        return output.primary_loss.compute(), output.aux_metrics

    graphdef, shapes = nnx.split(nnx.eval_shape(make))
    return Step(loss, _random(shapes), batch, graphdef)


def _positions_and_attention() -> tuple[np.ndarray, np.ndarray]:
    return np.tile(np.arange(LENGTH), (BATCH, 1)), np.tile(np.tri(LENGTH, dtype=bool), (BATCH, 1, 1))


def tunix_sft(make: Callable[[], nnx.Module]) -> Step:
    from tunix.sft import peft_trainer

    loss = lambda model, batch: peft_trainer._default_loss_fn(model, *batch)
    return _tunix(make, loss, lambda live: (tokens(), live, *_positions_and_attention()))


def tunix_dpo(make: Callable[[], nnx.Module]) -> Step:
    from tunix.sft.dpo import dpo_trainer

    kept, reference = 3 * LENGTH // 4, np.zeros(BATCH // 2, np.float32)

    def batch(live: np.ndarray) -> Any:
        answers = live[:, ::-1][:, :kept].astype(np.int32)
        return dpo_trainer.TrainExample(tokens(), *_positions_and_attention(), reference, reference, answers, kept)

    return _tunix(make, dpo_trainer.dpo_loss_fn, batch)


def tunix_grpo(make: Callable[[], nnx.Module]) -> Step:
    from tunix.rl import algo_core, common
    from tunix.rl.grpo import grpo_learner

    config, cut = grpo_learner.GRPOConfig(), LENGTH // 4
    config.temperature = 1.0  # The learner sets it from its sampler.

    def batch(live: np.ndarray) -> Any:
        prompts, answers = np.split(tokens(), [cut], 1)
        live, reference = live[:, ::-1][:, :-cut], np.full(answers.shape, -math.log(WORDS), np.float32)
        advantages = np.linspace(-1, 1, BATCH, dtype=np.float32)
        return common.TrainExample(prompts, prompts > 0, answers * live, live, advantages, reference, None)

    return _tunix(make, lambda model, batch: algo_core.grpo_loss_fn(model, batch, config, 0, 1), batch)


# With the shares of the tokens that have a label.
STEPS: dict[str, tuple[Callable[[], Step], list[float]]] = {
    "Haiku's transformer example": (haiku_transformer, [0.25, 1]),
    "Transformers' BERT, masked words (linen)": (functools.partial(masked_words, "Bert"), [0.15, 1]),
    "Transformers' RoBERTa, masked words (linen)": (functools.partial(masked_words, "Roberta"), [0.15]),
    "Gemma with Kauldron's loss (linen)": (gemma_with_kauldron, [0.25, 1]),
    "Tunix's Qwen3, SFT (NNX)": (functools.partial(tunix_sft, qwen), [0.25, 1]),
    "Tunix's Gemma 3, SFT (NNX)": (functools.partial(tunix_sft, gemma), [0.25]),
    "Tunix's Qwen3, DPO (NNX)": (functools.partial(tunix_dpo, qwen), [0.25]),
    "Tunix's Qwen3, GRPO (NNX)": (functools.partial(tunix_grpo, qwen), [0.25]),
}
FORMS: dict[str, Wrap] = {"statefx": statefx.rewrite, "plain": lambda loss: loss}


def step_rows(name: str, step: Step, shares: list[float]) -> Iterator[Row]:
    jitted = {form: jax.jit(step.gradient(wrap)) for form, wrap in FORMS.items()}
    found = statefx.explain(jitted["plain"], step.params, step.batch(labelled(1))).skippable
    behind_mask = sum(each.share for each in found if each.kind == "mask")
    for share in shares:
        args = step.params, jax.device_put(step.batch(labelled(share)))
        runs = {form: functools.partial(fun, *args) for form, fun in jitted.items()}
        results = [jax.tree.map(jnp.ravel, run()) for run in runs.values()]
        assert_agree(name, *([loss, jnp.concatenate(jax.tree.leaves(grads))] for (loss, _), grads in results), 1e-3)
        row = ratio_row(f"{name}, {share:.0%} labelled", race(runs, 3, least=5), "plain")
        yield row._replace(others={"share that `explain` names": behind_mask})


def tracing_row(is_jitted: bool, layers: int = 48) -> Row:
    """A masked loss on a transformer with dropout, whose layers are unrolled."""

    def layer(w: Any, x: jax.Array, is_token: jax.Array, key: jax.Array) -> jax.Array:
        dropped = lambda y, key: jnp.where(jax.random.bernoulli(key, 0.9, y.shape), y / 0.9, 0)
        keys, h = jax.random.split(key), jax.nn.standardize(x)
        scores = jnp.where(is_token[:, None] & jnp.tri(LENGTH, dtype=bool), (h @ w["q"]) @ (h @ w["k"]).mT, -1e9)
        x += dropped(jax.nn.softmax(scores) @ (h @ w["v"]), keys[0])
        return x + dropped(jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"], keys[1])

    def seconds(wrap: Wrap) -> float:
        block = jax.jit(layer) if is_jitted else layer

        def loss(params: Any, inputs: jax.Array, labels: jax.Array) -> jax.Array:
            x = params["words"][inputs]
            for i, w in enumerate(params["layers"]):
                x = block(w, x, inputs > 0, jax.random.key(i))
            losses = optax.softmax_cross_entropy_with_integer_labels(x @ params["words"].T, labels)
            return jnp.mean(losses, where=labels > 0)

        jax.clear_caches()
        gc.collect()  # Or one form would pay for collecting what the other has left.
        start = time.process_time()
        jax.jit(jax.grad(wrap(loss))).trace(params, tokens(), tokens())
        return time.process_time() - start

    spec = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.float32)
    weights = dict.fromkeys("qkv", spec(WIDTH, WIDTH)) | {"up": spec(WIDTH, 4 * WIDTH), "down": spec(4 * WIDTH, WIDTH)}
    params = {"words": spec(WORDS, WIDTH), "layers": [weights] * layers}
    rounds = [{form: seconds(wrap) for form, wrap in FORMS.items()} for _ in range(4)]
    case = f"one jitted block, called {layers} times" if is_jitted else f"{layers} plain layers"
    row = ratio_row(case, {form: min(each[form] for each in rounds) for form in FORMS}, "plain")
    return row._replace(base="tracing the plain gradient")


def rows(_: Any) -> Iterator[Row]:
    yield from map(tracing_row, (False, True))
    for name, (make, shares) in STEPS.items():
        yield from step_rows(name, make(), shares)
