"""Serves GPT-2 with continuous batching, in Flax NNX. Needs the extra `gpt2`.

The model is written for one sequence and one token, and `vmap` makes slots of it, each with its own cache. Every step
feeds one token to each busy slot: the next of its prompt, or the one that it last produced. `statefx.nnx.cond` skips
the idle slots, and `Resettable` clears the cache of a slot that gets a new prompt.
"""

import argparse
import dataclasses
import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from gpt2 import Config, Weights

import statefx.nnx

PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a village by the sea, there lived",
    "To bake bread,",
    "The main difference between a list and a tuple is that",
    "Yesterday",
]


class Block(gpt2.Block):
    def __init__(self, weights: Weights, name: str, config: Config, length: int) -> None:
        super().__init__(weights, name, config)
        shape = config["n_head"], length, config["n_embd"] // config["n_head"]
        self.keys = nnx.Cache(jnp.zeros(shape))
        self.values = nnx.Cache(jnp.zeros(shape))

    def __call__(self, x: jax.Array, position: jax.Array) -> jax.Array:
        heads, length, depth = self.keys.shape
        query, key, value = self.query_key_value(self.attention_norm(x)).reshape(3, heads, depth)
        self.keys[:, position] = key
        self.values[:, position] = value
        scores = jnp.einsum("hd,hld->hl", query, self.keys[...]) / depth**0.5
        shares = jax.nn.softmax(scores, where=jnp.arange(length)[None] <= position)
        x += self.attention_out(jnp.einsum("hl,hld->hd", shares, self.values[...]).ravel())
        return x + self.mlp(x)


class Gpt2(gpt2.Gpt2):
    """Takes the next token of one sequence, and returns the likeliest to follow."""

    def __init__(self, weights: Weights, config: Config, length: int) -> None:
        super().__init__(weights, config, lambda name: Block(weights, name, config, length))
        self.position = nnx.Cache(jnp.int32(0))

    def __call__(self, token: jax.Array) -> jax.Array:
        position = self.position[...]
        x = self.embeddings[token] + self.positions[position]
        for block in self.blocks:
            x = block(x, position)
        self.position[...] = position + 1
        return jnp.argmax(self.logits(x))


class Skipping(nnx.Module):
    """Runs the model only if the slot is busy."""

    def __init__(self, model: Gpt2) -> None:
        self.model = model

    def __call__(self, token: jax.Array, is_busy: jax.Array) -> jax.Array:
        return statefx.nnx.cond(is_busy, self.model, lambda token: token, token, name="slot")


class Masked(nnx.Module):
    """The form to beat. Every slot runs, and an idle one just stays at its position. No cache is ever cleared."""

    def __init__(self, model: Gpt2) -> None:
        self.model = model

    def __call__(self, token: jax.Array, is_busy: jax.Array, reset: jax.Array) -> jax.Array:
        position = jnp.where(reset, 0, self.model.position[...])
        self.model.position[...] = position
        following = self.model(token)
        self.model.position[...] = jnp.where(is_busy, position + 1, position)
        return jnp.where(is_busy, following, token)


class Slots:
    """Copies of one slot that share their weights, and each have their own cache."""

    def __init__(self, slot: nnx.Module, count: int) -> None:
        graphdef, self.params, cache = nnx.split(slot, nnx.Param, ...)
        self.count = count
        self.caches = jax.tree.map(lambda x: jnp.stack([x] * count), cache)

        def step(params: Any, cache: Any, token: jax.Array, is_busy: jax.Array, is_new: jax.Array) -> Any:
            slot = nnx.merge(graphdef, params, cache)
            following = slot(token, is_busy, reset=is_new)
            return nnx.state(slot, nnx.Not(nnx.Param)), following

        self.step = jax.jit(jax.vmap(step, in_axes=(None, 0, 0, 0, 0)), donate_argnums=1)

    def __call__(self, tokens: np.ndarray, is_busy: np.ndarray, is_new: np.ndarray) -> list[int]:
        self.caches, following = self.step(self.params, self.caches, tokens, is_busy, is_new)
        return following.tolist()


@dataclasses.dataclass
class Request:
    prompt: tuple[int, ...]
    fed: int = 0  # Tokens that its slot has seen.
    reply: list[int] = dataclasses.field(default_factory=list)


def serve(
    slots: Slots, prompts: Sequence[tuple[int, ...]], busy: int, reply_length: int, end_token: int
) -> Iterator[list[Request]]:
    """Keeps `busy` slots at work on the prompts, over and over. Each step yields the requests that it finished."""
    waiting, rng = itertools.cycle(prompts), np.random.default_rng(0)
    running: dict[int, Request] = {}
    while True:
        idle = [slot for slot in range(slots.count) if slot not in running]
        for slot in rng.choice(idle, busy - len(running), replace=False):
            running[slot] = Request(next(waiting))

        tokens = np.zeros(slots.count, np.int32)
        is_busy, is_new = np.zeros((2, slots.count), bool)
        for slot, request in running.items():
            tokens[slot] = [*request.prompt, *request.reply][request.fed]
            is_busy[slot] = True
            is_new[slot] = request.fed == 0
        following = slots(tokens, is_busy, is_new)

        finished = []
        for slot, request in list(running.items()):
            request.fed += 1
            if request.fed >= len(request.prompt):
                request.reply.append(following[slot])
                if len(request.reply) == reply_length or following[slot] == end_token:
                    finished.append(running.pop(slot))
        yield finished


def decode_alone(model: Gpt2, prompt: tuple[int, ...], reply_length: int, end_token: int) -> list[int]:
    """The reply to one prompt, with no slots and no statefx."""
    graphdef, params, cache = nnx.split(model, nnx.Param, ...)
    tokens = list(prompt)
    for position in range(len(prompt) + reply_length - 1):
        cache, following = feed_alone(graphdef, params, cache, np.int32(tokens[position]))
        if position + 1 == len(tokens):
            tokens.append(int(following))
            if following == end_token:
                break
    return tokens[len(prompt) :]


@jax.jit(static_argnums=0)
def feed_alone(graphdef: nnx.GraphDef, params: Any, cache: Any, token: jax.Array) -> tuple[Any, jax.Array]:
    model = nnx.merge(graphdef, params, cache)
    following = model(token)
    return nnx.state(model, nnx.Cache), following


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default=gpt2.DEFAULT, help="a GPT-2 on the Hugging Face Hub, or a folder (%(default)s)")
    add("--prompt", action="append", metavar="TEXT", help="may be given several times (default: five of its own)")
    add("--tokens", type=int, default=20, metavar="N", help="the most tokens in a reply (20)")
    add("--slots", type=int, default=32, metavar="N", help="sequences in the batch (32)")
    add("--busy", type=int, nargs="+", metavar="N", help="how many slots are at work (a quarter, then all)")
    add("--length", type=int, default=128, metavar="N", help="tokens that a slot's cache holds (128)")
    flags = parser.parse_args(argv)
    flags.prompt = flags.prompt or PROMPTS
    flags.busy = flags.busy or [max(flags.slots // 4, 1), flags.slots]
    if min(flags.tokens, flags.slots, flags.length, *flags.busy) < 1 or max(flags.busy) > flags.slots:
        parser.error("each number must be 1 or more, and --busy at most --slots")
    return flags


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse_flags(argv)
    weights, config, tokenizer = gpt2.load(flags.model)
    prompts = [tuple(tokenizer.encode(text).ids) for text in flags.prompt]
    room = min(flags.length, config["n_positions"]) - flags.tokens
    for text, prompt in zip(flags.prompt, prompts):
        if not 1 <= len(prompt) <= room:
            sys.exit(f"error: {text!r} has {len(prompt)} tokens; with this --length and --tokens, 1 to {room} fit")

    model, ending = Gpt2(weights, config, flags.length), (flags.tokens, config["eos_token_id"])
    alone = {prompt: decode_alone(model, prompt, *ending) for prompt in prompts}
    for text, prompt in zip(flags.prompt, prompts):
        print(f"{text!r} -> {tokenizer.decode(alone[prompt])!r}")

    forms = {
        "statefx": Slots(statefx.nnx.Resettable(Skipping(model)), flags.slots),
        "masked": Slots(Masked(model), flags.slots),
    }
    for busy in flags.busy:
        servers = {name: serve(slots, prompts, busy, *ending) for name, slots in forms.items()}
        seconds: dict[str, list[float]] = {name: [] for name in forms}
        finished: dict[str, list[Request]] = {name: [] for name in forms}
        # Until slots have been reused. The forms take turns, so that a busy machine slows both alike.
        while len(finished["statefx"]) < busy + len(prompts):
            for name, server in servers.items():
                start = time.perf_counter()
                finished[name] += next(server)
                seconds[name].append(time.perf_counter() - start)

        for name, requests in finished.items():
            if any(request.reply != alone[request.prompt] for request in requests):
                sys.exit(f"error: with {busy} slots busy, a {name} reply differs from that to its prompt alone")
        ours, masked = (busy / np.median(seconds[name]) for name in forms)
        print(
            f"{busy} of {flags.slots} slots busy: statefx {ours:,.0f} tokens/s, masked {masked:,.0f} tokens/s, "
            f"{ours / masked:.2f} times as many"
        )
    print("Every reply equals that to its prompt alone.")


if __name__ == "__main__":
    main()
