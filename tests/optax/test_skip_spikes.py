import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import assert_close, normal
from optimizing import history, loud, training_step, tree

import statefx.testing
from statefx.optax import multi_steps, skip_spikes

STEADY = [1.0, 1.1, 0.9, 1.05, 0.95, 1.0, 1.1, 0.9]


def with_norms(norms):
    """Gradients in differing directions, with these norms."""
    trees = [jax.tree.map(np.asarray, tree(i + 1)) for i in range(len(norms))]
    lengths = [math.hypot(*map(np.linalg.norm, each.values())) for each in trees]
    return [{k: x * (norm / length) for k, x in each.items()} for each, norm, length in zip(trees, norms, lengths)]


def skipped_steps(norms, dtype=jnp.float32, **options):
    optimizer = skip_spikes(optax.sgd(1.0), **options)

    def step(state, gradient):
        _, state = optimizer.update(gradient, state)
        return state, state.last_skipped

    gradients = jnp.asarray(np.array(norms), dtype)
    state, skipped = jax.lax.scan(step, optimizer.init(gradients[0]), gradients)
    assert state.skipped == skipped.sum()
    return np.flatnonzero(skipped).tolist()


def test_a_skipped_step_is_as_if_it_never_came(strategy):
    bad = {3: math.nan, 9: 50.0, 11: math.inf}
    good = iter([*STEADY, 1.0, 1.0])
    gradients = with_norms([bad.get(i) or next(good) for i in range(13)])
    got = history(skip_spikes(optax.adamw(0.1), strategy=strategy), gradients)
    want = iter(history(optax.adamw(0.1), [x for i, x in enumerate(gradients) if i not in bad]))
    for i, (updates, state) in enumerate(got):
        unchanged = optax.tree.zeros_like(updates), got[i - 1][1].inner_state
        assert_close((updates, state.inner_state), unchanged if i in bad else next(want))
    assert got[-1][1].skipped == 3


@pytest.mark.parametrize(("window", "sigmas"), [(4, 3.0), (16, 2.0), (128, 2.5)])
def test_the_rule_equals_python_s(window, sigmas):
    norms = np.random.default_rng(window).lognormal(0, 0.7, 300)
    accepted, want = [], []
    for i, norm in enumerate(norms):
        recent = accepted[-window:]
        if len(recent) >= min(window, 8) and norm > np.mean(recent) + sigmas * np.std(recent):
            want.append(i)
        else:
            accepted.append(norm)
    assert len(want) > 5
    assert skipped_steps(norms, window=window, sigmas=sigmas, patience=300) == want


def test_a_lasting_shift_costs_patience_steps_and_the_guard_stays_up():
    higher = [100 * norm for norm in STEADY]
    assert skipped_steps([*STEADY, *higher, 1e4, *higher]) == [*range(8, 16), 16]
    assert skipped_steps([*STEADY, *higher], patience=3) == [8, 9, 10]
    assert skipped_steps([0.0] * 8 + STEADY * 2, window=4) == list(range(8, 16))


def test_only_spikes_in_a_row_are_a_shift():
    assert skipped_steps([*STEADY, *[50, 50, 1] * 3], patience=3) == [8, 9, 11, 12, 14, 15]
    assert skipped_steps([*STEADY, *[math.nan] * 5, 50, 1], patience=3) == list(range(8, 14))


def test_equal_norms_half_precision_and_no_limit():
    assert skipped_steps([0.1] * 40 + [0.1 + 1e-8], sigmas=0.5) == []
    assert skipped_steps([1000 * norm for norm in [*STEADY, 50]], jnp.float16) == [8]  # The squares overflow float16.
    assert skipped_steps([*[0.0] * 8, 1e9, math.nan], sigmas=math.inf) == [9]


def test_the_inner_optimizer_does_not_run_on_a_skipped_step():
    calls = []
    jax.block_until_ready(history(skip_spikes(loud(calls)), with_norms([1, math.nan, 1])))
    jax.effects_barrier()
    assert len(calls) == 2


def test_around_multi_steps_it_drops_a_batch_and_inside_it_a_window():
    gradients = with_norms([1, math.nan, 1, 1, 1])
    around = history(optax.chain(skip_spikes(multi_steps(optax.sgd(1.0), 2)), optax.scale(2)), gradients)
    inside = history(multi_steps(optax.chain(skip_spikes(optax.sgd(1.0)), optax.scale(2)), 2), gradients)
    step = lambda i, j: jax.tree.map(lambda a, b: -(a + b), gradients[i], gradients[j])
    zeros = optax.tree.zeros_like(tree(0))
    assert_close([updates for updates, _ in around], [zeros, zeros, step(0, 2), zeros, step(3, 4)])
    assert_close([updates for updates, _ in inside], [zeros, zeros, zeros, step(2, 3), zeros])


@pytest.mark.parametrize(
    "optimizer",
    [
        skip_spikes(optax.adamw(0.1)),
        skip_spikes(multi_steps(optax.adamw(0.1), 4)),
        multi_steps(skip_spikes(optax.adamw(0.1)), 4),
    ],
    ids=["alone", "around", "inside"],
)
def test_it_stays_in_place(optimizer):
    params = [jnp.ones((512, 1024))] * 2
    statefx.testing.assert_in_place(training_step(optimizer), params, optimizer.init(params), params)


def test_orbax_saves_it(tmp_path):
    optimizer, gradients = skip_spikes(optax.adam(0.1)), with_norms([*STEADY, math.nan, 50])
    states = [state for _, state in history(optimizer, gradients)]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", states[-2])
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", optimizer.init(tree(0)))
    _, state = jax.jit(optimizer.update)(gradients[-1], restored)
    assert_close(state, states[-1])
    assert state.skipped == 2


@pytest.mark.parametrize("how", ["explicit", "shard_map", "unchecked shard_map"])
def test_devices_decide_alike(how):
    is_checked = how != "unchecked shard_map"
    optimizer = skip_spikes(optax.sgd(1.0), axis_name=None if is_checked else "data")

    def step(gradients):
        updates, state = optimizer.update(gradients, optimizer.init(gradients))
        return updates, state.last_norm

    specs = {"split": jax.P("data"), "whole": jax.P()}
    if how != "explicit":
        step = jax.shard_map(step, in_specs=(specs,), out_specs=(specs, jax.P()), check_vma=is_checked)
    good = {"split": np.arange(8, dtype=np.float32), "whole": np.ones(2, np.float32)}
    bad = good | {"split": np.where(np.arange(8) == 7, np.nan, good["split"])}  # On the last device alone.
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        (accepted, norm), (skipped, _) = (jax.jit(step)(jax.device_put(x, specs)) for x in (good, bad))
    assert_close([accepted, skipped], [jax.tree.map(np.negative, good), jax.tree.map(np.zeros_like, good)])
    if is_checked:
        assert_close(norm, optax.tree.norm(good))


def test_each_lane_decides_and_a_skipped_one_has_no_gradient():
    optimizer = skip_spikes(optax.sgd(1.0))
    total = lambda gradient: optimizer.update(gradient, optimizer.init(gradient))[0].sum()
    gradients = normal(0, 3, 2).at[1, 0].set(jnp.nan).at[2].set(0)
    assert jax.jit(jax.vmap(jax.grad(total)))(gradients).tolist() == [[-1, -1], [0, 0], [-1, -1]]


@pytest.mark.parametrize(
    ("setting", "value", "error"),
    [
        ("window", 1, ValueError),
        ("window", 2.5, TypeError),
        ("window", None, TypeError),
        ("patience", 0, ValueError),
        ("patience", True, TypeError),
        ("sigmas", 0, ValueError),
        ("sigmas", math.nan, ValueError),
        ("sigmas", "6", TypeError),
    ],
)
def test_a_bad_setting_is_named(setting, value, error):
    with pytest.raises(error, match=f"{setting} must be .* but is {value!r}"):
        skip_spikes(optax.sgd(1.0), **{setting: value})
