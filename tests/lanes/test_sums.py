"""Gradients of what the lanes share: the sum over the lanes that take the branch, with no copy for each."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, loop_map, normal, python_if, spec, temp_bytes
from jax import lax

import statefx


def descend(matvec, b):
    """NaN if `b` is zero, as the cotangent of a lane that only pads a pass would be."""
    x, r = jnp.zeros_like(b), b
    for _ in range(3):
        x += (r @ r) / (r @ matvec(r)) * r
        r = b - matvec(x)
    return x


def convolved(w, x):
    kernel = w.reshape(4, len(x) // 4, len(x))
    return lax.conv_general_dilated(
        x.reshape(1, 4, -1), kernel, (1,), "VALID", dimension_numbers=("NWC", "WIO", "NWC")
    )[0, 0]


@jax.custom_vjp
def product(x, w):
    return x @ w


product.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (saved[1] @ g, jnp.outer(saved[0], g)))

BRANCHES = {
    "masked and scaled": lambda w, x: x @ (jnp.where(w > 0, w.T, 0) * w[0, 0] / 3),
    "parts": lambda w, x: jnp.concatenate([x @ w[:, :2], x @ w[:, 2:]]) + w[-1],
    "looked up": lambda w, x: w[x.argmax()] * w[jnp.argsort(x)[:2]].sum(0),
    "scanned": lambda w, x: lax.scan(lambda h, v: (jnp.tanh(h @ w @ v), None), x, jnp.stack([w, -w]))[0],
    "counted": lambda w, x: lax.fori_loop(0, 2, lambda i, h: jnp.tanh(h @ jnp.stack([w, w * w])[i]), x),
    "checkpointed": jax.checkpoint(lambda w, x: jnp.tanh(x @ w) @ w),
    "a shared cond": lambda w, x: lax.cond(w[0, 0] > 0, lambda: x @ w, lambda: w @ x),
    "convolution": convolved,
    "custom rule": lambda w, x: product(x, w),
    "linear solve": lambda w, x: lax.custom_linear_solve(lambda v: w @ (w.T @ v) + v, x, descend, symmetric=True),
}


def gradient(cond, vmap, branch):
    # The branch gives NaN on the lanes that do not take it.
    lane = lambda w, p, x: cond(p > 0, lambda: branch(w, x * jnp.sqrt(p)), lambda: x)
    return jax.grad(lambda *args: jnp.sin(vmap(lane, (None, 0, 0))(*args)).sum())


@pytest.mark.parametrize("name", BRANCHES)
@pytest.mark.parametrize("strategy", ["gather", "select"])
def test_a_shared_gradient(name, strategy):
    ours = gradient(functools.partial(statefx.cond, strategy=strategy), jax.vmap, BRANCHES[name])
    python = gradient(python_if, loop_map, jax.jit(BRANCHES[name]))
    jitted, w, x = jax.jit(ours), normal(0, 8, 8) / 3, normal(1, 5, 8)
    for signs in [1, -1, -1, 1, -1], [-1] * 5:
        assert_close(jitted(w, np.float32(signs), x), python(w, np.float32(signs), x), 1e-4)
    assert temp_bytes(ours, spec(128, 128), spec(256), spec(256, 128)) < 256 * 128 * 128 * 4 / 3


def test_no_lane_takes_a_branch_whose_shared_factor_is_infinite(lowering):
    ours = gradient(statefx.cond, jax.vmap, lambda w, x: x @ jnp.log(w))
    assert not jax.jit(ours)(jnp.zeros((4, 4)), -jnp.ones(3), normal(0, 3, 4)).any()


@pytest.mark.parametrize("strategy", ["gather", "loop"])
def test_narrow_gradients_are_summed_in_float32(strategy):
    def loss(w, x):
        lane = lambda x: statefx.cond(x[0] > 0, lambda: x @ w, lambda: x, strategy=strategy, rate=0.001)
        return jax.vmap(lane)(x).astype(jnp.float32).sum()

    got = jax.jit(jax.grad(loss))(jnp.eye(8, dtype=jnp.bfloat16), jnp.full((4096, 8), 1 + 2**-5, jnp.bfloat16))
    assert got.dtype == jnp.bfloat16
    np.testing.assert_allclose(got.astype(np.float32), 4096 * (1 + 2**-5), rtol=2**-8)


def mixed_precision(w, x, how):
    """Every lane adds about as much to the gradient of `w` as the dtype of `x` can hold."""
    narrow = w.astype(x.dtype)
    layer = {
        "scaled": lambda: narrow[0] * x,
        "product": lambda: x @ narrow.T,
        "shared": lambda: narrow[0] * jnp.finfo(x.dtype).max / 2,
        "looked up": lambda: narrow[x.argmax()] * x,
        "scanned": lambda: lax.scan(lambda _, row: (None, (row * x)[0]), None, narrow)[1],
        "nested": lambda: statefx.when(x[0] > 0, lambda x: x @ narrow, x),
        "looped": lambda: statefx.while_loop(lambda c: c[0] < x[0], lambda c: (x[0], c[1] @ narrow), (0 * x[0], x))[1],
    }[how]
    return layer().astype(w.dtype)


@pytest.mark.parametrize("how", ["scaled", "product", "shared", "looked up", "scanned", "nested", "looped"])
@pytest.mark.parametrize(("dtype", "strategy"), [(jnp.float16, "gather"), (jnp.float8_e4m3fn, "select")])
def test_the_sum_over_lanes_is_not_made_in_the_dtype_that_a_weight_is_cast_to(how, dtype, strategy):
    branch = functools.partial(mixed_precision, how=how)
    strategy = "gather" if how == "looped" else strategy  # A loop cannot be selected.
    w, x = jnp.eye(48) / 64, jnp.full((12, 48), 2.0 ** (jnp.finfo(dtype).maxexp - 2), dtype)
    lane = lambda w, p, x: statefx.cond(p, lambda: branch(w, x), lambda: jnp.zeros(48), strategy=strategy)
    got = jax.jit(jax.grad(lambda w: jax.vmap(lane, (None, 0, 0))(w, jnp.arange(12) < 9, x).sum()))(w)
    assert_close(got, 9 * jax.jit(jax.grad(lambda w: branch(w, x[0]).sum()))(w))


def test_narrow_gradients_of_nested_vmaps_that_run_one_after_another():
    def loss(w, own, x):
        lane = lambda own, x: statefx.when(x[0] > 0, lambda x: x * w + own[:1], x, strategy="loop")
        return jax.vmap(jax.vmap(lane, (None, 0)))(own, x).astype(jnp.float32).sum()

    ones = functools.partial(jnp.ones, dtype=jnp.bfloat16)
    assert jax.jit(jax.grad(loss))(ones(1), ones((64, 2048)), ones((64, 17, 1))) == 64 * 17
