"""All devices take one path through code that the compiler partitions, though all the work lies on one of them.

Each program is proved safe before it runs, so a fault fails at once and does not hang.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from device_paths import compiled_safely, stranded
from helpers import assert_close, loop_map, lowered_as_for_a_gpu, normal, python_if
from jax import P, lax
from meshes import on_mesh, put

import statefx

LANES, WIDTH = 64, 16
W, X = normal(0, WIDTH, 2 * WIDTH) / 4, normal(1, LANES, WIDTH)
TRIPS = np.array([2, 0, 1, 3, 0, 1] + [0] * (LANES - 6), np.int32)  # Only the first device has work.


def whole(x):
    """An explicit axis makes code say where its result lies."""
    return jax.reshard(x, P()) if any(jax.typeof(x).sharding.spec) else x


def gated(w, x):
    """The split of a sharded dimension makes the compiler permute, which waits for every device."""
    gate, up = jnp.split(x @ w, 2, -1)
    return whole(jnp.tanh(gate) * up)


def with_a_loop(w, x):
    """It has a hazard, since it never ends on a lane that is not live."""
    count = lax.while_loop(
        lambda n: n * lax.stop_gradient(x[0] * x[0]) < 1e-3, lambda n: n + 1, 0 * x[0].astype(int) + 1
    )
    return gated(w, x) / count


def python_while(test, body, carry, **_):
    while test(carry):
        carry = body(carry)
    return carry


def conditional(ours, layer, w, x, trips, **options):
    return (statefx.cond if ours else python_if)(trips > 0, lambda: layer(w, x), lambda: x, **options)


def switch(ours, layer, w, x, trips, **options):
    funs = [lambda: x, *(lambda k=k: k * layer(w, x) for k in (1.0, 2.0, 3.0))]
    return statefx.switch(trips, funs, **options) if ours else funs[trips]()


def loop(ours, layer, w, x, trips, **options):
    step = lambda carry: (carry[0] - 1, layer(w, carry[1]))
    return (statefx.while_loop if ours else python_while)(lambda carry: carry[0] > 0, step, (trips, x), **options)[1]


def nested(ours, layer, w, x, trips, **options):
    return conditional(ours, lambda w, x: conditional(ours, layer, w, x, trips - 1, **options), w, x, trips, **options)


def experts(ours, layer, w, x, trips, **options):
    stacked = jnp.stack([w, 2 * w, -w, w / 2])
    return statefx.dispatch(trips, layer, stacked, x, **options) if ours else layer(stacked[trips], x)


def sharded_experts(ours, layer, w, x, trips, **options):
    return experts(ours, layer, w, x, trips, axis_name="d", **options)


FORMS = [conditional, switch, loop, nested, experts, sharded_experts]


def with_gradient(fun):
    return jax.value_and_grad(lambda *args: jnp.sin(fun(*args)).sum(), (0, 1))


@functools.cache
def expected(form, layer, lanes=tuple(range(LANES))):
    lane = functools.partial(form, False, layer)
    return jax.device_get(with_gradient(loop_map(lane, (None, 0, 0)))(W, X[lanes, :], TRIPS[list(lanes)]))


def check(fun, want, x=X, trips=TRIPS):
    args = put(W, None, "t"), put(x, "d"), put(trips, "d")
    assert_close(jax.device_get(compiled_safely(with_gradient(fun), *args)(*args)), want, 1e-3)


def test_the_proof_fails_where_devices_part_ways():
    def device(agreed, w, x, trips):
        return lax.fori_loop(0, agreed(trips.max()), lambda _, x: gated(w, x), x)

    with on_mesh(d=(2, "auto"), t=(2, "auto")):
        args, specs = (put(W, None, "t"), put(X, "d"), put(TRIPS, "d")), (P(), P("d"), P("d"))
        for agreed, is_safe in (lambda n: n, False), (lambda n: lax.pmax(n, "d"), True):
            step = jax.shard_map(functools.partial(device, agreed), in_specs=specs, out_specs=P("d"), axis_names={"d"})
            assert ("collective-permute" not in stranded(jax.jit(step).lower(*args).compile(), args)) == is_safe


@pytest.mark.parametrize("strategy", ["select", "gather", "loop"])
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("layer", [gated, with_a_loop])
@pytest.mark.parametrize("form", FORMS)
def test_lanes(form, layer, kind, strategy):
    want = expected(form, layer)
    strategy = "auto" if (layer, strategy) == (with_a_loop, "select") else strategy
    with on_mesh(d=(2, kind), t=(2, kind)):
        check(jax.vmap(functools.partial(form, True, layer, strategy=strategy), (None, 0, 0)), want)


@pytest.mark.parametrize("form", FORMS)
def test_lanes_as_a_gpu_gets_them(form):
    want = expected(form, gated)
    with on_mesh(d=(2, "auto"), t=(2, "auto")), lowered_as_for_a_gpu(1e8):
        check(jax.vmap(functools.partial(form, True, gated, strategy="gather"), (None, 0, 0)), want)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("form", FORMS)
def test_few_lanes_with_a_hazard(form, kind):
    """They are smaller than the weights, so they are what moves."""
    want = expected(form, with_a_loop, tuple(range(16)))
    with on_mesh(d=(2, kind), t=(2, kind)):
        step = jax.vmap(functools.partial(form, True, with_a_loop), (None, 0, 0))
        check(step, want, X[:16], TRIPS[:16])


def test_many_lanes_with_a_hazard_stay_on_their_devices():
    with on_mesh(d=(2, "auto"), t=(2, "auto")):
        step = jax.vmap(functools.partial(conditional, True, with_a_loop), (None, 0, 0))
        report = statefx.explain(step, put(W, None, "t"), put(X, "d"), put(TRIPS, "d"))
    assert report.sites[0].devices == 2 and [each.bytes for each in report.collectives] == [W.nbytes]


@pytest.mark.parametrize("form", FORMS)
def test_one_lane_on_each_device(form):
    want = expected(form, gated, (0, 1))
    with on_mesh(d=(2, "auto"), t=(2, "auto")):
        check(jax.vmap(functools.partial(form, True, gated, strategy="gather"), (None, 0, 0)), want, X[:2], TRIPS[:2])


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("lanes", ["one", "many"])
@pytest.mark.parametrize("layer", [gated, with_a_loop])
@pytest.mark.parametrize("form", FORMS[:-1])
def test_the_users_own_shard_map_over_the_data_axis(form, layer, lanes, check_vma):
    lane, count = functools.partial(form, True, layer, strategy="cond"), 2 if lanes == "one" else LANES
    device = (lambda w, x, trips: lane(w, x[0], trips[0])[None]) if lanes == "one" else jax.vmap(lane, (None, 0, 0))
    want = expected(form, layer, tuple(range(count)))
    with on_mesh(d=(2, "auto"), t=(2, "auto")):
        specs = {"in_specs": (P(), P("d"), P("d")), "out_specs": P("d")}
        check(jax.shard_map(device, axis_names={"d"}, check_vma=check_vma, **specs), want, X[:count], TRIPS[:count])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_sharded_experts_where_every_device_has_all_tokens(kind, dtype):
    w, x = normal(2, 4, WIDTH, 2 * WIDTH).astype(dtype) / 4, X.astype(dtype)
    want = np.asarray(jax.vmap(gated)(w[TRIPS], x))
    with on_mesh(e=(2, kind), t=(2, kind)):
        step = jax.vmap(lambda w, i, x: statefx.dispatch(i, gated, w, x, axis_name="e"), (None, 0, 0))
        args = put(w, "e", None, "t"), put(TRIPS), put(x)
        assert_close(np.asarray(compiled_safely(step, *args)(*args)), want, 1e-4 if dtype == jnp.float32 else 5e-2)


def shifted(layer):
    """A `ppermute` along the other axis waits for every device too."""

    def device(w, x, trips):
        swap = lambda w, x: lax.ppermute(layer(w, x), "t", [(0, 1), (1, 0)])
        return conditional(True, swap, w, x[0], trips[0], strategy="cond")[None]

    return jax.shard_map(device, in_specs=(P(), P(("d", "t")), P("d")), out_specs=P(("d", "t")))


def test_a_permute_in_a_branch_that_only_some_devices_take():
    want = np.concatenate([gated(W, X[:2])[::-1], X[2:4]])
    with on_mesh(d=(2, "auto"), t=(2, "auto")):
        args = put(W), put(X[:4], ("d", "t")), put(TRIPS[:2], "d")
        assert_close(jax.device_get(compiled_safely(shifted(gated), *args)(*args)), want)
        with pytest.raises(ValueError, match=r"has a ppermute.*wait for devices that never come.*a while loop"):
            jax.jit(shifted(with_a_loop)).lower(*args)


@pytest.mark.parametrize("around", ["cond", "while_loop"])
def test_a_site_that_only_some_devices_reach_does_not_wait_for_the_others(around):
    def local(when, w, x, trips):
        layer = lambda x: when(trips > 0, lambda x: jnp.tanh(x @ w[:, :WIDTH]), x)
        if around == "cond":
            return lax.cond(trips.any(), layer, lambda x: x, x)
        return lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, layer(c[1])), (trips.max(), x))[1]

    def step(when):
        specs = {"in_specs": (P(), P("d"), P("d")), "out_specs": P("d"), "axis_names": {"d"}}
        return jax.jit(jax.shard_map(functools.partial(local, when), **specs))

    with on_mesh(d=(2, "auto"), t=(2, "auto")):
        args = put(W), put(X, "d"), put(TRIPS, "d")
        ours = step(functools.partial(statefx.when, strategy="gather"))
        assert "all-reduce" not in ours.lower(*args).compile().as_text()
        assert_close(ours(*args), step(lambda live, fun, x: jnp.where(live[:, None], fun(x), x))(*args))
