"""A wrapper gives the updates and the state, in the same dtypes, that its inner optimizer gives alone."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_close

from statefx.optax import multi_steps, periodic_reset, skip_spikes

WRAPPERS = {
    "skip_spikes": (skip_spikes, "inner_state"),
    "multi_steps": (lambda inner: multi_steps(inner, 1), "inner_opt_state"),
    "periodic_reset": (lambda inner: periodic_reset(inner, every=1000), "inner_state"),
}
INNER = {
    "momentum": optax.sgd(1.0, momentum=0.99),
    "adam": optax.adam(0.1),
    "adagrad": optax.adagrad(0.1),  # Its state does not start at zero.
}


def last_step(optimizer, params, gradient, steps):
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for _ in range(steps):
        updates, state = update(gradient, state, params)
    return updates, state


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    ("inner", "of_params", "of_gradients"),
    [
        *((name, "bfloat16", "float32") for name in INNER),
        ("momentum", "float32", "bfloat16"),
        ("adam", "bfloat16", "bfloat16"),
    ],
)
def test_dtypes_follow_the_inner_optimizer(wrapper, inner, of_params, of_gradients):
    (wrap, field), arguments = WRAPPERS[wrapper], (jnp.ones(2, of_params), jnp.ones(2, of_gradients), 300)
    updates, state = last_step(wrap(INNER[inner]), *arguments)
    tolerance = 1e-5 if "float32" in (of_params, of_gradients) else 2e-2
    assert_close((updates, getattr(state, field)), last_step(INNER[inner], *arguments), tolerance)


@pytest.mark.parametrize("inner", INNER)
def test_a_restart_goes_back_to_the_dtypes_of_init(inner):
    arguments = jnp.ones(2, jnp.bfloat16), jnp.full(2, 0.3)
    updates, state = last_step(periodic_reset(INNER[inner], every=3), *arguments, 5)
    assert_close((updates, state.inner_state), last_step(INNER[inner], *arguments, 2))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_integer_parameter_is_passed_over(wrapper):
    params = {"w": jnp.ones(2), "steps": jnp.int32(3)}
    gradient = jax.grad(lambda p: (p["w"] ** 2).sum(), allow_int=True)(params)
    inner = optax.masked(optax.adam(0.1), {"w": True, "steps": False})
    got, want = (
        optimizer.update(gradient, optimizer.init(params), params)[0]
        for optimizer in (WRAPPERS[wrapper][0](inner), inner)
    )
    assert_close(got["w"], want["w"])
    assert got["steps"].dtype == want["steps"].dtype


@pytest.mark.parametrize(
    ("norms", "skipped"), [([1] * 12 + [1.001, 1.2], 0), ([1] * 12 + [2], 1), ([0] * 12 + [0.01], 0)]
)
def test_a_small_rise_after_steady_norms_is_no_spike(norms, skipped):
    optimizer = skip_spikes(optax.sgd(0.1))
    state, update = optimizer.init(0.0), jax.jit(optimizer.update)
    for norm in norms:
        _, state = update(jnp.float32(norm), state)
    assert state.skipped == skipped
