"""Kernels work in a branch, a loop's body and an expert: with a scalar predicate, under `vmap` and under a mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu import cards
from helpers import assert_close, normal
from jax import P, lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas import tpu
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AxisType
from mesh.device_paths import compiled_safely

import statefx
from statefx._cost import work

LIVE, BF16 = np.array([1, 0, 0, 1, 1, 0, 0, 0], bool), jnp.bfloat16
GAINS = np.tile(np.float32([[0, 1], [1, 0]]), 1000)  # Two experts, of which the first leaves `x` as it is.


def in_a_branch(fun, live, x, **options):
    return statefx.when(live, fun, x, **options)


def in_a_loop(fun, live, x, **options):
    return statefx.while_loop(lambda c: c[0], lambda c: (False, fun(c[1])), (live, x), **options)[1]


def in_an_expert(fun, live, x, **options):
    return statefx.dispatch(live, lambda w, x: (w[0] * fun(x) + w[1] * x).astype(x.dtype), GAINS, x, **options)


def one_by_one(site, fun, **options):
    return lambda live, x: jnp.stack([site(fun, live[i], x[i], **options) for i in (0, 1)])


def under_vmap(site, fun, **options):
    return jax.vmap(functools.partial(site, fun, **options))


def in_python(fun):
    return lambda live, x: jnp.stack([fun(row) if flag else row for flag, row in zip(LIVE, x)])


SITES = pytest.mark.parametrize("site", [in_a_branch, in_a_loop, in_an_expert])
FORMS = pytest.mark.parametrize("form", [one_by_one, under_vmap])


def pallas(x):
    def kernel(x, out):
        out[...] = 2 * x[...] + 1

    return pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


def ffi(x):
    """LAPACK's LU factorisation, with no `vmap_method`."""
    jax.jit(lax.linalg.lu).lower(np.eye(2, dtype="f4"))  # Loads the library.
    types = [jax.ShapeDtypeStruct(*each) for each in [(x.shape, x.dtype), (x.shape[:1], jnp.int32), ((), jnp.int32)]]
    return jax.ffi.ffi_call("lapack_sgetrf_ffi", types)(x)[0]


@custom_partitioning
def partitioned(x):
    return jnp.tanh(x)


partitioned.def_partition(
    partition=lambda mesh, args, result: (mesh, jnp.tanh, result.sharding, (result.sharding,)),
    sharding_rule="... -> ...",
)

KERNELS = {
    "pallas": pallas,
    "ffi": ffi,
    "custom_partitioning": partitioned,
    "ragged_dot": lambda x: lax.ragged_dot(x, normal(0, 2, 4, 4), jnp.array([1, 3])),
    "linear_call": lambda x: jax.custom_derivatives.linear_call(lambda _, x: 3 * x, lambda _, x: 3 * x, (), x),
}


@SITES
@pytest.mark.parametrize("strategy", ["auto", "gather", "eager", "scalar", "shared predicate"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_values(kernel, strategy, site):
    fun, x = KERNELS[kernel], normal(1, 8, 4, 4)
    want = in_python(jax.jit(fun))(LIVE, x)
    if strategy == "scalar":
        assert_close(jax.jit(one_by_one(site, fun))(LIVE, x), want[:2])
    elif strategy == "shared predicate":
        assert_close(jax.jit(jax.vmap(functools.partial(site, fun), (None, 0)))(True, x[3:5]), want[3:5])
    elif strategy == "eager":
        assert_close(under_vmap(site, jax.jit(fun))(LIVE, x), want)
    else:
        assert_close(jax.jit(under_vmap(site, fun, strategy=strategy))(LIVE, x), want)


@pytest.mark.parametrize("kernel", KERNELS)
def test_values_under_a_mask(kernel):
    fun, x, live = KERNELS[kernel], normal(1, 4, 4), LIVE[:4]
    assert_close(jax.jit(functools.partial(in_a_branch, fun))(live, x), jnp.where(live[:, None], jax.jit(fun)(x), x))


def on_mesh(data, tensor, kind=AxisType.Auto):
    return jax.set_mesh(jax.make_mesh((data, tensor), ("d", "t"), (kind, kind)))


@SITES
@pytest.mark.parametrize("sizes", [(2, 2), (4, 1)], ids=str)
@pytest.mark.parametrize("kernel", KERNELS)
def test_values_on_a_mesh(kernel, sizes, site):
    x = normal(1, 8, 4, 4)
    want = np.asarray(in_python(jax.jit(KERNELS[kernel]))(LIVE, x))
    with on_mesh(*sizes):
        args = jax.device_put((LIVE, x), (P("d"), P("d", None, "t")))
        assert_close(np.asarray(compiled_safely(under_vmap(site, KERNELS[kernel]), *args)(*args)), want)


@SITES
@pytest.mark.parametrize("kernel", ["pallas", "linear_call"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_kernel_in_a_shard_map_over_the_tensor_axis(kind, kernel, site):
    x = normal(1, 8, 4, 4)
    want = np.asarray(in_python(jax.jit(KERNELS[kernel]))(LIVE, x))
    with on_mesh(2, 2, kind):
        split = lambda x: jax.shard_map(
            KERNELS[kernel], in_specs=P("t"), out_specs=P("t"), check_vma=kernel != "pallas"
        )(x)
        args = jax.device_put((LIVE, x), (P("d"), P("d", "t")))
        assert_close(np.asarray(compiled_safely(under_vmap(site, split), *args)(*args)), want)


@SITES
@FORMS
def test_a_tpu_kernel_with_a_semaphore_lowers(form, site):
    copy = lambda x, out, semaphore: tpu.async_copy(x, out, semaphore).wait()
    kernel = pl.pallas_call(
        copy, out_shape=jax.ShapeDtypeStruct((8, 128), "f4"), scratch_shapes=[tpu.SemaphoreType.DMA]
    )
    traced = jax.jit(form(site, kernel)).trace(LIVE, jnp.ones((8, 8, 128)))
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.gpu
@pytest.mark.skipif(not (cards.has_compiler and cards.has_graphs), reason="needs JAX 0.12 and the extra cuda-compiler")
@SITES
@FORMS
def test_a_gpu_kernel_with_barriers_lowers(form, site):
    from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu

    def step(w, sizes, live, x):
        blocks = {"block_m": 128, "block_n": 128, "block_k": 64, "max_concurrent_steps": 4, "grid_block_n": 2}
        return form(site, lambda x: ragged_dot_mgpu.ragged_dot(x, w, group_sizes=sizes, **blocks))(live, x)

    args = [cards.spec(*each) for each in [((8, 512, 512), BF16), ((8,), "i4"), ((8,), bool), ((8, 1024, 512), BF16)]]
    assert "mosaic_gpu" in jax.jit(step).lower(*args).as_text()


@FORMS
def test_a_dtype_with_no_size(form):
    from flax.linen.fp8_ops import fp32_max_grad

    fun = lambda x: lax.convert_element_type(lax.convert_element_type(2 * x, fp32_max_grad), jnp.float32)
    assert_close(jax.jit(form(in_a_branch, fun))(LIVE, x := normal(0, 8, 4))[:2], x[:2] * np.float32([[2], [1]]))


def test_a_rule_that_sums_over_the_batch_is_not_summed_again(lowering):
    """The kernel gives the gradient of `w`. With `w` shared, its rule gives every lane the total."""
    kernel = Primitive("gradient_of_weight")
    kernel.def_abstract_eval(lambda w, ct: w)
    mlir.register_lowering(kernel, lambda _, w, ct: [ct])
    batching.primitive_batchers[kernel] = lambda args, dims: (jnp.broadcast_to(args[1].sum(0), args[1].shape), 0)
    shifted = jax.custom_vjp(jnp.add)
    shifted.defvjp(lambda w, x: (w + x, w), lambda w, ct: (kernel.bind(w, ct), ct))
    strategy = "auto" if lowering != "select" else "gather"  # An unknown primitive is never selected.
    loss = lambda w, x: under_vmap(in_a_branch, functools.partial(shifted, w), strategy=strategy)(LIVE, x).sum()
    assert jax.jit(jax.grad(loss))(jnp.ones(3), normal(0, 8, 3)).tolist() == [LIVE.sum()] * 3


def test_the_gradient_of_a_batched_loop_around_a_kernel_stays_batched():
    doubled = jax.custom_jvp(pallas)
    doubled.defjvps(lambda t, *_: 2 * t)
    loss = lambda over, w, x: over(lambda x: doubled(jnp.tanh(x @ w)))(LIVE.repeat(len(x) // 8), x).sum()
    ours, w = jax.grad(functools.partial(loss, functools.partial(under_vmap, in_a_loop))), normal(0, 512, 512) / 22
    assert_close(jax.jit(ours)(w, x := normal(1, 8, 512)), jax.grad(functools.partial(loss, in_python))(w, x), 1e-4)
    sites = statefx.explain(ours, w, normal(1, 256, 512)).sites
    assert {site.lowering for site in sites if site.lanes} <= {"gather", "select"}


def attention(q, k, v, bias=None):
    """What cuDNN computes."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type="f4") / q.shape[-1] ** 0.5
    weights = jax.nn.softmax(scores if bias is None else scores + bias)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v.astype("f4")).astype(q.dtype)


@pytest.fixture
def cudnn_on_a_cpu(monkeypatch):
    """Plain products stand in for the two kernels. JAX's own rules batch and partition them."""
    operands = lambda args, has_bias: args[: 3 + has_bias]

    def forward(*args, variadic_args, is_training, **_):
        batch, length, heads, _ = args[0].shape
        return [attention(*operands(args, variadic_args[0])), jnp.zeros((batch, heads, length))][: 1 + is_training]

    def backward(*args, variadic_args, **_):
        return jax.vjp(attention, *operands(args, variadic_args[0]))[1](args[12])[: 3 + variadic_args[1]]

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 92300)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: True, raising=False)
    mlir.register_lowering(cudnn._dot_product_attention_fwd_p, mlir.lower_fun(forward), platform="cpu")
    mlir.register_lowering(cudnn._dot_product_attention_bwd_p, mlir.lower_fun(backward), platform="cpu")


def fused(x, bias=None):
    return jax.nn.dot_product_attention(x, x, x, bias=bias, implementation="cudnn")


def attention_gradients(over):
    ours = over is not in_python
    layer = lambda bias: functools.partial(fused, bias=bias) if ours else lambda x: attention(x, x, x, bias)
    return jax.value_and_grad(
        lambda bias, live, x: jnp.sin(over(layer(bias))(live, x).astype("f4")).mean() * 100, (0, 2)
    )


BIAS, SEQUENCES = normal(0, 1, 4, 16, 16).astype(BF16), normal(1, 8, 2, 16, 4, 8).astype(BF16)


@SITES
@pytest.mark.parametrize("strategy", ["select", "gather"])
@pytest.mark.parametrize("sizes", [(1, 1), (2, 2), (4, 1)], ids=str)
def test_cudnn_attention_and_the_gradient_of_a_bias_that_lanes_share(cudnn_on_a_cpu, sizes, strategy, site):
    want = jax.device_get(attention_gradients(in_python)(BIAS, LIVE, SEQUENCES))
    with on_mesh(*sizes):
        args = jax.device_put((BIAS, LIVE, SEQUENCES), (P(None, "t"), P("d"), P("d", None, None, "t")))
        step = attention_gradients(functools.partial(under_vmap, site, strategy=strategy))
        assert_close(jax.device_get(compiled_safely(step, *args)(*args)), want, 5e-3)


@pytest.mark.parametrize("form", ["vmap", "mask"])
@pytest.mark.parametrize("sizes", [(2, 2), (4, 1)], ids=str)
def test_sequences_skip_cudnn_attention_and_stay_on_their_devices(cudnn_on_a_cpu, sizes, form):
    step = (
        under_vmap(in_a_branch, lambda x: fused(x[None])[0])
        if form == "vmap"
        else functools.partial(in_a_branch, fused)
    )
    with on_mesh(*sizes):
        live = jax.ShapeDtypeStruct((64,), bool, sharding=P("d"))
        report = statefx.explain(step, live, jax.ShapeDtypeStruct((64, 512, 4, 64), BF16, sharding=P("d", None, "t")))
    (site,) = report.sites
    assert site.lowering in ("gather", "loop") and site.devices == sizes[0]
    assert sum(each.bytes for each in report.collectives) <= 4  # One count.


def test_cudnn_attention_is_priced_by_its_products(cudnn_on_a_cpu):
    x = jax.ShapeDtypeStruct((4, 2048, 8, 64), BF16)
    flops = lambda fun: work.of_jaxpr(jax.make_jaxpr(fun)(x)).flops
    assert flops(fused) == pytest.approx(flops(lambda x: attention(x, x, x)), rel=0.05)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU with cuDNN")
@SITES
def test_cudnn_attention_on_a_card(site):
    bias, x = normal(0, 1, 4, 128, 128).astype(BF16), normal(1, 8, 2, 128, 4, 64).astype(BF16)
    got = jax.jit(attention_gradients(functools.partial(under_vmap, site, strategy="gather")))(bias, LIVE, x)
    for ours, plain in zip(*map(jax.tree.leaves, (got, attention_gradients(in_python)(bias, LIVE, x)))):
        assert_close(ours / abs(plain).max(), plain / abs(plain).max(), 5e-2)
