"""Branches with `custom_jvp` and `custom_vjp` rules, which need not match their functions or be linear."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, forced, loop_map, normal, python_if, spec, temp_bytes
from jax import lax

import statefx


def with_backward(rule):
    """The identity, with `rule` for its pullback."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return identity


@jax.custom_vjp
def product(x, w):
    return x @ w


product.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (2 * saved[1] @ g, 2 * jnp.outer(saved[0], g)))
clipped = with_backward(lambda g: jnp.clip(g, -0.1, 0.1))
normalised = with_backward(lambda g: g / jnp.linalg.norm(g))  # NaN for a zero cotangent.
nudged = with_backward(lambda g: g + 1)

BRANCHES = {
    "shared and own": lambda cond, w, x: product(x, w),
    "on a shared weight": lambda cond, w, x: x @ clipped(w),
    "not finite at zero": lambda cond, w, x: normalised(x @ w),
    "in jit and checkpoint": lambda cond, w, x: jax.jit(jax.checkpoint(lambda x: nudged(x @ clipped(w))))(x),
    "in scan": lambda cond, w, x: lax.scan(lambda h, _: (nudged(h) @ w, None), x, length=2)[0],
    "in a conditional": lambda cond, w, x: cond(x[0] > 0, lambda: nudged(x @ w), lambda: x @ clipped(w)),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_backward_rule_runs_for_each_lane_that_takes_it(name):
    def loss(cond, vmap):
        lane = lambda w, p, x: cond(p, lambda: BRANCHES[name](cond, w, x), lambda: x)
        return lambda w, xs: jnp.sin(vmap(lane, (None, 0, 0))(w, np.array([True, False, True, True, False]), xs)).sum()

    args = normal(0, 5, 5), normal(1, 5, 5)
    want = jax.grad(loss(python_if, loop_map), (0, 1))(*args)
    for lowering in "gather", "select":
        with forced(lowering):
            assert_close(jax.jit(jax.grad(loss(statefx.cond, jax.vmap), (0, 1)))(*args), want, 1e-4)


def test_a_backward_rule_under_vmap_of_grad(lowering):
    gradient = lambda cond: jax.grad(lambda w, p, x: jnp.sin(cond(p, lambda: product(x, w), lambda: x)).sum(), (0, 2))
    args = normal(0, 5, 5), jnp.array([True, False, True]), normal(1, 3, 5)
    got = jax.jit(jax.vmap(gradient(statefx.cond), (None, 0, 0)))(*args)
    assert_close(got, loop_map(gradient(python_if), (None, 0, 0))(*args), 1e-4)


def test_a_rule_on_a_lanes_own_values_leaves_weights_shared():
    def loss(w, frozen, xs):
        lane = lambda x: statefx.cond(x[0] > 0, lambda: product(clipped(x @ w), frozen), lambda: x, strategy="select")
        return jax.vmap(lane)(xs).sum()

    assert temp_bytes(jax.grad(loss), spec(128, 128), spec(128, 128), spec(256, 128)) < 256 * 128 * 128 * 4 / 8


def doubling(kind, log=None):
    """The identity, but twice that under differentiation."""

    def doubled(x):
        if log is not None:
            jax.debug.callback(lambda: log.append(1))
        return 2 * x

    fun = kind(lambda x: x)
    if kind is jax.custom_vjp:
        fun.defvjp(lambda x: (doubled(x), None), lambda _, g: (g,))
    else:
        fun.defjvp(lambda xs, ts: (doubled(*xs), *ts))
    return fun


@pytest.mark.parametrize("kind", [jax.custom_vjp, jax.custom_jvp])
def test_under_differentiation_the_output_is_the_rules(kind, strategy):
    fun = doubling(kind)
    loss = lambda cond: lambda x, p: cond(p, lambda: jnp.sin(fun(x)), lambda: x, strategy=strategy) ** 2
    for transform in jax.value_and_grad, lambda f: jax.value_and_grad(jax.grad(f)), lambda f: f:
        assert_close(jax.jit(transform(loss(statefx.cond)))(1.0, True), transform(loss(python_if))(1.0, True))


@pytest.mark.parametrize("kind", [jax.custom_vjp, jax.custom_jvp])
def test_a_callback_in_a_rule_fires_once_in_the_forward_pass(kind):
    fun = doubling(kind, log := [])
    step = jax.jit(lambda x, p: statefx.cond(p, lambda: jnp.sin(fun(x)), lambda: x))
    _, pull = jax.vjp(lambda x: step(x, True), 1.0)
    jax.effects_barrier()
    assert log == [1]
    assert_close((pull(1.0), pull(1.0)), ((jnp.cos(2.0),),) * 2)
    jax.effects_barrier()
    assert log == [1]


def test_a_conditional_in_a_custom_jvp_rule(lowering):
    @jax.custom_jvp
    def f(x):
        return jnp.abs(x)

    f.defjvp(lambda xs, ts: (f(xs[0]), statefx.cond(xs[0] > 0, lambda t: 2 * t, lambda t: -3 * t, ts[0])))
    x = jnp.array([1.0, -1.0])
    assert jax.jit(jax.grad(lambda x: jax.vmap(f)(x).sum()))(x).tolist() == [2, -3]
    assert jax.jit(jax.vmap(jax.grad(f)))(x).tolist() == [2, -3]


def test_a_backward_rule_with_a_ref_of_its_own_in_a_branch_whose_products_are_reused():
    def doubled(g):
        ref = jax.new_ref(g)
        ref[...] *= 2
        return ref[...]

    def loss(cond, w, p):
        return (cond(p, lambda: with_backward(doubled)(jnp.tanh(w @ w)), lambda: w, strategy="cond") ** 2).sum()

    w = normal(0, 128, 128) / 16
    got = jax.jit(jax.grad(functools.partial(loss, statefx.cond)))(w, True)
    assert_close(got, jax.grad(functools.partial(loss, python_if))(w, True), 1e-4)


def through_ref(x):
    scratch = jax.new_ref(x)
    scratch[...] = jnp.sin(scratch[...])
    return scratch[...]


def tripling_slope(fun):
    """`fun`, with a rule that is not its derivative."""
    ruled = jax.custom_jvp(fun)
    ruled.defjvp(lambda xs, ts: (ruled(*xs), 3 * ts[0]))
    return ruled


def beside_a_ref(x):
    return with_backward(lambda g: 5 * g)(tripling_slope(jnp.cos)(through_ref(x)))


@pytest.mark.parametrize(
    "fun",
    [
        beside_a_ref,
        jax.jit(beside_a_ref),
        lambda x: jax.lax.cond(x > 0, beside_a_ref, jnp.sin, x),
    ],
    ids=["beside it", "in jit", "in lax.cond"],
)
@pytest.mark.parametrize("construct", ["cond", "while_loop", "while_loop with a Ref from outside"])
def test_rules_are_kept_where_a_ref_is_used(fun, construct):
    def f(p, x):
        if construct == "cond":
            return statefx.cond(p, fun, lambda x: x, x)
        if construct == "while_loop":
            return statefx.while_loop(lambda s: s[0], lambda s: (False, fun(s[1])), (p, x))[1]
        held = jax.new_ref(x)
        statefx.while_loop(lambda going: going, lambda _: (jax.ref.set(held, ..., fun(held[...])), False)[1], p)
        return held[...]

    assert_close(jax.jit(jax.grad(f, 1))(True, 0.5), jax.jit(jax.grad(fun))(0.5))


def test_a_rule_is_kept_around_a_ref():
    if jax.config.values.get("jax_custom_jvp3"):
        pytest.skip("JAX cannot yet discharge a Ref inside its new custom_jvp")
    f = lambda p, x: statefx.cond(p, tripling_slope(through_ref), lambda x: x, x)
    assert jax.jit(jax.grad(f, 1))(True, 0.5) == 3


def test_a_rule_that_takes_a_ref_is_refused_and_not_lost():
    if jax.config.values.get("jax_custom_vjp3"):
        pytest.skip("JAX itself refuses to discharge a Ref that its new custom_vjp takes")
    tap = jax.custom_vjp(lambda ref, x: x)
    tap.defvjp(lambda ref, x: (x, None), lambda _, g: (None, 10 * g))
    ref = jax.new_ref(0.0)
    with pytest.raises(ValueError, match=r"custom derivative rule at .*test_custom_rules.* takes a Ref"):
        statefx.scan(lambda x, _: (tap(ref, x), None), 1.0, length=2, checkpoints=2)


@pytest.mark.parametrize("pred", [np.array([True, False]), np.array(True)])
def test_a_rule_and_its_conditional_agree_on_the_batch_axis(pred):
    double = lambda cond, p, z: cond(p, lambda z: 2 * z, lambda z: z, z)
    f = jax.custom_vjp(functools.partial(double, statefx.cond))
    f.defvjp(lambda p, z: (double(jax.lax.cond, p, z), p), lambda p, g: (None, double(jax.lax.cond, p, g)))
    x = normal(0, 3, 2)
    got, _ = jax.vjp(functools.partial(jax.jit(jax.vmap(f, (0 if pred.ndim else None, 1))), pred), x)
    assert_close(got, (x * np.broadcast_to(1 + pred, (3, 2))).T)
