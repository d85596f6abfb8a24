"""Custom rules and checkpoints are as well known in the hijax form, which JAX is moving to, as in today's."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, normal
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import statefx

# Older JAX cannot batch a name in the hijax form.
named = checkpoint_name if jax.__version_info__ >= (0, 12) else lambda x, _: x


def clipped():
    fun = jax.custom_vjp(lambda x: jnp.tanh(x))
    fun.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
    return fun


def scaled():
    fun = jax.custom_jvp(lambda x: jnp.tanh(x))
    fun.defjvps(lambda t, *_: 3 * t)
    return fun


ACTIVATIONS = {
    "jax_custom_jvp3": scaled,
    "jax_custom_vjp3": clipped,
    "jax_remat3": lambda: jax.checkpoint(lambda x: named(jnp.tanh(x), "saved")),
}


@contextlib.contextmanager
def setting(flag, value):
    if flag not in jax.config.values:
        pytest.skip("this JAX has no such flag")
    before = jax.config.values[flag]
    jax.config.update(flag, value)
    try:
        yield
    finally:
        jax.config.update(flag, before)


def in_a_scan(layer, xs):
    step = lambda xs, _: (jax.vmap(lambda x: statefx.when(x[0] > 0, layer, x))(xs), None)
    return lax.scan(step, xs, length=16)[0]


def in_a_loop(layer, xs):
    lane = lambda x: statefx.while_loop(lambda c: c[0] < 9 * x[0], lambda c: (c[0] + 1, layer(c[1])), (0, x))[1]
    return jax.vmap(lane)(xs)


@pytest.mark.parametrize("form", [in_a_scan, in_a_loop])
@pytest.mark.parametrize("flag", ACTIVATIONS)
def test_a_gradient_has_the_same_value_lowerings_and_memory(flag, form):
    w, xs = normal(0, 16, 256) / 16, normal(1, 64, 16)

    def measure(value):
        with setting(flag, value):
            activation = ACTIVATIONS[flag]()
            grad = jax.jit(jax.grad(lambda w: form(lambda x: activation(x @ w) @ w.T, xs).sum()))
            lowerings = [site.lowering for site in statefx.explain(grad, w).sites]
            compiled = grad.lower(w).compile()
            return compiled(w), lowerings, compiled.memory_analysis().temp_size_in_bytes

    (want, lowerings, memory), coming = measure(False), measure(True)
    assert_close(coming[0], want, 1e-3)
    assert coming[1] == lowerings and coming[2] < 1.3 * memory


@pytest.mark.parametrize("flag", ACTIVATIONS)
def test_eager_calls_tell_two_functions_apart(flag):
    def wrapped(fun):
        if flag == "jax_remat3":
            return jax.checkpoint(fun)
        if flag == "jax_custom_jvp3":
            (fun := jax.custom_jvp(fun)).defjvps(None)
        else:
            (fun := jax.custom_vjp(fun)).defvjp(lambda x: (x, None), lambda _, g: (g,))
        return fun

    with setting(flag, True):
        for fun in jnp.sin, jnp.cos:
            assert_close(statefx.when(jnp.array(True), wrapped(fun), 1.0), fun(1.0))
