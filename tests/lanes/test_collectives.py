"""A collective in a branch, a body or a derivative rule is right, or refused if only some devices would reach it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, python_if
from jax import P, lax
from jax.sharding import AxisType

import statefx

X = np.float32([[4], [-1], [1], [-2]])


def spread(how, device):
    """`device(w, x)` on four devices, each with a row of `x`."""
    if how == "pmap":
        return jax.pmap(device, "d", in_axes=(None, 0))
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    rows = lambda w, x: device(w, x[0])[None]
    return jax.jit(jax.shard_map(rows, mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"), check_vma=how == "checked"))


def in_backward_pass(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return identity


def in_tangent(rule):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda xs, ts: (xs[0], rule(ts[0])))
    return identity


def once(pred, fun, x):
    return statefx.while_loop(lambda carry: carry[0], lambda carry: (jnp.zeros_like(pred), fun(carry[1])), (pred, x))[1]


def in_a_lane(pred, fun, x):
    return jax.vmap(lambda pred, x: statefx.when(pred, fun, x))(pred[None], x[None])[0]


RING = [(i, (i + 1) % 4) for i in range(4)]
COLLECTIVES = {
    "psum": lambda x: x * lax.psum(x, "d"),
    "ppermute": lambda x: lax.ppermute(x, "d", RING),
    "all_gather in a jit": jax.jit(lambda x: x * lax.all_gather(x, "d").max()),
    "backward rule": in_backward_pass(lambda g: g / jnp.sqrt(lax.psum((g * g).sum(), "d"))),
    "ppermute in a backward rule": in_backward_pass(lambda g: lax.ppermute(g, "d", RING)),
    "tangent rule": in_tangent(lambda t: t + lax.psum(t, "d")),
}
CONSTRUCTS = {"when": statefx.when, "loop": once, "batched": in_a_lane}
SPREADS = ["checked", "unchecked", "pmap"]


def gradient(how, device):
    return jax.grad(lambda x: (spread(how, device)(1.0, x) * X).sum())


@pytest.mark.parametrize("how", SPREADS)
@pytest.mark.parametrize("construct", CONSTRUCTS)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_devices_that_may_differ_are_refused(name, construct, how):
    device = lambda w, x: CONSTRUCTS[construct](x[0] > 0, COLLECTIVES[name], x)
    with pytest.raises(ValueError, match=r"(?s)test_collectives.py.*'d'.*jax.lax.pmax"):
        jax.make_jaxpr(gradient(how, device))(X)


@pytest.mark.parametrize(("how", "construct"), [("checked", "when"), ("unchecked", "batched"), ("pmap", "when")])
@pytest.mark.parametrize("name", ["psum", "backward rule"])
def test_the_remedy_works(name, construct, how):
    def device(w, x):
        return CONSTRUCTS[construct](lax.pmax(x[0] > 0, "d"), COLLECTIVES[name], x)

    assert_close(gradient(how, device)(X), gradient(how, lambda w, x: COLLECTIVES[name](x))(X))


LOOPS = {
    "a counter": lambda loop, body, x: loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, body(c[1])), (0, x))[1],
    "a maximum": lambda loop, body, x: loop(lambda x: lax.pmax(lax.stop_gradient(x[0]), "d") < 5, body, x),
    "a scan": lambda _, body, x: statefx.scan(lambda x, _: (body(x), None), x, length=2, checkpoints=1)[0],
}


@pytest.mark.parametrize("name", LOOPS)
def test_loops_that_plainly_end_together_under_pmap(name):
    body = lambda x: x + lax.pmean(x, "d")
    ours = lambda w, x: LOOPS[name](statefx.while_loop, body, x)
    assert_close(spread("pmap", ours)(1.0, X), X + 1.5)
    assert_close(gradient("pmap", ours)(X), gradient("pmap", lambda w, x: body(body(x)))(X))


@pytest.mark.parametrize(
    "pred",
    [
        lambda x: lax.axis_index("d") > 0,
        lambda x: lax.pmax(x[0], "d") > x[0],
        lambda x: lax.pmax(x[0], "d", axis_index_groups=[[0, 1], [2, 3]]) > 2,
        lambda x: jax.jit(lambda: lax.axis_index("d"))() > 0,
        lambda x: jax.pure_callback(lambda: np.True_, jax.ShapeDtypeStruct((), bool)),
    ],
)
def test_what_does_not_prove_that_devices_agree(pred):
    with pytest.raises(ValueError, match="collective psum"):
        jax.make_jaxpr(spread("pmap", lambda w, x: statefx.when(pred(x), COLLECTIVES["psum"], x)))(1.0, X)


def test_a_counter_that_a_device_moves_on():
    body = lambda c: (c[0] + 1 + (c[1][0] > 0), COLLECTIVES["psum"](c[1]))
    with pytest.raises(ValueError, match="collective psum"):
        jax.make_jaxpr(spread("pmap", lambda w, x: statefx.while_loop(lambda c: c[0] < 4, body, (0, x))[1]))(1.0, X)


@jax.custom_vjp
def product(w, x):
    return w * x


product.defvjp(lambda w, x: (w * x, (w, x)), lambda saved, g: (lax.psum((saved[1] * g).sum(), "d"), saved[0] * g))


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_a_rule_may_sum_the_gradient_of_a_replicated_weight(construct):
    scanned = lambda w, x: lax.scan(lambda x, _: (product(jnp.sin(w), x), None), x, length=2)[0]
    device = lambda w, x: CONSTRUCTS[construct](x[0] > 0, functools.partial(scanned, w), x)
    want = jax.grad(lambda w: sum(python_if(x > 0, lambda x: jnp.sin(w) ** 2 * x, lambda x: x, x) for x in X[:, 0]))
    assert_close(jax.grad(lambda w: spread("checked", device)(w, X).sum())(1.5), want(1.5))


@pytest.mark.parametrize("construct", ["when", "loop"])
@pytest.mark.parametrize("rule", [lambda g: jnp.clip(g, -1, 1), lambda g: g + 0.1, lambda g: g * g])
def test_a_rule_that_needs_the_whole_gradient_of_a_replicated_weight(construct, rule):
    device = lambda w, x: CONSTRUCTS[construct](x[0] > 0, lambda x: in_backward_pass(rule)(w) * x, x)
    with pytest.raises(ValueError, match="needs a finished sum over the devices"):
        jax.make_jaxpr(jax.grad(lambda w: spread("checked", device)(w, X).sum()))(1.5)


@pytest.mark.parametrize("construct", ["when", "loop"])
@pytest.mark.parametrize("name", ["ppermute", "backward rule", "tangent rule"])
def test_a_collective_over_the_lanes(construct, name):
    lanes = jax.vmap(lambda x: CONSTRUCTS[construct](x[0] > 0, COLLECTIVES[name], x), axis_name="d")
    with pytest.raises(ValueError, match="over the axis 'd' of a vmap"):
        jax.make_jaxpr(jax.grad(lambda x: lanes(x).sum()))(X)


@pytest.mark.parametrize("extra", [lambda w: w, lambda w: w + lax.axis_index("d") * 0, jax.jit(jnp.sin)])
@pytest.mark.parametrize("outside", [False, True])
def test_rewrite_mends_a_cheap_cond_for_each_device(extra, outside):
    device = lambda w, x: lax.cond(x[0] > 0, lambda: 5 * extra(w) * x, lambda: w * w * x)
    ours = statefx.rewrite(spread("checked", device)) if outside else spread("checked", statefx.rewrite(device))
    slope = np.cos(1.5) if extra.__name__ == "sin" else 1
    assert_close(jax.jit(jax.grad(lambda w: ours(w, X).sum()))(1.5), np.float32(5 * slope * 5 - 3 * 3))


@pytest.mark.parametrize("how", SPREADS)
def test_rewrite_leaves_a_select_whose_backward_rule_holds_a_collective(how):
    w = normal(0, 64, 64)
    device = lambda _, x: jnp.where(x[0] > 0, jnp.tanh(COLLECTIVES["backward rule"](x[0] * w) @ w).mean(), x)
    assert_close(gradient(how, statefx.rewrite(device))(X), gradient(how, device)(X))
