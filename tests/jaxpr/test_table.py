"""What the table of primitives does not vouch for is never run unasked, padded with zeros, or run twice."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, python, spec
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import statefx
from statefx._cost import work
from statefx._jaxpr import table

# JAX's primitives that are left out on purpose, because they run code that statefx cannot see or has not checked.
LEFT_OUT = """
accum_grad_in_ref after_all box_get box_set call_exported call_hi_primitive call_hi_primitive_linearized
check core_map create_linear create_token cudnn_fusion custom_jvp_call_jaxpr custom_lin custom_partitioning
custom_vmap_call dce_sink dot_general_ext ffi_call inspect_sharding linear_call log_extend log_read new_box new_log
pbroadcast_dynamic pin pmax_scatter pmin_scatter precv psend pxor ragged_all_to_all raw_bits reduced_vary_cast
reduced_vary_cast_p remat_opt scaled_dot scaled_matmul scaled_matmul_wrapper shape_assertion tie unpin unreachable
unreduced_pmax unreduced_pmin vary_unreduced_cast vary_unreduced_cast_p
"""
LIST_PRIMITIVES = """
import gc, jax, jax.extend.core, jax.scipy.linalg, jax.scipy.special
print(*{x.name for x in gc.get_objects() if isinstance(x, jax.extend.core.Primitive)})
"""


def test_the_table_lacks_only_what_was_left_out_on_purpose():
    """On a new JAX this lists what to add, to the table or to `LEFT_OUT`. Until then such code is only slower."""
    installed = python("-c", LIST_PRIMITIVES).stdout.split()
    lacking = {name for name in installed if table.named(name) is table.UNKNOWN}
    on_accelerators = {name for name in lacking if name.endswith(("_start", "_done")) or "attention" in name}
    assert len(installed) > 200
    assert sorted(lacking - on_accelerators - set(LEFT_OUT.split())) == []


def halved(x):
    """Ends at once on a finite number. On an infinity it gives up after a while, and leaves a mark."""
    _, trips = lax.while_loop(lambda s: (s[0] > 1) & (s[1] < 1000), lambda s: (s[0] / 2, s[1] + 1), (x, 0))
    return trips.astype(x.dtype)


@pytest.fixture
def hidden_loop():
    """A primitive that shows nothing of its loop, and the list of inputs that it has run on."""
    seen, primitive = [], Primitive("hidden_loop")

    def lowered(x):
        noted = jax.pure_callback(lambda x: seen.extend(np.ravel(x).tolist()) or x, spec(*x.shape), x)
        return jnp.vectorize(halved)(noted)

    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lowered, multiple_results=False))
    batching.defvectorized(primitive)
    ad.defjvp(primitive, None)
    return primitive.bind, seen


@pytest.mark.parametrize("strategy", ["auto", "select"])
def test_an_unknown_primitive_runs_only_on_its_own_lanes_and_only_once(hidden_loop, strategy):
    trips, seen = hidden_loop
    lane = lambda w, x: statefx.cond(jnp.isfinite(x), lambda: w * trips(x), lambda: 0.0, strategy=strategy)
    gradient = jax.jit(jax.grad(lambda w, xs: jax.vmap(lane, (None, 0))(w, xs).sum()))
    assert gradient(1.0, jnp.array([8.0, jnp.inf])) == 3
    assert set(seen) == {8.0}
    seen.clear()
    assert [jax.jit(jax.value_and_grad(lane))(1.0, x) for x in (8.0, jnp.inf)] == [(3, 3), (0, 0)]
    assert seen == [8.0]
    site, *_ = statefx.explain(lane, 1.0, 8.0).sites
    assert site.lowering == "cond" and "hidden_loop" in site.reason


HAZARDS = {
    "svd": lambda a: jnp.linalg.svd(a)[1][0],
    "eigh": lambda a: jnp.linalg.eigvalsh(a)[0],
    "gamma": lambda a: jax.random.gamma(jax.random.key(0), a[0, 0]),
    "linear solve": lambda a: lax.custom_linear_solve(lambda v: v, a[0, 0], lambda _, b: halved(b)),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_select_is_set_aside_for_what_may_not_end(name):
    guarded = lambda a: statefx.cond(jnp.isfinite(a).all(), HAZARDS[name], lambda a: 0.0, a, strategy="select")
    for fun, arg, want in (guarded, spec(3, 3), "cond"), (jax.vmap(guarded), spec(2, 3, 3), "gather"):
        site = statefx.explain(fun, arg).sites[0]
        assert site.lowering == want and "set aside" in site.reason


def test_numbers_that_depend_on_the_batch_are_saved_and_weights_are_not(lowering):
    keys, preds = jax.random.split(jax.random.key(0, impl="rbg"), 64), jnp.arange(64) % 3 == 0
    noisy = jax.jit(lambda w, key: (jax.random.normal(key, (32,)) @ (2 * w)).sum())

    def loss(w):  # Linear in w, so at 1 the gradient sums to the loss.
        return jax.vmap(lambda p, key: statefx.cond(p, lambda: noisy(w, key), lambda: 0.0))(preds, keys).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(jnp.ones((32, 32)))
    np.testing.assert_allclose(gradient.sum(), value, rtol=1e-3)
    assert "f32[64,32,32]" not in str(jax.make_jaxpr(jax.grad(loss))(jnp.ones((32, 32))))


def test_a_jaxpr_with_constants_of_its_own_among_the_parameters():
    """Equinox keeps such jaxprs in its primitives."""
    inner = jax.make_jaxpr(lambda x: x * np.arange(3.0))(jnp.ones(3))
    primitive = Primitive("holder")
    primitive.def_abstract_eval(lambda x, **_: x)
    mlir.register_lowering(primitive, lambda _, x, **__: [x])
    batching.defvectorized(primitive)
    lane = lambda x: statefx.cond(x[0] > 0, lambda: primitive.bind(x, jaxpr=inner.jaxpr), lambda: -x)
    xs = normal(0, 4, 3)
    assert_close(jax.jit(jax.vmap(lane))(xs), np.where(xs[:, :1] > 0, xs, -xs))


def test_a_ragged_product_is_priced_by_xla():
    jaxpr = jax.make_jaxpr(lax.ragged_dot)(spec(256, 64), spec(4, 64, 64), jnp.full(4, 64))
    assert work.of_jaxpr(jaxpr).flops >= 2 * 256 * 64 * 64


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3", "jax_scan3"])
def test_a_loop_inside_a_primitive_of_a_coming_jax(flag, monkeypatch):
    if flag not in jax.config.values:
        pytest.skip("this JAX has no such flag")
    monkeypatch.setenv("STATEFX_STRATEGY", "select")
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        if flag == "jax_scan3":
            wrapped = lambda x: inspect.unwrap(lax.scan)(lambda c, x: (c, halved(x)), (), x[None])[1][0]
        else:
            wrapped = {"jax_remat3": jax.checkpoint, "jax_custom_vjp3": jax.custom_vjp}.get(flag, jax.custom_jvp)(
                halved
            )
            if flag != "jax_remat3":
                wrapped.defvjp(
                    lambda x: (halved(x), None), lambda *_: (0.0,)
                ) if flag == "jax_custom_vjp3" else wrapped.defjvps(None)
        guarded = lambda x: statefx.cond(jnp.isfinite(x), wrapped, jnp.zeros_like, x)
        assert statefx.explain(guarded, 8.0).sites[0].lowering == "cond"
        assert [jax.jit(guarded)(x) for x in (8.0, jnp.inf)] == [3, 0]
    finally:
        jax.config.update(flag, before)
