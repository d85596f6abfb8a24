"""Fine-tunes GPT-2 on pairs of a prompt and a reply, with its dropout, in three forms. Needs the extra `gpt2`.

The plain form masks with `jnp.where`. In the second, padding skips the MLPs and tokens with no loss skip the head: each
is one `statefx.nnx` call around the layer as it is. The third is the plain form, unedited, under `statefx.rewrite`.
By default the pairs are signatures and docstrings from Python's own library.
"""

import argparse
import functools
import importlib
import inspect
import json
import pathlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm
from flax import nnx

import statefx
import statefx.nnx

MODULES = """argparse ast base64 calendar codecs copy csv difflib fnmatch fractions functools gettext glob gzip heapq
    inspect ipaddress json logging mimetypes os.path pathlib pprint random re shlex shutil statistics string tarfile
    tempfile textwrap tokenize traceback urllib.parse uuid warnings zipfile"""
TOLERANCE = 0.01  # Of a loss of about 4. The forms round differently.
DROPOUT = 0.1  # Where a config names no rate.


class Batch(NamedTuple):
    """Each is [batch, length]."""

    tokens: np.ndarray
    targets: np.ndarray
    is_token: np.ndarray  # False for padding.
    has_loss: np.ndarray  # True where the target belongs to the reply.


class Block(gpt2.Block):
    def __init__(self, weights: gpt2.Weights, name: str, config: gpt2.Config) -> None:
        super().__init__(weights, name, config)
        self.attention_dropout = nnx.Dropout(config.get("attn_pdrop", DROPOUT))
        self.dropout = nnx.Dropout(config.get("resid_pdrop", DROPOUT))

    def attend(self, x: jax.Array, rngs: nnx.Rngs) -> jax.Array:
        """Padding comes last, so a causal mask hides it."""
        parts = jnp.split(self.query_key_value(self.attention_norm(x)), 3, -1)
        query, key, value = (part.reshape(*x.shape[:2], self.heads, -1) for part in parts)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        shares = jax.nn.softmax(scores, where=jnp.tri(x.shape[1], dtype=bool))
        attended = jnp.einsum("bhqk,bkhd->bqhd", self.attention_dropout(shares, rngs=rngs), value)
        return self.attention_out(attended.reshape(x.shape))

    def __call__(self, x: jax.Array, is_token: jax.Array, rngs: nnx.Rngs, skips: bool) -> jax.Array:
        x += self.dropout(self.attend(x, rngs), rngs=rngs)
        refined = lambda x: x + self.dropout(self.mlp(x), rngs=rngs)
        if skips:
            return statefx.nnx.when(is_token, refined, x, name="mlp")
        return jnp.where(is_token[..., None], refined(x), x)


class Gpt2(gpt2.Gpt2):
    def __init__(self, weights: gpt2.Weights, config: gpt2.Config) -> None:
        super().__init__(weights, config, lambda name: Block(weights, name, config))
        self.dropout = nnx.Dropout(config.get("embd_pdrop", DROPOUT))

    def token_losses(self, x: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(self.logits(x), targets)

    def loss(self, batch: Batch, key: jax.Array, skips: bool = False) -> jax.Array:
        rngs = nnx.Rngs(dropout=key)
        x = self.dropout(self.embeddings[batch.tokens] + self.positions[None, : batch.tokens.shape[1]], rngs=rngs)
        for block in self.blocks:
            x = block(x, batch.is_token, rngs, skips)
        if skips:
            losses = statefx.nnx.cond(batch.has_loss, self.token_losses, lambda *_: 0.0, x, batch.targets, name="head")
        else:
            losses = jnp.where(batch.has_loss, self.token_losses(x, batch.targets), 0)
        return losses.sum() / batch.has_loss.sum()


Loss = Callable[[Gpt2, Batch, jax.Array], jax.Array]
LOSSES: dict[str, Loss] = {
    "plain": Gpt2.loss,
    "masks": functools.partial(Gpt2.loss, skips=True),
    "rewrite": statefx.rewrite(Gpt2.loss),
}


class Trainer:
    """One form of the training step, with weights of its own."""

    def __init__(self, model: Gpt2, loss_of: Loss, learning_rate: float, example: Batch) -> None:
        graphdef, params = nnx.split(model)
        optimizer = optax.adamw(learning_rate)

        def step(state: Any, batch: Batch, number: jax.Array) -> tuple[Any, jax.Array]:
            key = jax.random.key(number)
            loss, grads = jax.value_and_grad(lambda params: loss_of(nnx.merge(graphdef, params), batch, key))(state[0])
            updates, optimizer_state = optimizer.update(grads, state[1], state[0])
            return (optax.apply_updates(state[0], updates), optimizer_state), loss

        self.state = jax.tree.map(jnp.copy, params), optimizer.init(params)
        self.step = jax.jit(step, donate_argnums=0).lower(self.state, example, 0).compile()
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def train(self, batch: Batch) -> None:
        start = time.perf_counter()
        self.state, loss = jax.block_until_ready(self.step(self.state, batch, len(self.losses)))
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(float(loss))


def library_pairs() -> Iterator[tuple[str, str]]:
    for name in MODULES.split():
        module = importlib.import_module(name)
        for owner in module, *(each for _, each in inspect.getmembers(module, inspect.isclass)):
            for label, function in inspect.getmembers(owner, inspect.isfunction):
                if not label.startswith("_") and function.__doc__ and function.__module__ == module.__name__:
                    parameters = ", ".join(inspect.signature(function).parameters)
                    prompt = f"# In the module {name}:\ndef {function.__qualname__}({parameters}):\n"
                    yield prompt, function.__doc__.strip().partition("\n")[0]


def file_pairs(path: pathlib.Path) -> Iterator[tuple[str, str]]:
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            sys.exit(f"error: {path}, line {number}, is not JSON: {getattr(error, 'msg', error)}")
        pair = [record.get(field) if isinstance(record, dict) else None for field in ("prompt", "reply")]
        if not all(isinstance(text, str) and text for text in pair):
            sys.exit(f'error: {path}, line {number}, needs an object with the texts "prompt" and "reply"')
        yield pair[0], pair[1]  # type: ignore[misc]


def encoded(pairs: Sequence[tuple[list[int], list[int]]], length: int, end_token: int) -> Batch:
    """A pair that is too long keeps the end of its prompt and the start of its reply."""
    tokens, starts, ends = np.full((len(pairs), length + 1), end_token, np.int32), [], []
    for row, (prompt, reply) in zip(tokens, pairs):
        prompt = prompt[-max(length - len(reply), length // 2, 1) :]
        own = [*prompt, *reply, end_token][: length + 1]
        row[: len(own)] = own
        starts.append([len(prompt) - 1])
        ends.append([len(own) - 1])
    places = np.arange(length)
    return Batch(tokens[:, :-1], tokens[:, 1:], places < ends, (places >= starts) & (places < ends))


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default=gpt2.DEFAULT, help="a GPT-2 on the Hugging Face Hub, or a folder (%(default)s)")
    add("--data", type=pathlib.Path, metavar="FILE", help='JSON Lines, each {"prompt": "...", "reply": "..."}')
    add("--steps", type=int, default=10, help="batches to train on (10)")
    add("--batch", type=int, default=32, metavar="N", help="pairs in a batch (32)")
    add("--length", type=int, default=56, metavar="N", help="tokens that each pair is padded or cut to (56)")
    add("--learning-rate", type=float, default=5e-5, metavar="RATE", help="of AdamW (5e-5)")
    flags = parser.parse_args(argv)
    if min(flags.steps, flags.batch, flags.length) < 1 or not flags.learning_rate > 0:
        parser.error("--steps, --batch and --length must be 1 or more, and --learning-rate above 0")
    return flags


def main(argv: Sequence[str] | None = None) -> dict[str, Trainer]:
    flags = parse_flags(argv)
    texts = list(dict.fromkeys(library_pairs()) if flags.data is None else file_pairs(flags.data))
    if not texts:
        sys.exit(f"error: {flags.data} has no pairs")
    weights, config, tokenizer = gpt2.load(flags.model)
    if flags.length > config["n_positions"]:
        sys.exit(f"error: --length is {flags.length}, but the model has {config['n_positions']} positions")
    pairs = [(tokenizer.encode(prompt).ids, tokenizer.encode(reply).ids) for prompt, reply in texts]
    data = encoded(pairs, flags.length, config["eos_token_id"])
    print(f"{len(pairs)} pairs: {1 - data.is_token.mean():.0%} padding, {data.has_loss.mean():.0%} with a loss")

    order = np.resize(np.random.default_rng(0).permutation(len(pairs)), (flags.steps, flags.batch))
    batches = [Batch(*(x[rows] for x in data)) for rows in order]
    model = Gpt2(weights, config)
    forms = {name: Trainer(model, loss, flags.learning_rate, batches[0]) for name, loss in LOSSES.items()}
    for batch in (bar := tqdm.tqdm(batches, unit="step")):
        for form in forms.values():  # They take turns, so that a busy machine slows all alike.
            form.train(batch)
        bar.set_postfix_str(", ".join(f"{name} loss {form.losses[-1]:.4f}" for name, form in forms.items()))

    for name, form in forms.items():
        memory = form.step.memory_analysis().temp_size_in_bytes / 2**20
        print(
            f"{name:8} loss {form.losses[0]:.4f} -> {form.losses[-1]:.4f}, {np.median(form.seconds):.3f} s a step, "
            f"{memory:,.0f} MiB of temporary memory"
        )
    plain = forms["plain"]
    for name in "masks", "rewrite":
        share = np.median(forms[name].seconds) / np.median(plain.seconds)
        print(f"With {name}, a step takes {share:.2f} of the plain form's time.")
    difference = max(np.abs(np.subtract(form.losses, plain.losses)).max() for form in forms.values())
    if not all(np.allclose(form.losses, plain.losses, rtol=0, atol=TOLERANCE) for form in forms.values()):
        sys.exit(f"error: the losses of the forms differ by more than {TOLERANCE}")
    print(f"The losses match: they differ by at most {difference:.1e}.")
    return forms


if __name__ == "__main__":
    main()
