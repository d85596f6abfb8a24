"""What `vmap` would do for the batch as a whole, each lane gets for itself: draws, checks, effects and residuals."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, loop_map, normal, python_if
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify, io_callback
from oracles import python_while

import statefx

PREDS = np.arange(8) % 3 == 1


@jax.custom_vjp
def noisy_gradient(key, x):
    return x


noisy_gradient.defvjp(lambda key, x: (x, key), lambda key, g: (None, g * jax.random.uniform(key)))

DRAWS = {
    "plain": lambda key, w: w * jax.random.normal(key),
    "split in a scan": lambda key, w: lax.scan(
        lambda w, k: (w * jax.random.uniform(k), None), w, jax.random.split(key)
    )[0],
    "in a backward rule": noisy_gradient,
}


@pytest.mark.parametrize(("name", "impl"), [*((name, "rbg") for name in DRAWS), ("split in a scan", "unsafe_rbg")])
def test_rbg_keys_give_a_lane_its_own_numbers(name, impl, lowering):
    keys = jax.random.split(jax.random.key(0, impl=impl), 8)

    def run(cond, vmap, w):
        lane = lambda p, key, w: cond(p, lambda: DRAWS[name](key, w), lambda: w)
        return jax.value_and_grad(lambda w: (vmap(lane)(PREDS, keys, w) * np.arange(8.0)).sum())(w)

    w, ours = normal(0, 8), functools.partial(run, statefx.cond, jax.vmap)
    assert_close(jax.jit(ours)(w), run(python_if, loop_map, w))
    if lowering == "loop":
        assert_close(ours(w), run(python_if, loop_map, w))


@pytest.mark.parametrize("strategy", ["gather", "select"])
def test_rbg_keys_in_experts(strategy):
    keys, experts = jax.random.split(jax.random.key(0, impl="rbg"), 8), normal(0, 2, 1024)
    expert = lambda w, key: w[0] * jax.random.normal(key)
    got = jax.jit(jax.vmap(lambda i, key: statefx.dispatch(i, expert, experts, key, strategy=strategy)))(
        PREDS * 1, keys
    )
    assert_close(got, loop_map(lambda i, key: expert(experts[i], key))(PREDS * 1, keys))


def once(pred, fun, x):
    return statefx.while_loop(lambda carry: carry[0], lambda carry: (False, fun(carry[1])), (pred, x))[1]


FAULTS = {
    "out-of-bounds indexing": lambda i, x: x.at[0].set(x[i * 100_000]),
    "out-of-bounds indexing for array of shape": lambda i, x: x.at[i * 100_000].set(1.0),
    "nan generated": lambda i, x: x.at[0].set(jnp.sqrt(0.5 - i)),
    "division by zero": lambda i, x: x.at[0].set(1 // (1 - i)),
}


@pytest.mark.parametrize("message", FAULTS)
@pytest.mark.parametrize("construct", [statefx.when, once])
def test_checkify_reports_the_lanes_that_run_a_fault(message, construct):
    lane = lambda p, i, x: construct(p, functools.partial(FAULTS[message], i), x)
    checked = jax.jit(checkify.checkify(jax.vmap(lane), errors=checkify.automatic_checks))
    error = lambda *faulty: checked(np.array([False, True]), np.int32(faulty), jnp.ones((2, 1 << 15)))[0].get()
    assert message in error(0, 1)
    assert error(1, 0) is None


@pytest.mark.parametrize("strategy", ["select", "gather"])
def test_checkify_finds_nothing_in_a_sound_gradient(strategy):
    def lane(w, n, x):
        body = lambda c: (c[0] + 1, statefx.dispatch(c[0], lambda w, x: jnp.sin(w * x), w, c[1], strategy=strategy))
        return statefx.while_loop(lambda c: c[0] < n, body, (0, x), checkpoints=2, strategy=strategy)[1]

    gradient = jax.grad(lambda w: jax.vmap(lane, (None, 0, 0))(w, np.int32([0, 9, 3]), jnp.ones(3)).sum())
    error, got = jax.jit(checkify.checkify(gradient, errors=checkify.automatic_checks))(normal(0, 2))
    assert error.get() is None
    assert_close(got, jax.jit(gradient)(normal(0, 2)))


@pytest.mark.parametrize("differs", ["test", "body", "neither"])
@pytest.mark.parametrize("effect", [jax.debug.callback, lambda fun, x: io_callback(fun, None, x)])
def test_each_lane_fires_its_first_test(differs, effect):
    def tests(loop, vmap, effect):
        seen = []

        def lane(n, x):
            def test(carry):
                effect(lambda i: seen.append(int(i)), carry[0])
                return carry[0] < (n if differs == "test" else 2)

            return loop(test, lambda c: (c[0] + (n if differs == "body" else 1), c[1] * x), (0, 1.0))[1]

        # Lanes that end together share their tests, as they share any code whose operands they share.
        jax.block_until_ready(vmap(lane)(np.int32([1, 2, 3]), jnp.ones(3)))
        jax.effects_barrier()
        return sorted(seen)

    want = [0, 1, 2] if differs == "neither" else tests(python_while, loop_map, lambda fun, x: fun(x))
    assert tests(statefx.while_loop, lambda lane: jax.jit(jax.vmap(lane)), effect) == want


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit])
def test_a_policy_that_offloads_residuals(inner, lowering):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[], names_which_can_be_offloaded=["h"], offload_src="device", offload_dst="pinned_host"
    )

    def gradient(cond):
        branch = inner(lambda w, x: jnp.tanh(checkpoint_name(x @ w, "h")) @ w)
        token = lambda w, x: cond(x[0] > 0, lambda: branch(w, x), lambda: x)
        layer = jax.checkpoint(lambda x, w: (jax.vmap(token, (None, 0))(w, x), None), policy=policy)
        return jax.jit(jax.grad(lambda w: (lax.scan(layer, normal(1, 16, 8), w)[0] ** 2).mean()))

    w = normal(0, 2, 8, 8) / 3
    assert "<host>" in str(jax.make_jaxpr(gradient(statefx.cond))(w))
    assert_close(gradient(statefx.cond)(w), gradient(lax.cond)(w))
