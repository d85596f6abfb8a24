"""Unedited training code under `rewrite`, with no hints.

The loss is that of a masked-word head, with its accuracy and its gradient: two dense layers and 8,192 words, for
16 x 128 tokens of width 128. "Gather by hand" takes a fixed number of tokens, the fewest that hold the labelled ones.
The optimizer is Muon on four matrices of 512 x 512, on a step that only accumulates.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import Row, normal, ratio_row, stepper
from compare import race
from forms import mlp

import statefx
import statefx.optax

TITLE = "Training code under rewrite"
WORDS = 8192


def loss_and_hit(w: Any, hidden: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits = mlp(w[:2], hidden) @ w[2]
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, WORDS)), logits.argmax(-1) == labels


def plain(w: Any, hidden: jax.Array, labels: jax.Array) -> Any:
    weights = jnp.where(labels > 0, 1.0, 0.0)
    return tuple(jnp.sum(x * weights) / jnp.sum(weights) for x in loss_and_hit(w, hidden, labels))


def with_cond(w: Any, hidden: jax.Array, labels: jax.Array) -> Any:
    results = statefx.cond(labels > 0, functools.partial(loss_and_hit, w), lambda *_: (0.0, False), hidden, labels)
    return tuple(jnp.sum(x) / jnp.sum(labels > 0) for x in results)


def by_hand(most: int, w: Any, hidden: jax.Array, labels: jax.Array) -> Any:
    picked = jax.lax.top_k(labels.ravel(), most)[1]
    return plain(w, hidden.reshape(labels.size, -1)[picked], labels.ravel()[picked])


def rows(_: Any) -> Iterator[Row]:
    w = normal(0, 128, 128) / 11, normal(1, 128, 128) / 11, normal(2, 128, WORDS) / 11
    for label, share in ("15% of the tokens have a label", 0.15), ("All tokens have a label", 1.0):
        labels = 7 * jax.random.bernoulli(jax.random.key(0), share, (16, 128))
        forms = {"statefx": statefx.rewrite(plain), "plain": plain, "edited to use cond": with_cond}
        forms["gather by hand"] = functools.partial(by_hand, int((labels > 0).sum()))
        steps = {name: jax.jit(jax.value_and_grad(form, (0, 1), has_aux=True)) for name, form in forms.items()}
        runs = {name: functools.partial(step, w, normal(3, 16, 128, 128), labels) for name, step in steps.items()}
        np.testing.assert_allclose(runs["statefx"]()[1][1], runs["plain"]()[1][1], atol=1e-6)
        yield ratio_row(label, race(runs, 3), "plain")

    params, inner = [normal(i, 512, 512) for i in range(4)], optax.contrib.muon(1e-3)
    theirs, ours = optax.MultiSteps(inner, 1 << 30), statefx.optax.multi_steps(inner, 1 << 30)
    update = lambda optimizer, state, w: optimizer.update(w, state, w)[::-1]
    steps = {
        "statefx": stepper(statefx.rewrite(functools.partial(update, theirs)), theirs.init(params), params),
        "plain": stepper(functools.partial(update, theirs), theirs.init(params), params),
        "edited to use cond": stepper(functools.partial(update, ours), ours.init(params), params),
    }
    yield ratio_row("optax.MultiSteps", race(steps, 2), "plain")
