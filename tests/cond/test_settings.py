"""A setting that is scoped around a call, or inside a branch, holds however late statefx traces again."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close

import statefx

PREDS = np.array([True, False, True])


def once(pred, fun, x):
    return statefx.while_loop(lambda carry: carry[0], lambda carry: (False, fun(carry[1])), (pred, x))[1]


def excess(w, x):
    """`w * x`, by a way that loses it in single precision."""
    return (x @ (jnp.eye(2, dtype=jnp.float64) * (1 + 1e-10 * w.astype(jnp.float64))) - x) * 1e10


@pytest.mark.parametrize("construct", [statefx.when, once])
@pytest.mark.parametrize("scope", ["around the call", "in the branch"])
def test_double_precision(construct, scope, lowering):
    def branch(w, x):
        with jax.enable_x64(True):
            return excess(w, x.astype(jnp.float64)).astype(x.dtype)

    def lane(w, p, x):
        if scope == "in the branch":
            return construct(p, functools.partial(branch, w), x)
        with jax.enable_x64(True):
            return construct(p, functools.partial(excess, w), x.astype(jnp.float64)).astype(jnp.float32)

    batched, x = jax.vmap(lane, (None, 0, 0)), jnp.ones((3, 2))
    assert_close(jax.jit(batched)(jnp.float32(3), PREDS, x), np.where(PREDS[:, None], 3 * x, x), 1e-4)
    assert_close(jax.jit(jax.grad(lambda w: batched(w, PREDS, x).sum()))(jnp.float32(3)), np.float32(4), 1e-4)


@pytest.mark.parametrize("construct", [statefx.when, once])
def test_single_precision_in_a_program_of_double(construct, lowering):
    def step(w, x):
        with jax.enable_x64(False):
            return jax.vmap(lambda p, x: construct(p, lambda x: x[x.argmax()] * x * w, x))(PREDS, x).sum()

    with jax.enable_x64(True):
        assert_close(jax.jit(jax.grad(step))(jnp.float32(3), jnp.ones((3, 2), jnp.float32)), np.float32(4))


@pytest.mark.parametrize("construct", [statefx.when, once])
@pytest.mark.parametrize(("outer", "inner"), [("highest", None), (None, "highest")])
def test_the_precision_of_products(construct, outer, inner, lowering):
    def loss(w, x):
        with jax.default_matmul_precision(inner):
            return jax.vmap(lambda p, x: construct(p, lambda x: jnp.tanh(x @ w), x))(PREDS, x).sum()

    with jax.default_matmul_precision(outer):
        text = jax.jit(jax.grad(loss)).lower(jnp.eye(4), jnp.ones((3, 4))).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and {"HIGHEST" in line for line in products} == {inner == "highest"}


@pytest.mark.parametrize("construct", [statefx.when, once])
def test_a_custom_rule_is_traced_under_the_settings_of_the_call(construct):
    add = jax.custom_jvp(lambda x: x + jnp.ones(2))
    add.defjvp(lambda xs, ts: (xs[0] + jnp.ones(2), ts[0]))

    @jax.jit
    def loss(p, x):
        with jax.numpy_rank_promotion("allow"):
            return construct(p, add, x).sum()

    assert_close(jax.grad(loss, 1)(True, jnp.ones((3, 2))), jnp.ones((3, 2)))
