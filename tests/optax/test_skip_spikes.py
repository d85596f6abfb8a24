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


def skipped_by_loss(losses, gradients=None, **settings):
    optimizer = statefx.optax.skip_spikes(optax.sgd(1.0), on="value", **settings)
    state, update, flags = optimizer.init(jnp.zeros(())), jax.jit(optimizer.update), []
    for loss, gradient in zip(losses, gradients or [1.0] * len(losses)):
        step, state = update(jnp.float32(gradient), state, value=jnp.float32(loss))
        assert step == (0 if state.last_skipped else -gradient)
        flags.append(bool(state.last_skipped))
    return np.flatnonzero(flags).tolist()


@pytest.mark.parametrize("offset", [3.0, 0.0, -1.0, -3.0])
def test_a_loss_of_either_sign_is_judged_by_its_mean_and_deviation(offset):
    losses = offset + 0.1 * np.random.default_rng(0).standard_normal(40)
    losses[[12, 20, 30]] += 1.5, -1.5, 9.0
    losses[:2] = offset
    accepted, want = [], []
    for i, loss in enumerate(losses):
        recent = [each for each in accepted[-16:] if each]
        is_spike = len(accepted) >= 8 and loss > np.mean(recent) + 6 * np.std(recent)
        want.append(i) if is_spike else accepted.append(loss)
    assert skipped_by_loss(losses, window=16) == want == [12, 30]


def test_by_the_loss_a_large_gradient_passes_and_nothing_that_is_not_finite_does():
    losses, gradients = [2.0] * 10 + [np.nan, -np.inf, 2.05, 2.4], [1.0] * 8 + [1e9, np.inf] + [1.0] * 4
    assert skipped_by_loss(losses, gradients) == [9, 10, 11, 13]


def test_a_lasting_rise_of_a_negative_loss_is_accepted():
    assert skipped_by_loss([-5.0] * 8 + [-1.0] * 6, patience=3) == [8, 9, 10]


@pytest.mark.parametrize("over", ["vmap", "shard_map"])
def test_lanes_and_devices_judge_the_mean_of_their_losses(over):
    optimizer = statefx.optax.skip_spikes(optax.sgd(1.0), on="value", window=2, axis_name="data")

    def train(losses):
        one = lambda state, loss: (new := optimizer.update(jnp.ones(()), state, value=loss)[1], new.last_skipped)
        state, skipped = jax.lax.scan(one, optimizer.init(jnp.zeros(())), losses.ravel())
        return state.norms, skipped

    losses = jnp.array([[1.0, 2.0, 9.0], [3.0, 2.0, 2.0]])
    if over == "vmap":
        norms, skipped = jax.vmap(train, out_axes=None, axis_name="data")(losses)
    else:
        mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
        norms, skipped = jax.jit(jax.shard_map(train, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P()))(losses)
    assert norms.tolist() == [2, 2] and skipped.tolist() == [False, False, True]


def test_the_loss_reaches_the_inner_optimizer_and_the_state_keeps_its_layout():
    inner, params = optax.polyak_sgd(), jnp.ones(3)
    by_loss, by_norm = (statefx.optax.skip_spikes(inner, on=on) for on in ("value", "norm"))
    updates, state = by_loss.update(params, by_norm.init(params), params, value=0.3)
    assert_close(updates, inner.update(params, inner.init(params), params, value=0.3)[0])
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, by_norm.init(params))


@pytest.mark.parametrize("given", [{}, {"value": np.ones(2)}, {"value": 1j}, {"value": True}, {"value": "1"}], ids=str)
def test_judging_the_loss_needs_a_real_scalar(given):
    optimizer = statefx.optax.skip_spikes(optax.sgd(1.0), on="value")
    with pytest.raises(TypeError, match="value=loss"):
        optimizer.update(jnp.ones(()), optimizer.init(jnp.ones(())), **given)
    with pytest.raises(ValueError, match="'norm' or 'value'"):
        statefx.optax.skip_spikes(optax.sgd(1.0), on="loss")
