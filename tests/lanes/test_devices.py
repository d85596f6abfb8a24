"""Four CPU devices, two processes, and export."""

import concurrent.futures
import functools
import json
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, loop_map, lowerings, normal, python, python_if, spec
from jax import P, lax
from jax.sharding import AxisType

import statefx


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit])
def mesh(request):
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("x",), (request.param,))):
        yield mesh


def put(x, *axes):
    return jax.device_put(x, P(*axes))


def compiled(f, *args):
    return jax.jit(f).lower(*args).compile()


@pytest.mark.parametrize("init", [None, lambda: 2.0, np.arange(64.0)])
def test_a_reset_keeps_its_sharding_and_is_built_shard_by_shard(mesh, strategy, init):
    memory = put(jnp.ones((1024, 64)), "x")
    want = np.broadcast_to(init() if callable(init) else 0 if init is None else init, memory.shape).astype(np.float32)
    reset = lambda p, m: statefx.reset_if(p, m, init, strategy=strategy)
    step = lambda p, m: (m[:, :2].sum(), reset(p, m))
    for out in (reset(True, memory), jax.jit(step)(True, memory)[1], jax.jit(functools.partial(reset, True))(memory)):
        assert out.sharding.is_equivalent_to(memory.sharding, 2)
        assert_close(out, want)
    text = compiled(step, True, memory).as_text()
    assert "all-gather" not in text and "f32[1024,64]" not in text


@pytest.mark.parametrize("axes", [("x", None), (None, "x")])
def test_rows_of_sharded_state(mesh, axes):
    memory, done = put(normal(0, 16, 1 << 14), *axes), np.arange(16) % 5 == 0
    reset = functools.partial(statefx.reset_if, axis=0)
    for out in jax.jit(reset)(done, memory), reset(done, memory):
        assert out.sharding.is_equivalent_to(memory.sharding, 2)
        assert_close(out, np.where(done[:, None], 0, memory))
    assert "all-gather" not in compiled(reset, done, memory).as_text()


def test_sharded_rows_from_a_function(mesh):
    memory, rows = put(jnp.ones((8, 4)), "x"), normal(0, 8, 4)
    reset = jax.jit(lambda done, memory: statefx.reset_if(done, memory, lambda: rows, axis=0))
    for done in np.arange(8) % 3 == 0, np.zeros(8, bool):
        assert_close(out := reset(put(done, "x"), memory), np.where(done[:, None], rows, 1))
        assert out.sharding.is_equivalent_to(memory.sharding, 2)


def test_nested_vmaps_of_which_only_the_inner_is_sharded(mesh):
    def gradient(cond, vmap):
        lane = lambda w, x: cond(x[0] > 0, lambda: jnp.tanh(x @ w), lambda: x, strategy="select")
        return jax.grad(lambda w, xs: vmap(vmap(lane, (None, 0)), (None, 0))(w, xs).sum())

    w, xs = normal(0, 8, 8), normal(1, 2, 4, 8)
    got = jax.jit(gradient(statefx.cond, jax.vmap))(put(w), put(xs, None, "x"))
    assert_close(got, gradient(python_if, loop_map)(w, xs), 1e-4)


def test_rows_of_leaves_that_are_sharded_differently(mesh):
    state, done = [put(jnp.ones((8, 4)), "x"), put(jnp.ones((8, 4)))], np.arange(8) % 3 == 0
    for out, old in zip(jax.jit(functools.partial(statefx.reset_if, axis=0))(put(done, "x"), state), state):
        assert_close(out, np.where(done[:, None], 0, old))


def lane(cond, w, x):
    return cond(x[0] > 0, lambda: jnp.tanh(jnp.tanh(x @ w) @ w) * jnp.sqrt(x[0]), lambda: x)


def loss(mapped):
    return jax.value_and_grad(lambda w, x: (mapped(w, x) ** 2).sum(), (0, 1))


@functools.cache
def lanes_and_oracle():
    w, x = np.asarray(normal(0, 256, 256)) / 16, np.array(normal(1, 64, 256))
    x[:16, 0] = -1  # No lane of the first device takes the branch.
    with jax.set_mesh(None):
        return w, x, jax.device_get(loss(loop_map(functools.partial(lane, python_if), (None, 0)))(w, x))


def test_sharded_lanes_are_never_all_gathered(mesh, strategy):
    w, x, want = lanes_and_oracle()
    f = loss(jax.vmap(functools.partial(lane, functools.partial(statefx.cond, strategy=strategy)), (None, 0)))
    args = put(w), put(x, "x")
    got = jax.jit(f)(*args)
    assert_close(got, want, 1e-3)
    assert got[1][1].sharding.is_equivalent_to(args[1].sharding, 2)
    assert "all-gather" not in compiled(f, *args).as_text()
    if strategy == "auto":
        assert set(lowerings(f, *args)) == {"gather"}


def test_lanes_inside_shard_map_are_gathered(mesh):
    w, x, want = lanes_and_oracle()
    mapped = jax.vmap(functools.partial(lane, functools.partial(statefx.cond, rate=0.1)), (None, 0))
    f = loss(jax.shard_map(mapped, in_specs=(P(), P("x")), out_specs=P("x")))
    assert_close(jax.jit(f)(put(w), put(x, "x")), want, 1e-3)
    assert set(lowerings(f, put(w), put(x, "x"))) == {"gather"}


def test_costs_are_priced_for_each_shard(monkeypatch):
    from helpers import GPU

    from statefx._cost import cache

    monkeypatch.setattr(cache, "constants_for", lambda device: GPU)
    reset = lambda i, m: statefx.periodic_reset(i, m, every=100)
    assert lowerings(reset, 0, spec(1 << 22)) == ["cond"]
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        assert lowerings(reset, 0, jax.ShapeDtypeStruct((1 << 22,), jnp.float32, sharding=P("x"))) == ["select"]


@jax.custom_jvp
def product(w, x):
    return w * x


product.defjvp(lambda xs, ts: (xs[0] * xs[1], ts[0] * xs[1] + xs[0] * ts[1]))

BRANCHES = {
    "plain": lambda w, x: jnp.sqrt(x) * jnp.sin(w),
    "only the weight": lambda w, x: w * w,
    "jit and scan": lambda w, x: lax.scan(jax.jit(lambda h, _: (jnp.sin(h * w), None)), x, length=2)[0],
    "custom rule": product,
    "effect": lambda w, x: jax.debug.callback(lambda: None) or jnp.sin(w) * x * w,
    "nested": lambda w, x: statefx.cond(x[0] > 2, lambda: w * w * x, lambda: w),
}


@pytest.mark.parametrize("name", BRANCHES)
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_predicate_for_each_device(name, check_vma):
    body = lambda cond, w, x: cond(x[0] > 0, lambda x: BRANCHES[name](w, x), lambda x: jnp.zeros(1), x)
    w, x = jnp.array([1.5]), jnp.array([4.0, -1.0, 1.0, -2.0])
    second = lambda f: lambda w, x: (loss(f)(w, x), jax.grad(lambda w: loss(f)(w, x)[1][0].sum())(w))
    want = second(lambda w, x: loop_map(functools.partial(body, python_if), (None, 0))(w, x[:, None]))(w, x)
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        ours = functools.partial(body, functools.partial(statefx.cond, strategy="cond"))
        sharded = jax.shard_map(ours, in_specs=(P(), P("x")), out_specs=P("x"), check_vma=check_vma)
        assert_close(jax.jit(second(sharded))(put(w), put(x, "x")), want, 1e-4)


def test_two_mesh_axes():
    body = lambda cond, w, p, x: cond(p.sum() > 0, lambda: jnp.sin(w * x), lambda: x)
    w, p, x = jnp.float32(1.5), jnp.array([1.0, -1.0]), normal(0, 2, 2)
    want = jax.grad(lambda w: loop_map(functools.partial(body, python_if), (None, 0, 0))(w, p, x).sum())(w)
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"))):
        f = jax.shard_map(
            functools.partial(body, statefx.cond), in_specs=(P(), P("x"), P("x", "y")), out_specs=P("x", "y")
        )
        assert_close(jax.jit(jax.grad(lambda *xs: f(*xs).sum()))(put(w), put(p, "x"), put(x, "x", "y")), want)


def test_collectives_need_a_shared_predicate(mesh):
    def run(pred):
        body = lambda x: statefx.cond(pred(x), lambda: x + lax.psum(x, "x"), lambda: x)
        return jax.jit(jax.shard_map(body, in_specs=P("x"), out_specs=P("x")))(put(jnp.arange(4.0), "x"))

    assert run(lambda x: lax.psum(x[0], "x") > 0).tolist() == [6, 7, 8, 9]
    with pytest.raises(ValueError, match=r"true_fun calls the collective psum.*Move the collective"):
        run(lambda x: x[0] > 0)


def test_export_with_gradients_and_a_symbolic_batch():
    f = jax.jit(jax.vmap(functools.partial(lane, statefx.cond), (None, 0)))
    w, x = normal(0, 4, 4), normal(1, 6, 4)
    want = loss(loop_map(functools.partial(lane, python_if), (None, 0)))(w, x)
    for shape in (6, 4), jax.export.symbolic_shape("n, 4"):
        exported = jax.export.deserialize(jax.export.export(f)(w, spec(*shape)).serialize(vjp_order=1))
        assert_close(loss(exported.call)(w, x), want, 1e-4)


WORKER = """
import dataclasses, hashlib, json, sys
import jax, jax.numpy as jnp, statefx
from statefx._cost import calibration
from statefx._tune import stopwatch

rank = int(sys.argv[2])
jax.distributed.initialize(sys.argv[1], 2, rank, coordinator_bind_address=sys.argv[1], initialization_timeout=100)
calibration.measure = None  # Each has its own cache file, which the other's contradicts.
jax.set_mesh(jax.make_mesh((2,), ("x",)))
make = lambda: jax.jit(lambda i, m: statefx.periodic_reset(i, m + m.sum(), every=100, name="m"))
memory = jax.jit(lambda: jnp.ones(1 << 16), out_shardings=jax.P("x"))()
if rank == 1:
    statefx.explain(make(), 1, memory)
program = hashlib.sha256(make().lower(1, memory).as_text().encode()).hexdigest()
total = float(make()(100, memory).sum())

real = stopwatch.Step.seconds
def biased(self, steer):  # Each process finds the other lowering faster.
    return real(self, steer) + (dict(steer.plan.lowerings)["m"] == ["cond", "select"][rank])
stopwatch.Step.seconds, stopwatch._SECONDS_EACH = biased, 0.05 * rank
print("RESULT", json.dumps([program, total, statefx.tune(make(), 1, memory, progress=False).to_dict()]))
"""


@pytest.mark.long
def test_two_processes_agree(tmp_path):
    from helpers import CPU, GPU

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def worker(rank, constants):
        (folder := tmp_path / str(rank)).mkdir()
        header = {"format": 1, "device": "cpu/cpu", "jax": jax.__version__}
        (folder / f"cpu-cpu-jax{jax.__version__}.json").write_text(json.dumps(header | vars(constants)))
        done = python("-c", WORKER, address, rank, env={"STATEFX_CACHE_DIR": str(folder), "JAX_PLATFORMS": "cpu"})
        return json.loads(done.stdout.partition("RESULT")[2].splitlines()[0])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(worker, range(2), [CPU, GPU])
    assert first == second
    assert first[1] == 0 and first[2]["entries"]["m"]["lowering"] == "select"


def test_export_of_a_write_to_a_buffer_with_a_symbolic_batch():
    (lanes,) = jax.export.symbolic_shape("lanes")
    step = jax.jit(jax.vmap(lambda p, cache: statefx.when(p, lambda cache: cache.at[7].set(1.0), cache)))
    exported = jax.export.export(step)(jax.ShapeDtypeStruct((lanes,), bool), spec(lanes, 512))
    assert np.argwhere(exported.call(np.array([False, True]), np.zeros((2, 512), np.float32))).tolist() == [[1, 7]]
