import jax
import jax.numpy as jnp
import optax
import pytest
from flax import serialization
from helpers import assert_close, loop_map, lowerings, normal
from optimizing import history, loud, training_step, tree

import statefx.testing
from statefx.optax import multi_steps


def scaled():
    update = lambda updates, state, params=None, *, scale: (jax.tree.map(lambda x: x * scale, updates), state)
    return optax.GradientTransformationExtraArgs(lambda _: (), update)


@pytest.mark.parametrize(
    ("inner", "options", "dtype", "extra"),
    [
        (optax.adamw(0.1), (3,), jnp.float32, {}),
        (optax.contrib.muon(0.1), (2, False), jnp.float32, {}),
        (optax.adam(0.1), (1,), jnp.float32, {}),
        (optax.sgd(0.1, 0.9), (lambda windows: 1 + windows,), jnp.float32, {}),
        (optax.adam(0.1), (2, True, optax.skip_not_finite), jnp.float32, {}),
        (optax.adam(0.1), (3,), jnp.bfloat16, {}),
        (scaled(), (2,), jnp.float32, {"scale": 3.0}),
    ],
)
def test_equals_multi_steps(inner, options, dtype, extra):
    gradients = [tree(i + 1, dtype) for i in range(7)]
    if len(options) == 3:
        gradients[2]["b"] *= jnp.nan
    with jax.numpy_rank_promotion("allow"):  # For Muon.
        got, want = (history(f(inner, *options), gradients, dtype, **extra) for f in (multi_steps, optax.MultiSteps))
    assert_close(got, want, 1e-4 if dtype == jnp.float32 else 2e-2)
    assert [x.dtype for x in jax.tree.leaves(got)] == [x.dtype for x in jax.tree.leaves(want)]


def test_the_inner_optimizer_runs_on_every_kth_step_only():
    calls = []
    jax.block_until_ready(history(multi_steps(loud(calls), 3), [tree(1)] * 7))
    jax.effects_barrier()
    assert len(calls) == 2
    optimizer, params = multi_steps(optax.adam(0.1), 8), jnp.ones((256, 256))
    assert lowerings(optimizer.update, params, optimizer.init(params)) == ["cond"]


def test_a_nan_does_not_outlive_its_window():
    gradients = [jax.tree.map(lambda x: x * jnp.nan, tree(1)), *[tree(1)] * 3]
    updates = [u for u, _ in history(multi_steps(optax.apply_if_finite(optax.sgd(1.0), 5), 2), gradients)]
    assert_close(updates, [optax.tree.zeros_like(tree(1))] * 3 + [optax.tree.scale(-1, tree(1))])


def test_a_multi_steps_checkpoint_loads():
    theirs, ours = optax.MultiSteps(optax.adam(0.1), 3), multi_steps(optax.adam(0.1), 3)
    state = history(theirs, [tree(1), tree(2)])[-1][1]
    loaded = serialization.from_bytes(ours.init(tree(0)), serialization.to_bytes(state))
    assert_close(ours.update(tree(3), loaded), theirs.update(tree(3), state))


def test_bad_input():
    optimizer = multi_steps(optax.sgd(1.0), 2)
    with pytest.raises(TypeError, match="accumulator_dtype"):
        optimizer.update(1j, optimizer.init(jnp.zeros(())))
    with pytest.raises(ValueError, match="1 or more, but is 0"):
        multi_steps(optax.sgd(1.0), 0)
    with pytest.raises(TypeError, match="every_k_schedule must be"):
        multi_steps(optax.sgd(1.0), None)


def test_python_numbers_and_has_updated():
    seen = []
    for optimizer in multi_steps(optax.sgd(0.5), 2), optax.MultiSteps(optax.sgd(0.5), 2):
        state, steps = optimizer.init(1.0), []
        for gradient in 1.0, 3.0, 5.0:
            update, state = optimizer.update(gradient, state)
            steps.append((float(update), bool(optimizer.has_updated(state))))
        seen.append(steps)
    assert seen[0] == seen[1] == [(0, False), (-1, True), (0, False)]


@pytest.mark.parametrize(
    ("gradient_dtype", "accumulator_dtype", "use_mean", "gradients"),
    [
        (jnp.float32, jnp.float16, True, [1, 1e5]),  # The last gradient alone overflows the accumulator.
        (jnp.float32, jnp.float16, False, [-6e4, 1e5, 1e5]),  # So does one in mid-window, and the sum.
        (jnp.float32, jnp.bfloat16, True, [1, 1.001, 3.003]),
        (jnp.bfloat16, jnp.float16, True, [1, 1e5]),  # Neither dtype holds the other.
    ],
)
def test_a_narrow_accumulator_is_rounded_when_optax_rounds_it(gradient_dtype, accumulator_dtype, use_mean, gradients):
    steps = [jax.tree.map(lambda x, g=g: jnp.full_like(x, g), tree(0, gradient_dtype)) for g in gradients]
    options = optax.sgd(1.0), len(steps), use_mean, None, accumulator_dtype
    got, want = (history(f(*options), steps, gradient_dtype) for f in (multi_steps, optax.MultiSteps))
    assert_close(got, want, 1e-6)
    assert [x.dtype for x in jax.tree.leaves(got)] == [x.dtype for x in jax.tree.leaves(want)]


@pytest.mark.parametrize(
    "change",
    [lambda x: x.astype(jnp.float32) * 1.001, jnp.sum, lambda x: (x, -x)],
    ids=["wider", "other shape", "other structure"],
)
def test_updates_that_do_not_fit_in_the_accumulator(change):
    inner = optax.stateless(lambda updates, _: change(updates))
    seen = []
    for make in multi_steps, optax.MultiSteps:
        optimizer = make(inner, 2, accumulator_dtype=jnp.float16)
        gradient = jnp.array([1, 3], jnp.float16)
        update = jax.jit(optimizer.update)
        first = update(gradient, optimizer.init(gradient))
        seen.append([first, update(2 * gradient, first[1])])
    assert_close(*seen, 1e-6)


def test_it_has_every_member_of_multi_steps():
    inner = optax.adam(0.1)
    ours, theirs = (make(opt=inner, every_k_schedule=2) for make in (multi_steps, optax.MultiSteps))
    assert {name for name in dir(theirs) if not name.startswith("_")} <= set(dir(ours))
    assert ours.inner_opt is theirs.inner_opt
    gradients = [tree(1), tree(2)]
    assert_close(*(history(each.gradient_transformation(), gradients) for each in (ours, theirs)))


def test_no_tree_of_zeros_is_made():
    optimizer, params = multi_steps(optax.adamw(0.1), 8), [jnp.ones((512, 1024))] * 4
    arguments = params, optimizer.init(params), params
    step = training_step(optimizer)
    statefx.testing.assert_in_place(step, *arguments)
    assert step.lower(*arguments).compile().memory_analysis().temp_size_in_bytes < sum(x.nbytes for x in params)


def test_lanes_in_different_windows_and_their_gradients():
    def last_update(make, mini_step, gradient):
        optimizer = make(optax.adam(0.1, eps=1.0), 3)
        updates, state = optimizer.update(gradient, optimizer.init(gradient)._replace(mini_step=mini_step))
        return (updates + 2 * state.acc_grads).sum()

    arguments = jnp.arange(3), normal(0, 3, 2)
    got = jax.jit(jax.vmap(jax.value_and_grad(lambda *args: last_update(multi_steps, *args), 1)))(*arguments)
    oracle = jax.jit(jax.value_and_grad(lambda *args: last_update(optax.MultiSteps, *args), 1))
    assert_close(got, loop_map(oracle)(*arguments))
