"""AdamW on 4M parameters, with donated state.

Accumulation is timed over a window of eight steps, with the gradients given. `by hand` applies the update inside a
`lax.switch`, and clears the total there. `restarting` clears nothing: the first step of a window overwrites the total.
`when` is that recipe with `statefx.when`. For `skip_spikes`, the training step is that of a four-layer perceptron, and
no step is skipped.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import Row, ratio_row, stepper
from compare import race
from jax import lax

import statefx
import statefx.optax

TITLE = "Guarded updates"
K = 8
ADAMW = optax.adamw(1e-3)


def optimize(optimizer: Any, params: Any, optimizer_state: Any, grads: Any) -> tuple[Any, Any]:
    updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
    return optax.apply_updates(params, updates), optimizer_state


def wrapped_step(optimizer: Any, state: Any, grads: Any) -> tuple[Any, None]:
    return optimize(optimizer, *state, grads), None


def by_hand(state: Any, grads: Any) -> tuple[Any, None]:
    params, optimizer_state, total, i = state

    def apply(params: Any, optimizer_state: Any, total: Any) -> Any:
        return *optimize(ADAMW, params, optimizer_state, optax.tree.scale(1 / K, total)), optax.tree.zeros_like(total)

    is_last = (i % K == K - 1).astype(int)
    state = lax.switch(is_last, [lambda *state: state, apply], params, optimizer_state, optax.tree.add(total, grads))
    return (*state, i + 1), None


def restarting(when: Callable[..., Any], state: Any, grads: Any) -> tuple[Any, None]:
    params, optimizer_state, total, i = state
    total = optax.tree.where(i % K == 0, grads, optax.tree.add(total, grads))

    def apply(params: Any, optimizer_state: Any) -> Any:
        return optimize(ADAMW, params, optimizer_state, optax.tree.scale(1 / K, total))

    return (*when(i % K == K - 1, apply, params, optimizer_state), total, i + 1), None


def lax_when(pred: jax.Array, fun: Callable[..., Any], *operands: Any) -> Any:
    return lax.cond(pred, fun, lambda *operands: operands, *operands)


def accumulation(params: Any) -> Iterator[Row]:
    start = params, ADAMW.init(params), optax.tree.zeros_like(params), jnp.int32(0)
    steps = {
        "by hand": (by_hand, start),
        "restarting": (functools.partial(restarting, lax_when), start),
        "when": (functools.partial(restarting, statefx.when), start),
    }
    for name, wrap in ("multi_steps", statefx.optax.multi_steps), ("optax.MultiSteps", optax.MultiSteps):
        optimizer = wrap(ADAMW, K)
        steps[name] = functools.partial(wrapped_step, optimizer), (params, optimizer.init(params))
    times = race({name: stepper(step, state, params, calls=K) for name, (step, state) in steps.items()}, 4)
    others = {name: times[name] for name in ("by hand", "restarting", "optax.MultiSteps")}
    for name in "multi_steps", "when":
        yield ratio_row(f"Accumulation with `{name}`", others | {"statefx": times[name]}, "by hand")


def gradients_of(params: Any, x: jax.Array) -> Any:
    def loss(params: Any) -> jax.Array:
        return jnp.mean(functools.reduce(lambda x, w: jnp.tanh(x @ w), params, x) ** 2)

    return jax.grad(loss)(params)


def spikes(params: Any) -> Iterator[Row]:
    def step(optimizer: Any, differentiate: Callable[..., Any], state: Any, batch: Any) -> tuple[Any, jax.Array]:
        grads = differentiate(state[0], batch)
        params, optimizer_state = optimize(optimizer, *state, grads)
        if isinstance(optimizer_state, statefx.optax.SkipSpikesState):
            return (params, optimizer_state), optimizer_state.skipped
        return (params, optimizer_state), optax.tree.norm(grads)

    # A skipped step costs less, so the limit is wide enough that none is.
    optimizers = {
        "statefx": statefx.optax.skip_spikes(ADAMW, sigmas=1e6),
        "norm only": ADAMW,
        "optax.apply_if_finite": optax.apply_if_finite(ADAMW, 8),
    }
    x = jax.random.normal(jax.random.key(1), (1024, 1024))
    cases = [
        ("A training step with `skip_spikes`, 1,024 rows", gradients_of, x),
        ("The same, 256 rows", gradients_of, x[:256]),
        ("Its optimizer alone", lambda _, grads: grads, params),
    ]
    for case, differentiate, batch in cases:
        runs = {
            name: stepper(functools.partial(step, optimizer, differentiate), (params, optimizer.init(params)), batch)
            for name, optimizer in optimizers.items()
        }
        times = race(runs, 5)
        np.testing.assert_equal(int(runs["statefx"]()), 0)
        yield ratio_row(case, times, "norm only")


def rows(_: Any) -> Iterator[Row]:
    params = list(jax.random.normal(jax.random.key(0), (4, 1024, 1024)) / 32)
    yield from accumulation(params)
    yield from spikes(params)
