"""`cond` and `switch` with one predicate, against a Python `if`."""

import concurrent.futures
import functools
import gc
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    conditionals,
    copies_of,
    counting_compiles,
    normal,
    python_if,
    python_switch,
    spec,
    temp_bytes,
)
from jax import lax
from jax.experimental import checkify, io_callback

import statefx


def model(cond, w, x):
    deep = lambda x: {"y": jnp.tanh(w @ x), "n": jnp.int32(1)}
    return cond(x[0] > 0, deep, lambda x: {"y": jnp.sqrt(-x[0]) * x, "n": 0}, x)["y"].sum()


def unjitted(f):
    def run(*args):
        with jax.disable_jit():
            return f(*args)

    return run


TRANSFORMS = {
    "eager": lambda f: f,
    "grad": lambda f: jax.grad(f, (0, 1)),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x)),
    "hessian": lambda f: jax.hessian(f, 1),
    "grad of grad": lambda f: jax.grad(lambda w, x: jax.grad(f, 1)(w, x).sum()),
    "checkpoint": lambda f: jax.grad(f, (0, 1)),
    "linearize": lambda f: lambda w, x: jax.linearize(f, w, x)[1](w, x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_equals_python_if(name, strategy):
    f = functools.partial(model, functools.partial(statefx.cond, strategy=strategy))
    ours = TRANSFORMS[name](jax.checkpoint(f) if name == "checkpoint" else f)
    with jax.checking_leaks():  # Around tracing alone: it makes each eager operation compile again.
        jitted = jax.jit(ours).lower(spec(3, 3), spec(3)).compile()
    for sign in 1, -1:
        w, x = normal(0, 3, 3), sign * jnp.array([0.5, -1.0, 2.0])
        want = TRANSFORMS[name](functools.partial(model, python_if))(w, x)
        for run in jitted, ours, unjitted(ours):
            assert_close(run(w, x), want)


def test_gradient_through_scan(strategy):
    def step(cond, w, h, p):
        return cond(p, lambda h: jnp.tanh(w @ h), lambda h: h, h)

    preds = np.array([True, False, False, True])
    ours = functools.partial(step, functools.partial(statefx.cond, strategy=strategy))
    scanned = lambda w, h: lax.scan(lambda h, p: (ours(w, h, p), None), h, preds)[0].sum()
    looped = lambda w, h: functools.reduce(functools.partial(step, python_if, w), preds, h).sum()
    args = normal(0, 3, 3), normal(1, 3)
    assert_close(jax.value_and_grad(scanned, (0, 1))(*args), jax.value_and_grad(looped, (0, 1))(*args))


def test_switch_clamps(strategy):
    branches = [jnp.sin, jnp.cos, jnp.sin, jnp.exp]
    f = jax.jit(lambda i: statefx.switch(i, branches, 0.5, strategy=strategy))
    for i in *map(np.int32, (-3, 0, 1, 2, 3, 9)), np.uint32(2**32 - 1), np.int8(-1), True:
        assert_close(f(i), python_switch(i, branches, 0.5))
        assert_close(statefx.switch(i, branches, 0.5), python_switch(i, branches, 0.5))


def test_each_branch_is_traced_once():
    traces = []

    def branch(x):
        traces.append("a")
        return jnp.sin(x)

    f = lambda i, x: statefx.switch(i, [branch, lambda x: traces.append("b") or x, branch], x)
    jax.jit(jax.vmap(jax.grad(f, 1)))(jnp.arange(3), jnp.ones(3))
    assert traces == ["a", "b"]


def test_a_reused_function_sees_current_values():
    def f(p, x):
        box = [x]
        read = lambda: box[0] * 1.0
        first = statefx.cond(p, read, lambda: 0.0)
        box[0] = x + 1
        return first, statefx.cond(p, read, lambda: 0.0)

    assert_close(jax.jit(f)(True, 1.0), (1.0, 2.0))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_only_what_is_read_goes_in_and_what_changes_comes_out(wrap):
    if wrap is jax.checkpoint and jax.config.values.get("jax_remat3"):
        pytest.skip("statefx does not look into JAX's new checkpoint, so what passes through it counts as changed")
    identity = wrap(wrap(lambda x: x))
    state = {name: jnp.ones(i + 1) for i, name in enumerate("abcd")}
    write = lambda s: s | {"a": s["a"] + s["b"].sum(), "c": identity(s["c"])}
    (eqn,) = conditionals(lambda p, s: statefx.cond(p, write, lambda s: s, s), True, state)
    assert sorted(v.aval.shape for v in eqn.invars) == [(), (1,), (2,)]
    assert [v.aval.shape for v in eqn.outvars] == [(1,)]


def test_a_branch_may_change_its_containers():
    def write(state):
        state["n"] += 1
        return state

    state = {"n": jnp.int32(0)}
    assert statefx.cond(False, write, lambda s: s, state) == state == {"n": 0}


WRITES = {
    "keep": lambda m: m,
    "row": lambda m: m.at[3].add(1.0),
    "other row": lambda m: m.at[5].set(2.0),
    "zeros": jnp.zeros_like,
}


@pytest.mark.parametrize(
    "names",
    [
        ("keep", "row"),
        ("row", "keep"),
        ("zeros", "keep"),
        ("keep", "zeros"),
        ("row", "other row"),
        ("row", "zeros", "keep"),
    ],
)
@pytest.mark.parametrize("in_scan", [False, True])
def test_large_state_is_not_copied_in_any_order(names, in_scan):
    branches = [WRITES[name] for name in names]
    step = lambda m, i: statefx.switch(i, branches, m, strategy="cond")
    f = (lambda m, i: lax.scan(lambda m, i: (step(m, i), None), m, i * jnp.ones(3, int))[0]) if in_scan else step
    jitted = jax.jit(f, donate_argnums=0)
    assert copies_of((512, 512), jitted, spec(512, 512), 0) == 0
    for i, branch in enumerate(branches):
        want = functools.reduce(lambda m, _: branch(m), range(3 if in_scan else 1), jnp.ones((512, 512)))
        assert_close(jitted(jnp.ones((512, 512)), i), want)


@pytest.mark.parametrize(
    ("scalar", "dtype"), [(0, jnp.float32), (0.0, jnp.bfloat16), (3, jnp.int8), (True, jnp.float32), (1, jnp.complex64)]
)
def test_a_scalar_takes_the_dtype_opposite(scalar, dtype):
    f = lambda p: statefx.cond(p, lambda: scalar, lambda: jnp.ones((), dtype))
    for out in f(True), jax.jit(f)(True):
        assert (out.dtype, out.weak_type, out.item()) == (dtype, False, scalar)


def test_ordinary_input_just_works(strategy):
    cond = functools.partial(statefx.cond, strategy=strategy)
    with jax.numpy_dtype_promotion("strict"):
        f = jax.jit(
            lambda p: cond(
                p,
                lambda a, b, c: (a.at[0].set(b), {}, c),
                lambda a, b, c: (a, {}, c + 1),
                np.ones(2),
                3.0,
                np.ones((0, 2)),
            )
        )
        assert_close(f(2.5), (np.array([3.0, 1.0]), {}, np.ones((0, 2))))
    assert jax.jit(lambda p: cond(p, lambda: None, lambda: None))(True) is None
    assert cond(np.bool_(True), lambda mode: (mode, 1), lambda mode: (mode, 2), "train") == ("train", 1)
    assert cond(0, jnp.sin, jnp.cos, operand=0.0) == 1
    with jax.enable_x64():
        out = jax.jit(jax.vmap(lambda x: cond(x > 0, lambda: x + 1e-12, lambda: 0)))(np.array([1.0, -1.0]))
        assert out.dtype == np.float64 and out.tolist() == [1 + 1e-12, 0]


def test_tracing_from_two_threads():
    def run(scale):
        f = lambda x: statefx.cond(x > 0, lambda: x * scale, lambda: -x)
        return jax.jit(jax.vmap(jax.grad(f)))(jnp.array([1.0, -1.0])).tolist()

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, range(8))) == [[scale, -1] for scale in range(8)]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.grad, lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x, x]))])
def test_eager_calls_do_not_recompile(wrap):
    f = wrap(lambda x: statefx.cond(x > 0, lambda x: jnp.sin(x), lambda x: statefx.reset_if(x < -1, x), x))
    values = [jnp.float32(x) for x in (1, -2, -0.5)]
    list(map(f, values))
    with counting_compiles() as compiles:
        list(map(f, values))
        assert not compiles
        jax.jit(lambda x: x + 1)(1)
        assert compiles


@pytest.mark.long
def test_a_thousand_eager_calls_leak_no_memory():
    def calls(count):
        for i in range(count):
            statefx.cond(i % 2, lambda x: x + 1, lambda x: x * 2, jnp.ones(256))
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(jax.live_arrays())

    tracemalloc.start()
    try:
        sizes, arrays = zip(*(calls(250) for _ in range(4)))
    finally:
        tracemalloc.stop()
    # A bounded cache of JAX's takes 80 bytes a trace until it is full. A kept jaxpr takes kilobytes.
    # A leak shows in every round, and the doubling of some table of the whole process in one.
    assert np.diff(sizes).min() < 2 * 250 * 128 and arrays[-1] <= arrays[0]


def test_an_untaken_branch_adds_no_nan(strategy):
    f = lambda w, x: statefx.cond(x > 0, lambda: jnp.sqrt(w * x), lambda: x * w, strategy=strategy)
    assert jax.jit(jax.grad(f))(1.0, -1.0) == -1


def test_custom_rules_hold_in_a_branch(strategy):
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    f = lambda p, x: statefx.cond(p, lambda: 5 * clipped(x), lambda: jax.nn.relu(x) * 3, strategy=strategy)
    assert [jax.jit(jax.grad(f, 1))(p, 2.0) for p in (True, False)] == [1, 3]


def test_a_scan_saves_weights_once():
    def loss(cond, w, x):
        step = lambda h, i: (cond(i % 50 == 0, lambda h: jnp.tanh(h @ (2 * w)), lambda h: h, h), None)
        return lax.scan(step, x, jnp.arange(200))[0].sum()

    needed = temp_bytes(jax.grad(functools.partial(loss, statefx.cond)), spec(64, 64), spec(64))
    assert needed < 200 * 64 * 4 + 10 * 64 * 64 * 4


@pytest.mark.parametrize("wrap", [lambda f: f, jax.grad, lambda f: jax.grad(jax.checkpoint(f))])
def test_a_callback_fires_once_and_only_if_taken(wrap):
    seen = []

    def loud(x):
        y = jnp.sin(x)
        jax.debug.callback(lambda v: seen.append(float(v)), x)
        return y * y

    f = jax.jit(wrap(lambda x: statefx.cond(x > 0, loud, jnp.exp, x)))
    outs = [f(2.0), f(-1.0)]
    jax.effects_barrier()
    assert seen == [2.0]
    assert_close(outs, [wrap(lambda x: jnp.sin(x) ** 2)(2.0), jnp.exp(-1.0)])


def test_the_result_of_an_io_callback_is_not_asked_for_twice():
    draws = iter(np.arange(2, 9, dtype=np.float32))
    f = lambda p, x: statefx.cond(p, lambda: x * io_callback(lambda: next(draws), spec(), ordered=True), lambda: x)
    assert_close(jax.jit(jax.value_and_grad(f, 1))(True, 3.0), (6.0, 2.0))


def test_refs_are_written_if_taken():
    def f(p, x):
        ref = jax.new_ref(jnp.ones(()))
        statefx.cond(p, lambda: jax.ref.set(ref, ..., ref[...] * x * x), lambda: None)
        return ref[...]

    assert [jax.jit(f)(p, 3.0) for p in (True, False)] == [9, 1]
    assert [jax.jit(jax.grad(f, 1))(p, 3.0) for p in (True, False)] == [6, 0]
    outer = jax.new_ref(jnp.zeros(()))
    bump = lambda p: statefx.cond(p, lambda r: jax.ref.addupdate(r, ..., 1.0), lambda r: None, outer)
    for p in True, False:
        bump(p), jax.jit(bump)(p)
    assert outer[...] == 2


def test_checkify_sees_the_taken_branch():
    def positive(x):
        checkify.check(x > 0, "not positive")
        return x

    checked = jax.jit(checkify.checkify(lambda p, x: statefx.cond(p, positive, jnp.log, x), checkify.all_checks))
    assert "not positive" in checked(True, -1.0)[0].get()
    assert "nan" in checked(False, -1.0)[0].get()
    assert checked(False, 1.0)[0].get() is None


def test_auto_does_not_run_a_loop_that_would_hang():
    countdown = lambda n: lax.while_loop(lambda n: n != 0, lambda n: n - 1, n)
    f = jax.jit(lambda n: statefx.cond(n >= 0, countdown, lambda n: n, n))
    assert statefx.explain(f, -1.5).sites[0].lowering == "cond"
    assert f(-1.5) == -1.5


def deep(cond, ws, x, p):
    return (cond(p, lambda x: functools.reduce(lambda x, w: jnp.tanh(x @ w), ws, x), lambda x: x, x) ** 2).sum()


@pytest.mark.parametrize(("rate", "reused"), [(None, True), (0.001, False)])
def test_a_likely_branch_is_not_recomputed(rate, reused):
    ws, x = [normal(i, 256, 256) / 16 for i in range(3)], normal(9, 64, 256)
    ours, theirs = (
        jax.jit(jax.value_and_grad(functools.partial(deep, cond), (0, 1)))
        for cond in (functools.partial(statefx.cond, rate=rate), lax.cond)
    )
    for p in True, False:
        assert_close(ours(ws, x, p), theirs(ws, x, p), 1e-4)
    products = [f.lower(ws, x, True).compile().as_text().count(" dot(") for f in (ours, theirs)]
    assert products[0] == products[1] + (0 if reused else 3)


@pytest.mark.parametrize("look_up", [lambda m, i: m[i], lambda m, i: jnp.take(m, i + jnp.arange(2), axis=0).sum(0)])
@pytest.mark.parametrize("batched", [False, True])
def test_a_scan_saves_the_rows_that_a_branch_reads_and_not_the_state(look_up, batched):
    def loss(cond, w, memory):
        def step(memory, i):
            read = lambda i: cond(i % 2 == 0, lambda: jnp.sin(look_up(memory, i) @ w), lambda: w[0])
            seen = jax.vmap(read)(i + jnp.arange(3)).sum(0) if batched else read(i)
            return memory.at[i + 2].set(lax.stop_gradient(seen)), seen.sum()

        return lax.scan(step, memory, jnp.arange(50))[1].sum()

    ours, theirs = (jax.grad(functools.partial(loss, cond)) for cond in (statefx.cond, lax.cond))
    args = normal(0, 64, 64) / 8, normal(1, 8192, 64)
    assert_close(jax.jit(ours)(*args), jax.jit(theirs)(*args), 1e-3)
    assert temp_bytes(ours, *args) < 4 * args[1].nbytes


def test_gradient_through_a_ref_that_lives_in_the_branch():
    def squares(w):
        ref = jax.new_ref(jnp.zeros(3))
        ref[0] = w * w
        return ref[...].sum()

    assert jax.jit(jax.grad(lambda w, p: statefx.cond(p, squares, jnp.sin, w)))(3.0, True) == 6


@pytest.mark.parametrize("vmap", [lambda f: f, jax.vmap])
def test_weak_literals(strategy, vmap):
    f = lambda p: statefx.cond(p, lambda: jnp.full((), 2.0), lambda: jnp.asarray(3.0), strategy=strategy)
    pred = np.array([True, False]) if vmap is jax.vmap else np.True_
    assert_close(jax.jit(vmap(f))(pred), np.where(pred, 2.0, 3.0))
