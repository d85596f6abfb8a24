import dataclasses

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, counting_compiles, loop_map, python_if
from jax import lax
from jax.experimental import checkify
from rewriting_helpers import FLAGS, WIDTH, W, X, heavy, of_kind, shrink, sites

import statefx
from statefx._jaxpr import jaxprs, source
from statefx._jaxpr.table import Kind


def branchy(x):
    return lax.cond(x[0] > 0, heavy, jnp.negative, x)


def selecting(x):
    return jnp.where(x[0] > 0, heavy(x), -x)


def all_three(x):
    return shrink(selecting(branchy(x)))


def with_jvp(f):
    g = jax.custom_jvp(lambda x: f(x))
    g.defjvp(lambda primals, tangents: (g(*primals), 7 * tangents[0]))
    return g


def with_vjp(f):
    g = jax.custom_vjp(lambda x: f(x))
    g.defvjp(lambda x: (g(x), None), lambda _, cotangent: (7 * cotangent,))
    return g


AROUND = {
    "nothing": lambda f: f,
    "jit": lambda f: jax.jit(lambda x: jax.jit(f)(x) + 1),
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "checkpoint": jax.checkpoint,
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "statefx.cond": lambda f: lambda x: statefx.cond(x[1] > 0, f, jnp.sin, x),
}


@pytest.mark.parametrize("place", AROUND)
def test_sites_are_found_at_any_depth(place):
    fun = AROUND[place](all_three)
    rewritten = statefx.rewrite(fun)
    names = [site.params["site"].name for site in sites(rewritten, X[0])]
    assert sorted(filter(None, names)) == ["branchy/cond", "selecting/select", "shrink/while"]
    assert_close(*jax.jit(lambda x: (jax.vmap(rewritten)(x), jax.vmap(fun)(x)))(X))


@pytest.mark.parametrize("around", [with_jvp, with_vjp])
def test_custom_rules_are_kept(around):
    rewritten = statefx.rewrite(around(branchy))
    assert_close(jax.jit(jax.grad(lambda x: jax.vmap(rewritten)(x).sum()))(X), jnp.full_like(X, 7))


@pytest.mark.parametrize("around", [with_jvp, with_vjp])
def test_a_function_and_its_rule_agree_on_the_batch_axis(around):
    """statefx keeps the axis of an operand that a branch hands on, where `lax.cond` moves it to the front."""
    weights = jnp.arange(WIDTH**2.0).reshape(WIDTH, WIDTH) / WIDTH**2
    fun = around(lambda x: lax.cond(x[0] > 0, heavy, lambda x: x, x))
    loss = lambda f: jax.value_and_grad(lambda x: (jax.vmap(f, 1)(x) ** 2 * weights).sum())
    assert_close(jax.jit(loss(statefx.rewrite(fun)))(W), jax.jit(loss(fun))(W), 1e-4)


def test_inside_a_shard_map():
    mesh = jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Auto,))
    fun = jax.shard_map(
        lambda x: all_three(x[0])[None], mesh=mesh, in_specs=jax.P("devices"), out_specs=jax.P("devices")
    )
    assert len(sites(statefx.rewrite(fun), X[:2])) == 3
    assert_close(statefx.rewrite(fun)(X[:2]), jax.jit(jax.vmap(all_three))(X[:2]))


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3", "jax_scan3"])
def test_with_the_coming_defaults_of_jax(flag):
    if flag not in jax.config.values:
        pytest.skip("This JAX has no such option.")
    around = {"jax_remat3": "checkpoint", "jax_scan3": "scan"}.get(flag, flag[4:-1])
    fun = lambda x: selecting(AROUND[around](lambda x: branchy(x))(x))
    jax.config.update(flag, True)
    try:
        assert_close(statefx.rewrite(fun)(X[0]), jax.jit(fun)(X[0]))
    finally:
        jax.config.update(flag, False)


def test_effects_happen_only_on_the_lanes_and_trips_that_reach_them():
    seen = []

    def fun(n):
        note = lambda label: jax.debug.callback(lambda n: seen.append((label, int(n))), n)
        lax.cond(n == 1, lambda: note("one"), lambda: None)
        return lax.while_loop(lambda i: i < n, lambda i: (note("trip"), i + 1)[1], 0)

    jax.vmap(statefx.rewrite(fun))(jnp.arange(3))
    jax.effects_barrier()
    assert sorted(seen) == [("one", 1), ("trip", 1), ("trip", 2), ("trip", 2)]


def test_what_statefx_would_refuse_or_not_speed_up_is_left_alone():
    def collective(x):
        return lax.cond(x[0] > 0, lambda: lax.psum(heavy(x), "lanes"), lambda: x)

    def checked(x):
        return lax.cond(x[0] > 0, lambda: (checkify.check(x[1] > 0, "positive"), heavy(x))[1], lambda: x)

    cheap = lambda x: lax.cond(x[0] > 0, jnp.abs, jnp.negative, x)
    by_platform = lambda x: lax.platform_dependent(x, tpu=heavy, default=jnp.sin)
    for fun in collective, checked, cheap, by_platform:
        assert not sites(jax.vmap(statefx.rewrite(fun), axis_name="lanes"), X)


def test_refs_keep_their_order():
    def fun(x):
        ref = jax.new_ref(x)
        ref[...] = selecting(ref[...])
        lax.cond(x[1] > 0, lambda: ref.__setitem__(..., heavy(ref[...])), lambda: None)
        ref[0] = 5.0
        return ref[...]

    for x in X[:2]:
        assert_close(statefx.rewrite(fun)(x), jax.jit(fun)(x))


def test_weak_types_and_a_switch_with_a_wild_index():
    def fun(i, x):
        weak, y = lax.switch(i, [lambda: (1.0, heavy(x)), lambda: (2.0, x), lambda: (3.0, -x)])
        return weak * y.astype(jnp.bfloat16), weak

    index = jnp.arange(-2, 4)
    got, want = jax.vmap(statefx.rewrite(fun))(index, X), jax.jit(jax.vmap(fun))(index, X)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    assert_close(got, want, 1e-2)


def test_lines_and_name_scopes_are_kept():
    @jax.jit
    def inner(x):
        with jax.named_scope("layer"):
            y = lax.exp(x @ W)
        return jnp.where(x[0] > 0, y, x)

    def exponential(fun):
        (eqn,) = (eqn for eqn in jaxprs.walk(jax.make_jaxpr(fun)(X[0])) if eqn.primitive is lax.exp_p)
        return eqn

    before, after = exponential(inner), exponential(statefx.rewrite(inner))
    assert source.of(after) == source.of(before) != "unknown"
    assert "layer" in str(after.source_info.name_stack)
    (site,) = sites(statefx.rewrite(inner), X[0])
    assert site.params["site"].source == f"{__file__}:{inner.__wrapped__.__code__.co_firstlineno + 4}"


def test_calls_that_share_a_jaxpr_still_do():
    shared = jax.jit(branchy)
    jaxpr = jax.make_jaxpr(statefx.rewrite(lambda x: shared(shared(x))))(X[0])
    first, second = (eqn.params["jaxpr"] for eqn in of_kind(jaxpr, Kind.CALL) if eqn.params["name"] == "branchy")
    assert first is second and of_kind(first, Kind.BRANCH)


def test_a_plan_finds_a_site_by_its_name(tmp_path):
    step = lambda: jax.jit(jax.vmap(statefx.rewrite(lambda x: selecting(x) + selecting(-x))))
    keys = [site.key for site in statefx.explain(step(), X).sites]
    assert keys == ["selecting/select", "selecting/select#2"]
    plan = statefx.tune(jax.jit(jax.vmap(statefx.rewrite(selecting))), X)
    plan.save(tmp_path / "plan.json")
    with statefx.Plan.load(tmp_path / "plan.json"):
        (site,) = statefx.explain(jax.jit(jax.vmap(statefx.rewrite(selecting))), X).sites
    assert "plan" in site.reason


@dataclasses.dataclass
class Settings:
    scale: float


def test_it_takes_and_returns_what_the_function_does():
    def fun(tree, mode, repeats, *, settings, activation=jnp.sin):
        x = tree["x"]
        for _ in range(repeats):
            x = activation(selecting(x)) * settings.scale if mode == "scaled" else x
        return {"x": x, "mode": mode, "repeats": repeats, "none": tree["none"]}

    rewritten, settings = statefx.rewrite(fun), Settings(2.0)
    for settings.scale in 2.0, 3.0:
        args = {"x": np.asarray(X[0]), "none": None}, "scaled", 2
        got, want = (f(*args, settings=settings, activation=jnp.cos) for f in (rewritten, fun))
        assert_close(got.pop("x"), want.pop("x"))
        assert got == want
    assert rewritten.__name__ == "fun"


def test_equal_values_of_other_types_are_told_apart():
    rewritten = statefx.rewrite(lambda value: repr(value))
    assert [rewritten(value) for value in (1, True, 1.0, 0.0, -0.0)] == ["1", "True", "1.0", "0.0", "-0.0"]


def test_it_traces_and_compiles_once():
    traces = []
    rewritten = statefx.rewrite(lambda x, mode: (traces.append(mode), selecting(x))[1])
    batched = jax.vmap(lambda x: rewritten(x, "train"))
    batched(X)
    with counting_compiles() as compiles:
        batched(X)
    jax.make_jaxpr(jax.grad(lambda x: rewritten(x, "train").sum()))(X[0])
    assert traces == ["train"] and not compiles


def test_closed_over_tracers_get_their_gradient():
    def loss(w, transform, cond):
        return transform(lambda x: cond(x[0] > 0, lambda: heavy(x, w), lambda: x))(X).sum()

    got = jax.jit(jax.grad(lambda w: loss(w, lambda f: jax.vmap(statefx.rewrite(f)), lax.cond)))(W)
    assert_close(got, jax.grad(loss)(W, loop_map, python_if), 1e-4)


def test_the_apply_of_haiku_and_linen():
    class Gated(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return jnp.where(x[0] > 0, nn.Dropout(0.5, deterministic=not train)(nn.Dense(WIDTH)(x)), x)

    key = jax.random.key(0)
    haiku = hk.transform(lambda x: jnp.where(x[0] > 0, hk.Linear(WIDTH)(x), x))
    variables, params = jax.jit(lambda: (Gated().init(key, X[0], False), haiku.init(key, X[0])))()
    calls = {
        Gated().apply: lambda apply, x: apply(variables, x, train=True, rngs={"dropout": key}),
        haiku.apply: lambda apply, x: apply(params, key, x),
    }
    for apply, call in calls.items():
        ours, theirs = (jax.vmap(jax.tree_util.Partial(call, f)) for f in (statefx.rewrite(apply), apply))
        assert len(sites(ours, X)) == 1
        assert_close(jax.jit(ours)(X), jax.jit(theirs)(X))


def test_bad_input():
    with pytest.raises(TypeError, match="not its result"):
        statefx.rewrite(X)

    def counting(x):
        statefx.rewrite(lambda x: hk.set_state("count", x))(x)

    with pytest.raises(ValueError, match="count"):
        hk.transform_with_state(counting).init(None, FLAGS)


@pytest.mark.parametrize("prevent_cse", [True, (False, True)])
def test_a_gradient_keeps_the_barriers_of_its_checkpoints(prevent_cse):
    layer = lambda w, x: lax.cond(x[0, 0] > 0, lambda: jnp.tanh(x @ w), lambda: x) * jnp.sin(x @ w)
    block = jax.checkpoint(layer, prevent_cse=prevent_cse)
    gradient = jax.value_and_grad(lambda w, x: block(w, block(w, x)).sum())
    barriers = lambda f: (
        jax.jit(f).lower(jnp.ones((64, 64)), jnp.ones((64, 64))).as_text().count("optimization_barrier")
    )
    assert barriers(statefx.rewrite(gradient)) == barriers(gradient) > 0
