"""With sharded experts, tokens travel and weights stay."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, lowered_as_for_a_gpu, normal
from jax import P, lax
from meshes import collectives, on_mesh, put

import statefx
import statefx.testing

EXPERTS, TOKENS, WIDTH, HIDDEN = 12, 160, 16, 40
W = {"up": normal(0, EXPERTS, WIDTH, HIDDEN) / 4, "down": normal(1, EXPERTS, HIDDEN, WIDTH) / 6}
X, SHARED = normal(2, TOKENS, WIDTH), normal(3, WIDTH)
ROUTES = {
    "even": np.random.default_rng(0).integers(EXPERTS, size=(TOKENS, 2)),
    "all to one": np.full((TOKENS, 2), 7),
    "out of range": np.arange(2 * TOKENS).reshape(-1, 2) // 10 - 5,
}


def expert(shared, w, x):
    is_split = "t" in jax.typeof(w["down"]).sharding.spec
    scale = lax.broadcast_to_rank(shared, x.ndim)
    whole = P(*jax.typeof(x).sharding.spec) if is_split else None
    return jnp.matmul(jnp.tanh(x @ w["up"]), w["down"], out_sharding=whole) * scale


def layer(w, x, shared, route, **options):
    return statefx.dispatch(route, functools.partial(expert, shared), w, x[:, None], **options).sum(1)


def by_lookup(w, x, shared, route):
    choice = lambda x, e: expert(shared, jax.tree.map(lambda a: a[jnp.clip(e, 0, EXPERTS - 1)], w), x)
    return jax.vmap(jax.vmap(choice, (None, 0)))(x, route).sum(1)


def gradient(fun):
    return jax.jit(jax.value_and_grad(lambda *args: (fun(*args) ** 2).mean(), (0, 1, 2)))


@functools.cache
def expected(route):
    return jax.device_get(gradient(by_lookup)(W, X, SHARED, ROUTES[route]))


LAYOUTS = {
    "one axis": ({"e": 4}, "e"),
    "beside data": ({"d": 2, "e": 2}, ("d", "e")),
    "tokens on data alone": ({"d": 2, "e": 2}, "d"),
    "beside tensor": ({"e": 2, "t": 2}, "e"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual", "unchecked"])
def test_values_and_gradients_with_no_device_holding_all_experts(kind, layout):
    (sizes, tokens), wanted = LAYOUTS[layout], {route: expected(route) for route in ROUTES}
    form = functools.partial(layer, axis_name=None if kind == "explicit" else "e")
    if kind in ("manual", "unchecked"):
        specs = {"in_specs": (P("e"), P(tokens), P(), P(tokens)), "out_specs": P(tokens)}
        form = jax.shard_map(form, axis_names=set(sizes) - {"t"}, check_vma=kind == "manual", **specs)
    with on_mesh(**{axis: (size, "explicit" if kind == "explicit" else "auto") for axis, size in sizes.items()}):
        tensor = "t" if "t" in sizes else None
        w, step = {"up": put(W["up"], "e", None, tensor), "down": put(W["down"], "e", tensor)}, gradient(form)
        for name, route in ROUTES.items():
            args = w, put(X, tokens), put(SHARED), put(route, tokens)
            assert_close(jax.device_get(step(*args)), wanted[name], 1e-4)
        text = step.lower(*args).compile().as_text()
        assert f"[{EXPERTS},{WIDTH}," not in text and "all-gather" not in dict(collectives(step, *args))
        statefx.testing.assert_skips_work(step, *args)


@pytest.mark.parametrize(
    ("kind", "lanes", "shared_by", "width"),
    [
        ("auto", (4, 2), [1], 4),  # One token on each device.
        ("explicit", (4, 1, 2), [2], 4),
        ("explicit", (4, 1), [], 4),
        ("manual", (4, 2), [1], 4),
        ("auto", (8, 17), [1], 600),  # Too large to copy to each of its choices.
        ("explicit", (8, 3, 2), [0], 4),
        ("auto", (4, 3, 2), [1, 2], 4),
    ],
)
def test_a_token_that_lanes_share_reaches_the_expert(kind, lanes, shared_by, width):
    w, route = normal(0, 8, width) / width**0.5, np.random.default_rng(0).integers(8, size=lanes)
    x = normal(1, *(1 if d in shared_by else size for d, size in enumerate(lanes)), width)
    with_gradient = lambda fun: jax.jit(jax.value_and_grad(lambda *args: (fun(*args) ** 2).mean(), (0, 1)))
    wanted = with_gradient(lambda w, x: jnp.tanh((w[route] * x).sum(-1)))(w, x)

    one = lambda w, x: jnp.tanh(x @ w)
    form = lambda w, x, route: statefx.dispatch(route, one, w, x, axis_name=None if kind == "explicit" else "e")
    if kind == "manual":
        form = jax.shard_map(form, in_specs=P("e"), out_specs=P("e"))
    with on_mesh(e=(4, "explicit" if kind == "explicit" else "auto")):
        found = with_gradient(form)(put(w, "e"), put(x, None if 0 in shared_by else "e"), put(route, "e"))
    assert_close(jax.device_get(found), jax.device_get(wanted), 1e-4)


def test_the_rounds_as_a_gpu_gets_them():
    want = expected("all to one")
    with on_mesh(e=(4, "auto")), lowered_as_for_a_gpu(1e6):
        got = gradient(functools.partial(layer, axis_name="e"))(
            put(W, "e"), put(X, "e"), SHARED, put(ROUTES["all to one"], "e")
        )
    assert_close(jax.device_get(got), want, 1e-4)


def test_a_value_that_a_devices_lanes_share_travels_with_them():
    scales, route = normal(4, 4, WIDTH), ROUTES["even"]
    pieces = lambda w, x, scales, route: jax.vmap(by_lookup, (None, 0, 0, 0))(
        w, x.reshape(4, -1, WIDTH), scales, route.reshape(4, -1, 2)
    )
    want = jax.device_get(gradient(pieces)(W, X, scales, route))
    with on_mesh(e=(4, "auto")):
        form = jax.shard_map(functools.partial(layer, axis_name="e"), in_specs=P("e"), out_specs=P("e"))
        assert_close(jax.device_get(gradient(form)(W, X, scales, route)), want, 1e-4)


TRANSFORMS = {
    "checkpoint in scan": lambda f: jax.grad(
        lambda w, x, *rest: jax.lax.scan(lambda x, _: (jax.checkpoint(f)(w, x, *rest), None), x, length=2)[0].sum()
    ),
    "jvp": lambda f: lambda w, x, *rest: jax.jvp(lambda w, x: f(w, x, *rest), (w, x), (w, x)),
    "second order": lambda f: jax.grad(lambda w, x, *rest: (jax.grad(lambda x: f(w, x, *rest).sum())(x) ** 2).sum()),
    "an ensemble": lambda f: (
        lambda w, *rest: jax.vmap(lambda w: f(w, *rest))(jax.tree.map(lambda a: jnp.stack([a, 2 * a]), w))
    ),
    "a gradient for each example": lambda f: (
        lambda w, x, shared, route: jax.vmap(lambda x, route: jax.grad(lambda w: f(w, x, shared, route).sum())(w))(
            x.reshape(2, -1, WIDTH), route.reshape(2, -1, 2)
        )
    ),
    "in a branch": lambda f: jax.grad(
        lambda w, x, shared, route: jax.vmap(
            lambda x, route: statefx.when(x[0] > 0, lambda x: f(w, x[None], shared, route[None])[0], x, rate=0.1)
        )(x, route).sum()
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_transforms(kind, transform):
    x, route, transformed = X[:16], ROUTES["even"][:16], TRANSFORMS[transform]
    want = jax.device_get(jax.jit(transformed(by_lookup))(W, x, SHARED, route))
    tokens = None if "each example" in transform and kind == "explicit" else "e"
    with on_mesh(e=(4, kind)):
        step = jax.jit(transformed(functools.partial(layer, axis_name="e")))
        assert_close(jax.device_get(step(put(W, "e"), put(x, tokens), put(SHARED), put(route, tokens))), want, 1e-3)


@pytest.mark.parametrize("jit", [jax.jit, lambda fun: fun], ids=["jit", "eager"])
def test_one_known_index(jit):
    want = np.asarray(expert(SHARED, jax.tree.map(lambda a: a[7], W), X[0]))
    with on_mesh(e=(4, "explicit")):
        one = jit(lambda w, x, shared: statefx.dispatch(7, functools.partial(expert, shared), w, x))
        assert_close(np.asarray(one(put(W, "e"), *put((np.asarray(X)[0], SHARED)))), want)


def test_axes_that_do_not_fit_are_named():
    run = lambda count, **axis: jax.jit(lambda: statefx.dispatch(0, jnp.add, jnp.ones(count), 1.0, **axis))()
    with pytest.raises(ValueError, match=r"'e', which is not an axis of the mesh, and there is no mesh"):
        run(4, axis_name="e")
    with on_mesh(e=(4, "auto")):
        with pytest.raises(ValueError, match=r"'experts', which is not an axis of the mesh, whose axes are \('e',\)"):
            run(4, axis_name="experts")
        with pytest.raises(ValueError, match="The 4 devices of mesh axis 'e' do not divide the 6 experts"):
            run(6, axis_name="e")


def test_experts_on_a_manual_axis_are_refused_in_a_branch_that_only_some_devices_take():
    def device(w, x, route):
        return statefx.when(x[0, 0] > 0, lambda x: layer(w, x, SHARED, route, axis_name="e"), x)

    with on_mesh(e=(4, "auto")), pytest.raises(ValueError, match="wait for devices that never come"):
        jax.jit(jax.shard_map(device, in_specs=P("e"), out_specs=P("e")))(W, X, ROUTES["even"])
