"""`periodic_reset`, and what holds for all the wrappers."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training import train_state
from helpers import assert_close
from optimizing import tree

import statefx.optax
from statefx.optax import multi_steps, periodic_reset, skip_spikes

WRAPPERS = pytest.mark.parametrize(
    "wrap",
    [functools.partial(multi_steps, every_k_schedule=1), functools.partial(periodic_reset, every=2), skip_spikes],
    ids=["multi_steps", "periodic_reset", "skip_spikes"],
)


def test_periodic_reset_is_a_new_optimizer_each_period():
    inner = optax.contrib.schedule_free(optax.sgd(optax.linear_schedule(0.1, 0.5, 5)), 0.1)  # Its state holds params.
    ours, params = periodic_reset(inner, every=3), tree(0)
    state = ours.init(params)
    for i in range(7):
        if i % 3 == 0:
            oracle = inner.init(params)
        want, oracle = inner.update(tree(i + 1), oracle, params)
        got, state = jax.jit(ours.update)(tree(i + 1), state, params)
        assert_close((got, state.inner_state), (want, oracle), 1e-4)
        params = optax.apply_updates(params, got)


def test_periodic_reset_needs_params():
    optimizer = periodic_reset(optax.sgd(1.0), every=2)
    with pytest.raises(ValueError, match="Pass params"):
        optimizer.update(1.0, optimizer.init(1.0))


def test_in_chain_train_state_and_nnx_optimizer():
    optimizer = optax.chain(optax.clip(1.0), multi_steps(periodic_reset(skip_spikes(optax.adam(0.1)), every=2), 2))
    model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    wrapped = nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    params = want = nnx.to_pure_dict(nnx.state(model))
    state = train_state.TrainState.create(apply_fn=None, params=params, tx=optimizer)
    steps = jax.jit(lambda s, g: s.apply_gradients(grads=g)), nnx.jit(lambda m, o, g: o.update(m, g))
    for i in range(6):
        gradient = {"kernel": tree(i // 2)["w"], "bias": tree(i // 2)["b"]}
        state = steps[0](state, gradient)
        steps[1](model, wrapped, nnx.State(jax.tree.map(nnx.Param, gradient)))
        if i % 4 == 0:
            oracle = optax.adam(0.1).init(want)
        if i % 2:
            updates, oracle = optax.adam(0.1).update(jax.tree.map(lambda x: x.clip(-1, 1), gradient), oracle)
            want = optax.apply_updates(want, updates)
    assert_close([state.params, nnx.to_pure_dict(nnx.state(model))], [want, want], 1e-4)


@WRAPPERS
def test_params_and_extra_arguments_reach_the_inner_optimizer(wrap):
    update = lambda updates, state, params=None, *, scale: (scale * params, state)
    optimizer, params = wrap(optax.GradientTransformationExtraArgs(lambda _: (), update)), jnp.float32(3)
    assert optimizer.update(jnp.float32(1), optimizer.init(params), params=params, scale=2)[0] == 6


@WRAPPERS
def test_what_is_not_an_optimizer_is_refused(wrap):
    with pytest.raises(TypeError, match=r"wraps an Optax optimizer, such as .* but got a function"):
        wrap(optax.adam)


@WRAPPERS
def test_strict_promotion_and_the_nan_checker(wrap):
    optimizer, params = wrap(optax.sgd(1.0)), jnp.ones(2, jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):
        updates, _ = jax.jit(optimizer.update)(params, optimizer.init(params), params)
    assert updates.dtype == jnp.bfloat16 and updates.tolist() == [-1, -1]


@pytest.mark.parametrize("name", ["multi_steps", "periodic_reset", "skip_spikes"])
def test_an_inner_optimizer_that_forwards_its_arguments_and_starts_from_a_python_zero(name):
    def update(gradients, total, params=None, **_):
        return gradients + params / 2, total + 0.5

    inner = optax.GradientTransformationExtraArgs(lambda _: 0, lambda *args, **extra: update(*args, **extra))
    options = {"multi_steps": {"every_k_schedule": 1}, "periodic_reset": {"every": 9}, "skip_spikes": {}}[name]
    optimizer, one = getattr(statefx.optax, name)(inner, **options), jnp.ones(())
    updates, state = jax.jit(optimizer.update)(one, optimizer.init(one), one)
    assert updates == 1.5 and (state.inner_opt_state if name == "multi_steps" else state.inner_state) == 0.5
