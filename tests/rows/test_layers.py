"""Layers that were written for the whole batch, under a mask: the values of `jnp.where`, and what is skipped."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, forced, normal
from jax import lax

import statefx
from statefx._cost.overrides import Overrides, Recorder, overrides
from statefx._jaxpr import jaxprs

B, T, D = 4, 4, 8  # Equal sizes, so that a shape does not tell which axis is which.
X, W, KEY = normal(0, B, T, D), normal(1, D, D) / 3, jax.random.key(0)
TOKENS, ROWS = np.asarray(normal(2, B, T) > 0), np.array([True, False, False, True])
IDS = np.arange(B * T).reshape(B, T) * 5 % D

pytestmark = pytest.mark.usefixtures("broadcasting")


@pytest.fixture
def broadcasting():
    with jax.numpy_rank_promotion("allow"):
        yield


def where(mask, fun, x):
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), fun(x), x)


def mlp(w, x):
    gate, up = jnp.split(x @ jnp.concatenate([w, w.T], 1), 2, -1)
    return (jax.nn.silu(gate) * jax.nn.relu(up)) @ w


def dropout(x, key=KEY):
    return jnp.where(jax.random.bernoulli(key, 0.7, x.shape), x / 0.7, 0)


def attention(w, x):
    heads = (x @ w).reshape(B, T, 2, -1)
    return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(x.shape)


def with_backward(backward):
    """A product whose backward rule gives `backward(x, w, cotangent)`."""
    product = jax.custom_vjp(lambda x, w: x @ w)
    product.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: backward(*saved, g))
    return lambda w, x: product(x, w)


def with_tangent(tangent):
    double = jax.custom_jvp(lambda x: 2 * x)
    double.defjvp(lambda xs, ts: (double(*xs), tangent(*xs, *ts)))
    return lambda w, x: double(x @ w)


def layers(step, w, x):
    return lax.scan(lambda x, own: (step(*own, x), None), x, (jnp.stack([w, w.T]), jax.random.split(KEY)))[0]


def cached(write):
    """Writes each row's first token to its own place, and then reads all of the row."""
    return lambda w, x: jnp.cumsum(write(x, x[:, 0] @ w, jnp.asarray(IDS[:, 0] % T)), 1)


def solved(w, x):
    square = jnp.einsum("btd,bsd->bts", x, x) + jnp.eye(T)
    return jnp.linalg.solve(square, x @ w) * jnp.linalg.eigvalsh(square)[..., None]


def halved(w, x):
    shrink = lambda x: statefx.while_loop(lambda x: x @ x > 1, lambda x: jnp.tanh(x @ w) / 2, x)
    return jax.vmap(jax.vmap(shrink))(x)


def plainly_halved(w, x):
    count = lambda x: lax.while_loop(lambda c: c[0] @ c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 1.0))[1]
    return x * jax.vmap(jax.vmap(count))(lax.stop_gradient(x @ w))[..., None]


outer = functools.partial(jnp.einsum, "btd,bte->de")
ALL, SOME, NONE = (0.8, 1), (0.15, 0.8), (0, 0.15)  # The share of the FLOPs that is row-wise.
BY_TOKEN = {
    "gated MLP": (mlp, ALL),
    "dropout": (lambda w, x: dropout(mlp(w, x)), ALL),
    "rbg dropout": (lambda w, x: dropout(mlp(w, x), jax.random.key(0, impl="rbg")), ALL),
    "keys for each token": (lambda w, x: jax.vmap(jax.vmap(dropout))(x @ w, jax.random.split(KEY, (B, T))), ALL),
    "flattened tokens": (lambda w, x: mlp(w, x.reshape(B * T, D)).reshape(x.shape), ALL),
    "time first": (lambda w, x: mlp(w, x.swapaxes(0, 1).reshape(-1, D)).reshape(T, B, D).swapaxes(0, 1), ALL),
    "repeated tokens": (lambda w, x: mlp(w, jnp.repeat(x, 2, 1)).reshape(B, T, 2, D).sum(2), ALL),
    "shifted tokens": (lambda w, x: mlp(w, jnp.concatenate([x, x], 1))[:, 1 : T + 1], ALL),
    "positions": (lambda w, x: mlp(w, x * jnp.cos(jnp.arange(T))[:, None]), ALL),
    "a vector for each sequence": (lambda w, x: mlp(w, x * jnp.tanh(X[:, :1] @ w)), ALL),
    "closed-over batch": (lambda w, x: mlp(w, x + jnp.sin(X)), ALL),
    "embedding": (lambda w, x: mlp(w, w[IDS] * jnp.take_along_axis(x, IDS[..., None], -1)), ALL),
    "picked by arange": (
        lambda w, x: x * mlp(w, x).reshape(-1, D)[np.arange(B * T), IDS.ravel()].reshape(B, T, 1),
        ALL,
    ),
    "sort and top-k": (lambda w, x: jnp.sort(x @ w).cumsum(-1) * lax.top_k(x, 2)[0].sum(-1, keepdims=True), ALL),
    "searchsorted": (lambda w, x: x * jnp.searchsorted(jnp.arange(3.0), mlp(w, x)), (0, 1)),
    "attention, then an MLP": (lambda w, x: mlp(w, x + attention(w, x)), SOME),
    "an MLP, then attention": (lambda w, x: attention(w, mlp(w, x)), NONE),
    "batch statistics": (lambda w, x: mlp(w, (x - x.mean((0, 1))) / x.std((0, 1))), ALL),
    "transposed tokens": (lambda w, x: mlp(w, x) + mlp(w, x).swapaxes(0, 1), ALL),
    "one value at two places": (lambda w, x: (y := mlp(w, x)) + y.swapaxes(0, 1), NONE),
    "rolled tokens": (lambda w, x: jnp.roll(mlp(w, x), 1, 1), NONE),
    "one scale": (lambda w, x: (y := mlp(w, x)) / abs(y).max(), NONE),
    "checkpoint": (jax.checkpoint(mlp), ALL),
    "checkpoints with dropout": (lambda w, x: (f := jax.checkpoint(lambda x: dropout(mlp(w, x))))(f(x @ w)), ALL),
    "scan over layers": (functools.partial(layers, lambda w, _, x: x + mlp(w, x)), ALL),
    "scan with dropout": (functools.partial(layers, lambda w, key, x: x + dropout(mlp(w, x), key)), ALL),
    "scan with attention": (functools.partial(layers, lambda w, _, x: mlp(w, attention(w, x))), NONE),
    "scan over tokens": (lambda w, x: lax.map(lambda x: mlp(w, x), x.swapaxes(0, 1)).swapaxes(0, 1), NONE),
    "lax.cond": (lambda w, x: lax.cond(w[0, 0] > 0, mlp, lambda w, x: x @ w, w, x), ALL),
    "lax.cond with dropout": (lambda w, x: lax.cond(w[0, 0] > 0, lambda x: dropout(mlp(w, x)), jnp.sin, x), ALL),
    "lax.while_loop": (plainly_halved, ALL),
    "platform_dependent": (lambda w, x: lax.platform_dependent(x, cpu=lambda x: mlp(w, x), default=jnp.sin), ALL),
    "barrier": (lambda w, x: lax.optimization_barrier((mlp(w, x), w))[0], ALL),
    "backward rule": (with_backward(lambda x, w, g: (jnp.clip(g, -0.5, 0.5) @ w.T, outer(x, g))), ALL),
    "clipped weight gradient": (with_backward(lambda x, w, g: (g @ w.T, jnp.clip(outer(x, g), -1, 1))), NONE),
    "scaled by all cotangents": (with_backward(lambda x, w, g: (g @ w.T / abs(g).max(), outer(x, g))), NONE),
    "gradient from nothing": (with_backward(lambda x, w, g: (g @ w.T + x, outer(x, g))), NONE),
    "a weight's gradient from nothing": (with_backward(lambda x, w, g: (g @ w.T, outer(x, g) + 1)), NONE),
    "tangent rule": (with_tangent(lambda x, t: t * x), ALL),
    "tangents that mix": (with_tangent(lambda x, t: t - t.mean(1, keepdims=True)), NONE),
    "inner mask": (lambda w, x: statefx.when(x[..., 0] > 0, lambda x: mlp(w, x), x), ALL),
    "inner mask of rows": (lambda w, x: statefx.when(~ROWS, lambda x: mlp(w, x), x), ALL),
    "inner scalar": (lambda w, x: statefx.when(w[0, 0] > 0, lambda x: dropout(mlp(w, x)), x), ALL),
    "inner dispatch": (
        lambda w, x: statefx.dispatch(
            IDS[..., None] % np.array([2, 3]), mlp, jnp.stack([w, -w, w.T]), x[:, :, None]
        ).sum(2),
        ALL,
    ),
    "inner loop": (halved, ALL),
}
BY_ROW = {
    "attention": (attention, ALL),
    "convolution": (
        lambda w, x: lax.conv_general_dilated(
            x, jnp.stack([w, w.T]), [1], "SAME", dimension_numbers=("NWC", "WIO", "NWC")
        ),
        ALL,
    ),
    "cache by arange": (cached(lambda cache, row, at: cache.at[jnp.arange(B), at].set(row)), ALL),
    "cache by vmap": (cached(jax.vmap(lambda cache, row, at: lax.dynamic_update_index_in_dim(cache, row, at, 0))), ALL),
    "cache at one place": (cached(lambda cache, row, at: lax.dynamic_update_index_in_dim(cache, row, at[1], 1)), ALL),
    "cache of another row": (cached(lambda cache, row, at: cache.at[jnp.arange(B)[::-1], at].set(row)), SOME),
    "linear algebra": (solved, ALL),
    "inner mask of tokens": (BY_TOKEN["inner mask"][0], ALL),
}
CASES = {name: (TOKENS, *case) for name, case in BY_TOKEN.items()} | {
    name: (ROWS, *case) for name, case in BY_ROW.items()
}


def loss(when, mask, layer):
    return lambda w, x: jnp.sin(when(mask, functools.partial(layer, w), x)).sum()


def maskings(fun, *args):
    """What tracing records of each mask, the outermost first."""
    with overrides(Overrides(recorder=Recorder())):
        eqns = jaxprs.walk(jax.make_jaxpr(fun)(*args))
        return {eqn.params["site"].name: eqn.params["site"].masking for eqn in eqns if "site" in eqn.params}


@pytest.mark.parametrize("name", CASES)
def test_the_share_that_is_skipped(name):
    mask, layer, (least, most) = CASES[name]
    masking = maskings(loss(functools.partial(statefx.when, name="outer"), mask, layer), W, X)["outer"]
    assert least <= masking.row_wise_share <= most, masking


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_those_of_where(name):
    mask, layer, _ = CASES[name]
    run = lambda when: jax.jit(jax.value_and_grad(loss(when, mask, layer), (0, 1)))(W, X)
    assert_close(run(functools.partial(statefx.when, strategy="gather")), run(where), 2e-4)


@pytest.mark.parametrize("name", ["gated MLP", "tangent rule", "scan with dropout"])
def test_second_derivatives(name):
    mask, layer, _ = CASES[name]
    curvature = lambda when: jax.jit(lambda w: jax.jvp(jax.grad(loss(when, mask, layer)), (w, X), (w, X)))(W)
    with forced("gather"):
        assert_close(curvature(statefx.when), curvature(where), 1e-3)


@pytest.mark.parametrize("name", ["dropout", "backward rule", "scan with dropout", "cache by arange"])
def test_eagerly_and_without_leaks(name, leak_checker):
    mask, layer, _ = CASES[name]
    assert_close(*(jax.grad(loss(when, mask, layer))(W, X) for when in (statefx.when, where)), 2e-4)


def test_the_report_names_the_line_that_stops_more():
    def layer(x):
        hidden = mlp(W, x)
        scale = abs(hidden).max()
        return hidden / scale @ W

    (site,) = statefx.explain(lambda x: statefx.when(x[..., 0] > 0, layer, x), X).sites
    assert site.stopped_at == f"{__file__}:{layer.__code__.co_firstlineno + 2}" and site.stopped_by == "reduce_max"
    assert 0.15 < site.row_wise_share < 0.3 and f"skip {site.row_wise_share:.0%} of its FLOPs; reduce_max" in str(site)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jax.checkpoint(lambda x: dropout(f(x)))])
def test_a_dead_lane_adds_no_nan_to_a_gradient(wrap, lowering):
    x = jnp.where(TOKENS[..., None], abs(X), -1)
    grad = lambda when, x: jax.grad(lambda w: when(TOKENS, wrap(lambda x: jnp.sqrt(x) @ w), x).sum())(W)
    assert_close(grad(statefx.when, x), grad(where, abs(x)), 1e-4)


EXPERTS, CHOICES = jnp.stack([W, -W, W.T]), IDS[..., None] % np.array([2, 3])
IN_EXPERTS = [
    "dropout",
    "flattened tokens",
    "positions",
    "batch statistics",
    "scan over layers",
    "backward rule",
    "checkpoints with dropout",
]


def by_switch(index, fun, stacked, x, where=None):
    results = [fun(w, x) for w in stacked]
    chosen = jnp.select([(index == e)[..., None] for e in range(len(stacked))], results)
    return chosen if where is None else jnp.where(jnp.expand_dims(where, range(where.ndim, chosen.ndim)), chosen, 0)


def clipping(w):
    identity = jax.custom_vjp(lambda w: w)
    identity.defvjp(lambda w: (w, None), lambda _, g: (g.clip(-0.5, 0.5),))
    return identity(w)


in_fp8 = lambda w: w.astype(jnp.float8_e4m3fn).astype(w.dtype)
EXPERT_FUNS = {name: CASES[name][1] for name in IN_EXPERTS} | {
    "a table of positions": lambda w, x: mlp(w, x + w[1 : T + 1]),
    "weights with a clipped gradient": lambda w, x: mlp(clipping(w), x),
    "weights with no rule": lambda w, x: mlp(jax.device_put(w), x),
    "weights in fp8": lambda w, x: x @ in_fp8(w),
    "keys that experts share": lambda w, x: jnp.einsum("btd,bsd->bts", x @ w, jnp.tile(X, (1, 2, 1))),
}


def test_a_shared_operand_as_long_as_the_tokens():
    x, index = X.reshape(-1, D)[:D], IDS.ravel()[:D] % 3
    got = statefx.dispatch(index, lambda w, x, shared: x @ w @ shared, EXPERTS, x, W)
    assert_close(got, by_switch(index, lambda w, x: x @ w @ W, EXPERTS, x), 1e-4)


def test_a_weights_gradient_is_rounded_to_fp8_once(lowering):
    x = jnp.full((B, T, D), 5e-4)  # One token's share would round to zero.
    grad = lambda when: jax.jit(jax.grad(lambda w: when(TOKENS, jax.checkpoint(lambda x: x @ in_fp8(w)), x).sum()))(W)
    assert_close(grad(statefx.when), grad(where), 1e-7)


@pytest.mark.parametrize("name", EXPERT_FUNS)
def test_an_expert_sees_the_batch(name):
    total = lambda dispatch: lambda w, x: jnp.sin(dispatch(IDS % 3, EXPERT_FUNS[name], w, x)).sum()
    run = lambda dispatch: jax.jit(jax.value_and_grad(total(dispatch), (0, 1)))(EXPERTS, X)
    assert_close(run(functools.partial(statefx.dispatch, strategy="gather")), run(by_switch), 2e-4)


def test_top_k_with_padding(lowering):
    def expert(w, x):
        rounded = jax.custom_vjp(lambda w: jnp.round(w))
        rounded.defvjp(lambda w: (jnp.round(w), None), lambda _, g: (g,))
        return dropout(mlp(rounded(4 * w) / 4, x / x.std()))

    total = lambda dispatch: lambda w, x: jnp.sin(dispatch(CHOICES, expert, w, x[:, :, None], where=TOKENS)).sum()
    run = lambda dispatch: jax.jit(jax.value_and_grad(total(dispatch), (0, 1)))(EXPERTS, X)
    assert_close(run(statefx.dispatch), run(by_switch), 2e-4)


def test_a_lane_with_no_expert_gets_zeros_for_every_result():
    fun = lambda w, x: (x, x @ w, 1.0)
    got = statefx.dispatch(IDS % 3, fun, EXPERTS, X, where=ROWS)
    want = [by_switch(IDS % 3, lambda w, x, j=j: fun(w, x)[j] + 0 * x, EXPERTS, X, ROWS) for j in range(3)]
    assert_close(got, (*want[:2], want[2][..., 0]), 1e-4)
    assert_close(statefx.dispatch(1, fun, EXPERTS, X[0, 0], where=False), (jnp.zeros(D), jnp.zeros(D), 0.0))
    with pytest.raises(ValueError, match=r"where has shape \(3,\)"):
        statefx.dispatch(IDS, fun, EXPERTS, X, where=ROWS[:3])


@pytest.mark.parametrize(
    "expert",
    [attention, CASES["one scale"][1], CASES["clipped weight gradient"][1], lambda w, x: x * (x @ w).mean()],
    ids=["attention", "one scale", "clipped", "statistic"],
)
def test_an_expert_that_mixes_tokens_is_refused(expert):
    with pytest.raises(ValueError, match=r"every expert on every token.*test_layers.py:\d+.*jax\.vmap"):
        statefx.dispatch(IDS % 3, expert, EXPERTS, X)
