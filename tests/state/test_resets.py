import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, copies_of, counting_compiles, forced, normal, spec
from jax import lax

import statefx
from statefx._hlo import read_order

SHAPE = (1024, 512)


def state():
    return {"a": jnp.array([jnp.nan, jnp.inf], jnp.bfloat16), "b": (jnp.full((2, 3), 7), jnp.array([True, True]))}


@pytest.mark.parametrize(
    ("init", "values"),
    [
        (None, (0, 0, 0)),
        (1.0, (1, 1, 1)),
        ({"a": 0.5, "b": None}, (0.5, 0, 0)),
        ({"a": np.float32(2), "b": (jnp.full(3, 4), False)}, (2, 4, 0)),
        (lambda: {"a": jnp.ones(2), "b": 1}, (1, 1, 1)),
    ],
)
def test_a_reset_replaces_values_and_keeps_types(init, values, strategy):
    f = lambda p: statefx.reset_if(p, state(), init, strategy=strategy)
    for run in f, jax.jit(f):
        for got, kept, old, value in zip(*map(jax.tree.leaves, (run(True), run(False), state())), values):
            assert got.dtype == kept.dtype == old.dtype
            assert got.tolist() == jnp.full_like(old, value).tolist()
            np.testing.assert_array_equal(kept.astype(float), old.astype(float))


def test_keys_take_an_init(strategy):
    keys, fresh = jax.random.split(jax.random.key(0), 2), jax.random.key(1)
    rows = jax.jit(lambda p: statefx.reset_if(p, keys, fresh, axis=0, strategy=strategy))(jnp.array([True, False]))
    assert_close(rows, jnp.stack([fresh, keys[1]]))


def test_an_init_function_runs_only_when_the_reset_fires():
    calls = []
    init = lambda: jax.debug.callback(lambda: calls.append(1)) or 5.0
    f = jax.jit(lambda step: statefx.periodic_reset(step, 1.0, init, every=3))
    assert [f(step) for step in range(5)] == [1, 1, 1, 5, 1]
    jax.effects_barrier()
    assert calls == [1]


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32])
@pytest.mark.parametrize("every", [1, 3, 1000, 2**40])
def test_the_schedule(every, dtype):
    steps = np.arange(-3 * np.issubdtype(dtype, np.signedinteger), 10).astype(dtype)
    want = [float(not (s > 0 and s % every == 0)) for s in steps.tolist()]
    with jax.numpy_dtype_promotion("strict"):
        assert jax.jit(jax.vmap(lambda s: statefx.periodic_reset(s, 1.0, every=every)))(steps).tolist() == want
        assert statefx.periodic_reset(steps, np.ones(len(steps)), every=every, axis=0).tolist() == want


def test_a_traced_period():
    f = jax.jit(lambda step, every: statefx.periodic_reset(step, 1.0, every=every))
    assert [f(6, every) for every in (3, 4, 0, -3)] == [0, 1, 1, 1]


@pytest.mark.parametrize("lowering", ["gather", "loop", "select"])
@pytest.mark.parametrize("lazy", [False, True])
def test_rows(lowering, lazy):
    old = {"cache": normal(0, 3, 3, 4), "last": normal(1, 2, 3), "index": jnp.int32(5)}
    init = {"cache": 1.0, "last": normal(2, 2, 3), "index": 0}
    done = np.array([True, False, True])
    axis = {"cache": 1, "last": -1, "index": None}
    f = lambda done, old: statefx.reset_if(done, old, (lambda: init) if lazy else init, axis=axis)
    want = {
        "cache": old["cache"].at[:, ::2].set(1.0),
        "last": jnp.where(done[None], init["last"], old["last"]),
        "index": 5,
    }
    with forced(lowering):
        assert_close(jax.jit(f)(done, old), want)
        gradient = jax.jit(jax.grad(lambda done, x: f(done, old | {"cache": x})["cache"].sum(), 1))(done, old["cache"])
    assert_close(f(done, old), want)
    assert_close(gradient, jnp.ones((3, 3, 4)).at[:, ::2].set(0))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("by_vmap", [False, True])
def test_rows_are_written_in_place(axis, by_vmap):
    shape = (64, 64, 1024)
    f = jax.vmap(statefx.reset_if, (0, axis), axis) if by_vmap else functools.partial(statefx.reset_if, axis=axis)
    jitted = jax.jit(lambda done, m: f(done, m), donate_argnums=1)
    args = jnp.zeros(64, bool), spec(*shape)
    assert statefx.explain(jitted, *args).sites[0].lowering in ("gather", "loop")
    assert copies_of(shape, jitted, *args) == 0
    assert jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes < 1 << 20


READS = {
    "slice": lambda m, i: m[4:20:2],
    "dynamic slice": lambda m, i: lax.dynamic_slice_in_dim(m, i, 8),
    "element": lambda m, i: m[i, 3],
    "gather": lambda m, i: m[jnp.arange(8) * i],
    "take": lambda m, i: jnp.take(m, jnp.arange(8) + i, axis=0),
    "matmul": lambda m, i: m @ (jnp.ones(SHAPE[1]) * i),
    "converted matmul": lambda m, i: (jnp.ones(SHAPE[0], jnp.bfloat16) * i) @ m.astype(jnp.bfloat16),
    "reduction": lambda m, i: (m * i).max(0),
    "inner jit": jax.jit(lambda m, i: jnp.tanh(m[i])),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("in_scan", [False, True])
def test_a_read_before_a_reset_copies_nothing(read, in_scan):
    def step(reset, m, i):
        seen = READS[read](m, i)
        early = seen.sum()
        return reset(i % 3 == 0, m), (early, seen * 2)

    def whole(reset):
        f = functools.partial(step, reset)
        return jax.jit((lambda m, i: lax.scan(f, m, i + jnp.arange(2))) if in_scan else f, donate_argnums=0)

    ours = whole(functools.partial(statefx.reset_if, strategy="cond"))
    assert copies_of(SHAPE, ours, spec(*SHAPE), 1) == 0
    dense = whole(lambda p, m: jnp.where(p, 0, m))
    for i in 1, 3:
        assert_close(ours(normal(0, *SHAPE), i), dense(normal(0, *SHAPE), i), 1e-2)


@pytest.mark.parametrize("fill", [jnp.nan, jnp.inf, -1.0, 1j, True, np.uint8(3)])
def test_ordering_never_changes_a_value(fill):
    f = jax.jit(lambda p, m: (m[:2], statefx.reset_if(p, m, strategy="cond")))
    m = jnp.full(SHAPE, fill)
    for p in True, False:
        rows, new = f(p, m)
        np.testing.assert_array_equal(rows, m[:2])
        np.testing.assert_array_equal(new, jnp.zeros_like(m) if p else m)


def write_reset_read(reset, w, m, i):
    m = reset(i % 100 == 0, lax.dynamic_update_slice_in_dim(m, jnp.tanh(w), i, 0))
    return (lax.dynamic_slice_in_dim(m, i - 2, 8) ** 2).sum(), m


def test_write_reset_read_builds_no_dense_gradient():
    grad = lambda reset: jax.grad(functools.partial(write_reset_read, reset), has_aux=True)
    ours = jax.jit(grad(functools.partial(statefx.reset_if, rate=0.01)), donate_argnums=1)
    args = spec(8, SHAPE[1]), spec(*SHAPE), 5
    assert ours.lower(*args).compile().memory_analysis().temp_size_in_bytes < 1 << 18
    assert copies_of(SHAPE, ours, *args) == 0
    for i in 5, 100:
        values = lambda: (normal(0, 8, SHAPE[1]), normal(1, *SHAPE), i)  # noqa: B023
        assert_close(ours(*values()), grad(lambda p, m: m * 0 if p else m)(*values()))


def test_state_that_needs_no_gradient_gets_none():
    def loss(w, m, i):
        w, m = statefx.reset_if(i > 5, (w, m), (1.0, 0.0), strategy="cond")
        return (w * m[0]).sum()

    jaxpr = jax.make_jaxpr(jax.grad(loss))(spec(SHAPE[1]), spec(*SHAPE), 1)
    derived = [eqn for eqn in jaxpr.eqns if eqn.params.get("steps") == ("backward",)]
    assert derived and all(v.aval.shape != SHAPE for eqn in derived for v in (*eqn.invars, *eqn.outvars))


def test_eager_resets_do_not_recompile():
    def calls():
        for step in range(4):
            statefx.periodic_reset(step, {"m": jnp.ones((3, 2))}, every=2)
            statefx.reset_if(np.arange(3) < step, jnp.ones((3, 2)), axis=0)

    calls()
    with counting_compiles() as compiles:
        calls()
    assert not compiles


@pytest.mark.parametrize(("dtype", "init"), [("uint8", [0, 255]), ("bfloat16", [-1e30, np.inf]), ("float16", [3, -7])])
def test_an_init_of_a_wider_dtype_is_cast_if_its_values_fit(dtype, init):
    for values in np.array(init), jnp.array(init):
        out = jax.jit(lambda p, x, values=values: statefx.reset_if(p, x, values))(True, jnp.ones(2, dtype))
        assert out.dtype == dtype and out.tolist() == jnp.array(init, dtype).tolist()


@pytest.mark.parametrize("strategy", ["cond", "select"])
@pytest.mark.parametrize("pred", [np.True_, np.array([True, False])])
def test_state_in_host_memory_stays_there(pred, strategy):
    host = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P(), memory_kind="pinned_host")
    reset = lambda pred, x: statefx.reset_if(pred, x, 7, axis=0, strategy=strategy)
    for run in reset, jax.jit(reset):
        out = run(pred, jax.device_put(jnp.ones(2), host))
        assert out.sharding.memory_kind == "pinned_host"
        assert np.asarray(out).tolist() == np.where(pred, 7, np.ones(2)).tolist()


def test_one_variable_turns_the_edits_of_stablehlo_off(monkeypatch):
    def read_then_reset(memory, i):
        row = memory[i]
        return statefx.reset_if(i == 0, memory, strategy="cond"), row

    lowered = lambda: jax.jit(lambda *args: read_then_reset(*args)).lower(jnp.ones((256, 256)), 1).as_text()
    assert "stablehlo.reduce" in lowered()
    monkeypatch.setenv("STATEFX_EDIT_HLO", "0")
    assert "stablehlo.reduce" not in lowered()
    monkeypatch.setenv("STATEFX_EDIT_HLO", "off")
    with pytest.raises(ValueError, match="STATEFX_EDIT_HLO is 'off'"):
        lowered()


@pytest.mark.parametrize("fires", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        lambda m, i: m[3:9:2],
        lambda m, i: jax.lax.dynamic_slice_in_dim(m, i, 4),
        lambda m, i: m.at[i, 2:7].get(mode="clip"),
        jax.jit(lambda m, i: 2 * m[i]),
    ],
    ids=["slice", "dynamic slice", "gather", "call"],
)
def test_a_read_keeps_its_value_in_the_form_that_a_gpu_gets(read, fires, monkeypatch):
    def step(memory, i, fires):
        rows = read(memory, i)
        return statefx.reset_if(fires, memory, strategy="cond"), rows + 1

    monkeypatch.setattr(read_order, "_GPUS", {"cpu"})
    memory = jnp.arange(256.0 * 256).reshape(256, 256)
    lowered = jax.jit(step).lower(memory, 5, fires)
    assert "optimization_barrier" in lowered.as_text()
    assert_close(lowered.compile()(memory, 5, fires), (memory * (not fires), read(memory, 5) + 1))
