import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx, serialization
from flax.training import train_state
from helpers import assert_close, lowerings, normal

from statefx.optax import multi_steps, periodic_reset

pytestmark = pytest.mark.usefixtures("_broadcasting")


@pytest.fixture
def _broadcasting():
    with jax.numpy_rank_promotion("allow"):
        yield


def tree(seed, dtype=jnp.float32):
    return {"w": normal(seed, 4, 3).astype(dtype), "b": normal(seed + 99, 3).astype(dtype)}


def history(optimizer, gradients, dtype=jnp.float32, **extra):
    params = tree(0, dtype)
    state, update, seen = optimizer.init(params), jax.jit(optimizer.update), []
    for gradient in gradients:
        updates, state = update(gradient, state, params, **extra)
        params = optax.apply_updates(params, updates)
        seen.append((updates, state))
    return seen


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
    got, want = (history(f(inner, *options), gradients, dtype, **extra) for f in (multi_steps, optax.MultiSteps))
    assert_close(got, want, 1e-4 if dtype == jnp.float32 else 2e-2)
    assert [x.dtype for x in jax.tree.leaves(got)] == [x.dtype for x in jax.tree.leaves(want)]


def test_the_inner_optimizer_runs_on_every_kth_step_only():
    calls = []
    loud = optax.stateless(lambda updates, _: jax.debug.callback(lambda: calls.append(1)) or updates)
    jax.block_until_ready(history(multi_steps(loud, 3), [tree(1)] * 7))
    jax.effects_barrier()
    assert len(calls) == 2
    optimizer, params = multi_steps(optax.adam(0.1), 8), jnp.ones((256, 256))
    assert lowerings(optimizer.update, params, optimizer.init(params)) == ["cond", "cond"]


def test_a_nan_does_not_outlive_its_window():
    gradients = [jax.tree.map(lambda x: x * jnp.nan, tree(1)), *[tree(1)] * 3]
    updates = [u for u, _ in history(multi_steps(optax.apply_if_finite(optax.sgd(1.0), 5), 2), gradients)]
    assert_close(updates, [optax.tree.zeros_like(tree(1))] * 3 + [optax.tree.scale(-1, tree(1))])


def test_a_multi_steps_checkpoint_loads():
    theirs, ours = optax.MultiSteps(optax.adam(0.1), 3), multi_steps(optax.adam(0.1), 3)
    state = history(theirs, [tree(1), tree(2)])[-1][1]
    loaded = serialization.from_bytes(ours.init(tree(0)), serialization.to_bytes(state))
    assert_close(ours.update(tree(3), loaded), theirs.update(tree(3), state))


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


def test_in_chain_train_state_and_nnx_optimizer():
    optimizer = optax.chain(optax.clip(1.0), multi_steps(periodic_reset(optax.adam(0.1), every=2), 2))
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


def test_bad_input():
    optimizer = multi_steps(optax.sgd(1.0), 2)
    with pytest.raises(TypeError, match="accumulator_dtype"):
        optimizer.update(1j, optimizer.init(jnp.zeros(())))
    with pytest.raises(ValueError, match="1 or more, but is 0"):
        multi_steps(optax.sgd(1.0), 0)
    optimizer = periodic_reset(optax.sgd(1.0), every=2)
    with pytest.raises(ValueError, match="Pass params"):
        optimizer.update(1.0, optimizer.init(1.0))


def test_python_numbers_and_has_updated():
    seen = []
    for optimizer in multi_steps(optax.sgd(0.5), 2), optax.MultiSteps(optax.sgd(0.5), 2):
        state, steps = optimizer.init(1.0), []
        for gradient in 1.0, 3.0, 5.0:
            update, state = optimizer.update(gradient, state)
            steps.append((float(update), bool(optimizer.has_updated(state))))
        seen.append(steps)
    assert seen[0] == seen[1] == [(0, False), (-1, True), (0, False)]
