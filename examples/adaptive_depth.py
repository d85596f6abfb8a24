"""Trains a transformer block of adaptive depth: each token repeats the block until it halts.

The task is to follow pointers. Each position of a sequence points to another, and every chain ends at a position that
points to itself. The answer for a token is where its chain ends, so a long chain is worth more trips than a short one.
Halting is Graves's adaptive computation time: each trip gives a probability of stopping, and they add up to one.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

import statefx.haiku

LENGTH, WIDTH, HEADS, MAX_DEPTH = 8, 32, 2, 6
PONDER_COST = 0.01


class Carry(NamedTuple):
    x: jax.Array  # The token after the trips so far.
    output: jax.Array  # The mean of its values after each trip, weighted by the probability of stopping there.
    remaining: jax.Array  # The probability of not having stopped.
    ponder: jax.Array  # The expected number of trips.


class Block(hk.Module):
    """One trip of one token. It attends to the sequence as that was embedded, so that tokens can halt apart."""

    def __call__(self, carry: Carry, keys: jax.Array, values: jax.Array) -> Carry:
        norm = lambda x: hk.LayerNorm(-1, create_scale=True, create_offset=True)(x)
        query = hk.Linear(WIDTH)(norm(carry.x)).reshape(HEADS, -1)
        attention = jax.nn.softmax(jnp.einsum("hd,thd->ht", query, keys) / np.sqrt(query.shape[1]))
        x = carry.x + hk.Linear(WIDTH)(jnp.einsum("ht,thd->hd", attention, values).ravel())
        x += hk.nets.MLP([2 * WIDTH, WIDTH], activation=jax.nn.gelu)(norm(x))

        trips = hk.get_state("trips", (), jnp.int32, init=jnp.zeros) + 1
        hk.set_state("trips", trips)
        stop = jax.nn.sigmoid(hk.Linear(1)(norm(x))[0] - 1)
        is_last = (carry.remaining - stop < 0.01) | (trips == MAX_DEPTH)
        weight = jnp.where(is_last, carry.remaining, stop)
        return Carry(x, carry.output + weight * x, carry.remaining - weight, carry.ponder + carry.remaining)


def token_model(
    while_loop: Callable[..., Any], pointers: jax.Array, position: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The logits for one token of a sequence, and its expected number of trips."""
    sequence = hk.Embed(LENGTH, WIDTH)(pointers) + hk.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
    keys, values = (hk.Linear(WIDTH)(sequence).reshape(LENGTH, HEADS, -1) for _ in range(2))
    block = Block()
    first = Carry(sequence[position], jnp.zeros(WIDTH), jnp.ones(()), jnp.zeros(()))
    # The block's parameters and its counter are made inside the loop.
    last = while_loop(lambda carry: carry.remaining > 0, lambda carry: block(carry, keys, values), first)
    return hk.Linear(LENGTH)(last.output), last.ponder


def build(while_loop: Callable[..., Any] = statefx.haiku.while_loop) -> hk.TransformedWithState:
    return hk.without_apply_rng(hk.transform_with_state(functools.partial(token_model, while_loop)))


def token_loss(model: Any, params: Any, state: Any, pointers: Any, position: Any, answer: Any) -> tuple[jax.Array, Any]:
    (logits, ponder), state = model.apply(params, state, pointers, position)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, answer) + PONDER_COST * ponder
    return loss, (state["block"]["trips"], logits.argmax() == answer)


def batch_loss(params: Any, state: Any, pointers: jax.Array, answers: jax.Array) -> tuple[jax.Array, Any]:
    """Each token is a lane, with a counter of its own. The weights, keys and values are shared."""
    token = functools.partial(token_loss, build(), params, state)
    sequence = jax.vmap(token, in_axes=(None, 0, 0))
    losses, details = jax.vmap(sequence, in_axes=(0, None, 0))(pointers, jnp.arange(LENGTH), answers)
    return losses.mean(), details


def looped_loss(params: Any, state: Any, pointers: jax.Array, answers: jax.Array) -> jax.Array:
    """The same loss, one token after another and with Python's `while`."""

    def python_while(cond_fun: Callable[[Carry], Any], body_fun: Callable[[Carry], Carry], carry: Carry) -> Carry:
        while cond_fun(carry):
            carry = body_fun(carry)
        return carry

    token = functools.partial(token_loss, build(python_while), params, state)
    return jnp.stack([token(pointers[i], j, answers[i, j])[0] for i, j in np.ndindex(answers.shape)]).mean()


def batch(seed: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pointers, where each chain ends, and how many hops away that is."""
    rng, positions = np.random.default_rng(seed), np.arange(LENGTH)
    # A position points to an earlier one or to itself, so every chain ends.
    pointers = np.where(
        rng.random((size, LENGTH)) < 0.3, positions, rng.integers(0, np.maximum(positions, 1), (size, LENGTH))
    )
    answers, hops = np.broadcast_to(positions, pointers.shape), np.zeros_like(pointers)
    for _ in range(LENGTH):
        following = np.take_along_axis(pointers, answers, axis=1)
        answers, hops = following, hops + (following != answers)
    return pointers, answers, hops


def check_gradients(params: Any, state: Any) -> None:
    pointers, answers, _ = jax.tree.map(jnp.asarray, batch(0, 1))
    got, _ = jax.jit(jax.grad(batch_loss, has_aux=True))(params, state, pointers, answers)
    want = jax.grad(looped_loss)(params, state, pointers, answers)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-5, equal_nan=False), got, want)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be 1 or more, not {steps}")

    params, state = jax.jit(build().init)(jax.random.key(0), jnp.zeros(LENGTH, int), 0)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(3e-3))
    optimizer_state = optimizer.init(params)

    @jax.jit
    def train(params: Any, optimizer_state: Any, pointers: jax.Array, answers: jax.Array) -> Any:
        (loss, details), grads = jax.value_and_grad(batch_loss, has_aux=True)(params, state, pointers, answers)
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        return optax.apply_updates(params, updates), optimizer_state, loss, details

    for step in range(steps):
        pointers, answers, hops = batch(step, 32)
        params, optimizer_state, loss, (trips, is_right) = train(params, optimizer_state, pointers, answers)
        if step % 100 == 0 or step == steps - 1:
            print(f"step {step:4}  loss {loss:.3f}  accuracy {is_right.mean():.2f}  trips a token {trips.mean():.2f}")
    for length in np.unique(hops):
        print(f"chains of {length} hops: {trips[hops == length].mean():.2f} trips")
    check_gradients(params, state)
    print("The gradients equal those of a Python loop.")


if __name__ == "__main__":
    main()
