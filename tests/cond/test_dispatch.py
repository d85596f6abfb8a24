"""`dispatch`, against indexing the weights for each lane."""

import functools

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, loop_map, normal, python_if, spec, temp_bytes
from jax import P

import statefx


def indexed(index, fun, stacked, *operands, **_):
    count = len(jax.tree.leaves(stacked)[0])
    return fun(jax.tree.map(lambda a: a[jnp.clip(index, 0, count - 1)], stacked), *operands)


def expert(w, x):
    return jnp.tanh(x @ w["up"]) @ w["down"]


def weights(count, width=24):
    return {"up": normal(0, count, width, 32) / 5, "down": normal(1, count, 32, width) / 5}


def top_k(dispatch, w, choices, gates, x):
    def token(choices, gates, x):
        return gates @ jax.vmap(lambda choice: dispatch(choice, expert, w, x))(choices)

    return jnp.sin(jax.vmap(token)(choices, gates, x)).sum()


def test_top_k_with_gradients_for_weights_gates_and_inputs(lowering):
    ours, plain = (
        jax.jit(jax.value_and_grad(functools.partial(top_k, f), (0, 2, 3))) for f in (statefx.dispatch, indexed)
    )
    spread = np.random.default_rng(0).integers(-1, 7, (37, 2))
    for choices in spread, np.full((37, 2), 3), np.minimum(spread, 1):
        args = weights(5), choices, normal(2, 37, 2), normal(3, 37, 24)
        assert_close(ours(*args), plain(*args), 1e-4)


STACKS = {
    "eager": lambda f: jax.grad(lambda *a: jax.vmap(f, (None, 0, 0))(*a).sum()),
    "one lane": lambda f: jax.jit(jax.grad(lambda w, i, x: f(w, i[1], x[0]) + f(w, 2, x[1]))),
    "vmap(grad)": lambda f: jax.jit(jax.vmap(jax.grad(f), (None, 0, 0))),
    "checkpoint": lambda f: jax.jit(jax.grad(lambda *a: jax.vmap(jax.checkpoint(f), (None, 0, 0))(*a).sum())),
    "second order": lambda f: jax.jit(
        lambda w, *a: jax.jvp(jax.grad(lambda w: jax.vmap(f, (None, 0, 0))(w, *a).sum()), (w,), (w,))
    ),
}


@pytest.mark.parametrize("name", STACKS)
def test_transforms(name):
    lane = lambda dispatch, w, i, x: (dispatch(i, expert, w, x) ** 2).sum()
    args = weights(4), jnp.array([3, 0, 3, 1, 3]), normal(2, 5, 24)
    ours, plain = (STACKS[name](functools.partial(lane, f)) for f in (statefx.dispatch, indexed))
    assert_close(ours(*args), plain(*args), 1e-4)


@pytest.mark.parametrize("outer", ["gather", "select"])
def test_inside_a_batched_conditional(outer):
    def loss(cond, dispatch, vmap, w, x):
        lane = lambda p, i, x: cond(p, lambda: dispatch(i, expert, w, x), lambda: x, strategy=outer)
        return (vmap(lane)(np.arange(9) % 3 > 0, np.arange(9) % 4, x) ** 2).sum()

    ours = jax.jit(jax.grad(functools.partial(loss, statefx.cond, statefx.dispatch, jax.vmap), (0, 1)))
    plain = jax.grad(functools.partial(loss, python_if, indexed, loop_map), (0, 1))
    assert_close(ours(weights(4), normal(2, 9, 24)), plain(weights(4), normal(2, 9, 24)), 1e-4)


def test_an_expert_that_no_lane_picks_gets_zeros_even_if_it_holds_nan(lowering):
    w = jax.tree.map(lambda a: a.at[1].set(jnp.nan), weights(3))
    loss = lambda w: jax.vmap(lambda i, x: statefx.dispatch(i, expert, w, x))(
        jnp.array([0, 2, 2]), normal(2, 3, 24)
    ).sum()
    value, gradient = jax.jit(jax.value_and_grad(loss))(w)
    assert np.isfinite(value) and not gradient["up"][1].any() and gradient["up"][2].any()


def test_one_body_for_any_number_of_experts_and_no_weights_for_each_lane():
    traces = []

    def loss(w, choices, x):
        counted = lambda w, x: traces.append(1) or jnp.tanh(x @ w)
        return (jax.vmap(lambda i, x: statefx.dispatch(i, counted, w, x))(choices, x) ** 2).sum()

    args = lambda count: (spec(count, 128, 128), jax.ShapeDtypeStruct((2048,), jnp.int32), spec(2048, 128))
    few, many = (jax.jit(jax.grad(loss)).lower(*args(count)).as_text().count("dot_general") for count in (8, 256))
    assert len(traces) == 2 and many <= 2 * few
    assert temp_bytes(jax.grad(loss), *args(256)) < 8 * 2048 * 128 * 4


def test_sharded_tokens():
    mapped = lambda dispatch: lambda w, i, x: jax.vmap(lambda i, x: dispatch(i, expert, w, x))(i, x)
    gradient = lambda f: jax.jit(jax.grad(lambda *a: (f(*a) ** 2).sum(), (0, 2)))
    w, choices, x = weights(3), np.arange(16) % 5, normal(2, 16, 24)
    want = gradient(mapped(indexed))(w, choices, x)
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        args = jax.device_put((w, choices, x), (P(), P("x"), P("x")))
        sharded = jax.shard_map(mapped(statefx.dispatch), in_specs=(P(), P("x"), P("x")), out_specs=P("x"))
        for f in sharded, mapped(statefx.dispatch):
            assert_close(gradient(f)(*args), want, 1e-4)


def stacked_model(framework):
    keys, x = jax.random.split(jax.random.key(0), 3), jnp.ones(4)
    if framework == "nnx":
        from flax import nnx

        return nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(keys), lambda layer, x: layer(x)
    model = nn.Dense(4) if framework == "linen" else hk.without_apply_rng(hk.transform(lambda x: hk.Linear(4)(x)))
    return jax.vmap(model.init, (0, None))(keys, x), model.apply


@pytest.mark.parametrize("framework", ["haiku", "linen", "nnx"])
def test_stacked_models(framework):
    stacked, apply = stacked_model(framework)
    loss = lambda f, m: (jax.vmap(lambda i, x: f(i, apply, m, x))(jnp.array([2, 0, 2]), normal(0, 3, 4)) ** 2).sum()
    ours, plain = (jax.jit(jax.grad(functools.partial(loss, f)))(stacked) for f in (statefx.dispatch, indexed))
    assert_close(ours, plain)


@pytest.mark.parametrize(
    ("stacked", "message"),
    [
        ({"a": np.ones((3, 2)), "b": np.ones((4, 2))}, r"3 in stacked\['a'\]; 4 in stacked\['b'\]"),
        ([np.ones(3), 0.5], r"none in stacked\[1\]"),
        ({}, "no expert"),
    ],
)
def test_first_axes_that_differ_are_named(stacked, message):
    with pytest.raises(ValueError, match=message):
        statefx.dispatch(0, lambda w: w, stacked)


def test_a_boolean_index_is_clamped_to_one_expert():
    scale = lambda flag, x: statefx.dispatch(flag, jnp.multiply, jnp.array([2.0]), x, strategy="gather")
    assert jax.jit(jax.vmap(scale))(jnp.array([True, False]), jnp.ones(2)).tolist() == [2, 2]


def test_a_product_that_is_saved_for_the_gradient_is_computed_once():
    def loss(w, choices, xs):
        token = lambda choice, x: statefx.dispatch(choice, lambda w, x: jnp.tanh(x @ w), w, x, strategy="gather")
        return (jax.vmap(token)(choices, xs) ** 2).sum()

    args = jnp.ones((4, 256, 256)), jnp.arange(64) % 4, jnp.ones((64, 256))
    products = lambda fun: jax.jit(fun).lower(*args).compile().as_text().count(" dot(")
    assert 0 < products(jax.grad(loss)) == 2 * products(loss)
