"""Derivatives of loops and scans, against those of Python loops."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, counting_compiles, loop_map, normal, python_if, spec, temp_bytes
from jax import lax
from jax.experimental import io_callback
from oracles import python_while

import statefx

W, X, N = normal(0, 3, 2) / 4 + 1, normal(1, 3, 2), np.array([0, 9, 2])


def needs_lax_scan():
    if jax.config.values.get("jax_scan3"):
        pytest.skip("JAX cannot yet differentiate its own scan under jax_scan3")


def orbit(while_loop, w, n, x, checkpoints=3):
    step = lambda s: (s[0] + 1, jnp.sin(s[1] * w[s[0] % 3]) + 0.3)
    return (while_loop(lambda s: s[0] < n, step, (0, x), checkpoints=checkpoints)[1] ** 2).sum()


ours, oracle = functools.partial(orbit, statefx.while_loop), functools.partial(orbit, python_while)


def counted(calls):
    """The identity, with a count of how often it is computed."""

    @jax.custom_jvp
    def same(x):
        return jax.pure_callback(lambda x: (calls.append(1), x)[1], x, x)

    same.defjvp(lambda primals, tangents: (same(*primals), *tangents))
    return same


@pytest.mark.parametrize("checkpoints", [1, 2, 5])
def test_any_number_of_trips_is_reversed_with_little_recomputation(checkpoints):
    calls = []
    same = counted(calls)

    @jax.jit
    @jax.grad
    def gradient(x, n):
        step = lambda s: (s[0] + 1, same(s[1] + jnp.sin(s[1] + s[0]) / 10))
        return statefx.while_loop(lambda s: s[0] < n, step, (0, x), checkpoints=checkpoints)[1]

    @functools.cache
    def least(trips, slots):
        """The fewest recomputed trips for a length that is known beforehand, by search."""
        if slots == 1 or trips < 2:
            return trips * (trips - 1) // 2
        return min(k + least(trips - k, slots - 1) + least(k, slots) for k in range(1, trips))

    x, want = 0.5, 1.0
    for n in range(40):
        calls.clear()
        assert_close(gradient(0.5, n), want)
        assert len(calls) - n <= least(n, checkpoints)
        assert n > checkpoints or len(calls) == n
        x, want = x + math.sin(x + n) / 10, want * (1 + math.cos(x + n) / 10)


def inside_a_scan(f):
    needs_lax_scan()
    return lambda w, n, x: lax.scan(lambda y, _: (f(w, n, x * y), None), 1.0, length=2)[0]


def through_its_own_jvp(f):
    def g(w, n, x):
        ruled = jax.custom_jvp(lambda w, x: f(w, 9, x))
        ruled.defjvp(lambda primals, tangents: jax.jvp(lambda w, x: f(w, 9, x), primals, tangents))
        return ruled(w, x)

    return g


@pytest.mark.parametrize(
    ("wrap", "plain"),
    [
        (jax.checkpoint, lambda f: f),
        (through_its_own_jvp, lambda f: f),
        (inside_a_scan, lambda f: lambda w, n, x: f(w, n, x * f(w, n, x))),
        (lambda f: lambda w, n, x: statefx.cond(n > 1, f, lambda *_: 0.0, w, n, x), lambda f: f),
    ],
    ids=["checkpoint", "custom_jvp", "scan", "cond"],
)
def test_reverse_mode_reaches_a_loop_inside(wrap, plain):
    got = jax.jit(jax.value_and_grad(wrap(ours), (0, 2)))(W, 9, X[0])
    assert_close(got, jax.value_and_grad(plain(oracle), (0, 2))(W, 9, X[0]))


def test_forward_mode_is_one_loop_and_linearize_works():
    push = lambda f, vmap: jax.jvp(lambda w: vmap(f, (None, 0, 0))(w, N, X), (W,), (X,))
    assert str(jax.make_jaxpr(lambda: push(ours, jax.vmap))()).count("statefx_loop") == 1
    want = push(oracle, loop_map)
    assert_close(push(ours, jax.vmap), want)
    assert_close(jax.linearize(lambda w: ours(w, 9, X[1]), W)[1](X), want[1][1])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_grad_of_vmap(wrap):
    gradient = lambda f, vmap: jax.grad(lambda w, x: vmap(f, (None, 0, 0))(w, N, x) @ X[:, 0], (0, 1))
    assert_close(jax.jit(gradient(wrap(ours), jax.vmap))(W, X), gradient(oracle, loop_map)(W, X))


@pytest.mark.parametrize("strategy", ["auto", pytest.param("gather", marks=pytest.mark.long), "loop"])
def test_vmap_of_grad(strategy):
    each = lambda f, vmap: vmap(jax.grad(f, (0, 2)), (None, 0, 0))
    f = functools.partial(orbit, functools.partial(statefx.while_loop, strategy=strategy))
    assert_close(jax.jit(each(f, jax.vmap))(W, N, X), each(oracle, loop_map)(W, N, X))


def test_second_derivatives():
    total = lambda f, vmap: lambda w: vmap(f, (None, 0, 0))(w, N, X).sum()
    along = lambda f: jax.jvp(jax.grad(f), (W,), (X,))[1]
    assert_close(jax.jit(lambda: along(total(ours, jax.vmap)))(), along(total(oracle, loop_map)), 1e-4)
    twice = lambda f: jax.grad(lambda x: jax.grad(f, 2)(W, 9, x).sum())
    assert_close(jax.jit(twice(ours))(X[0]), twice(oracle)(X[0]), 1e-4)


@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
def test_finished_lanes_and_unused_carries_add_no_nan(order):
    def root(while_loop, w, x):
        """One more trip would take the root of a negative number. The second carry has an infinite slope."""
        return while_loop(lambda s: s[0] > 0, lambda s: (jnp.sqrt(s[0] * w) - 2, jnp.sqrt(s[0] * 0)), (x, 0.0))[0]

    x, f = jnp.array([-1.0, 900.0, 3.0]), functools.partial(root, statefx.while_loop)
    if order == "grad of vmap":
        got = jax.grad(lambda w: jax.vmap(f, (None, 0))(w, x).sum())(1.0)
    else:
        got = jax.vmap(jax.grad(f), (None, 0))(1.0, x).sum()
    assert_close(got, sum(jax.grad(functools.partial(root, python_while))(1.0, lane) for lane in x))


@pytest.mark.long
def test_nested_loops_conditionals_and_custom_rules():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(ct, -0.2, 0.2),))

    def f(while_loop, cond, w, n, x):
        def step(s):
            inner = lambda x: orbit(while_loop, clipped(w), s[0], x) + x
            return s[0] + 1, cond(s[0] % 2 == 1, inner, jnp.cos, s[1])

        return while_loop(lambda s: s[0] < n, step, (0, x), max_steps=4)[1].sum()

    gradient = lambda vmap, *forms: jax.grad(lambda w: vmap(functools.partial(f, *forms), (None, 0, 0))(w, N, X).sum())
    want = gradient(loop_map, python_while, python_if)(W)
    assert_close(jax.jit(gradient(jax.vmap, statefx.while_loop, statefx.cond))(W), want, 1e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_effects_fire_once_however_often_a_trip_is_recomputed(wrap):
    seen = []

    @jax.jit
    def step(i, x):
        jax.debug.callback(lambda i: seen.append(int(i)), i)
        return i + 1, jnp.sin(x)

    f = lambda n, x: statefx.while_loop(lambda s: s[0] < n, lambda s: step(*s), (0, x), checkpoints=2)[1].sum()
    jax.jit(jax.grad(wrap(lambda x: jax.vmap(f)(N, x).sum() ** 2)))(X)
    jax.effects_barrier()
    assert sorted(seen) == sorted(i for n in N for i in range(n))


def test_an_impure_result_may_end_the_loop_but_not_enter_the_gradient():
    answers = [True, True, False]
    ask = lambda: io_callback(lambda: np.bool_(answers.pop(0)), jax.ShapeDtypeStruct((), bool), ordered=True)
    assert jax.grad(lambda x: statefx.while_loop(lambda _: ask(), jnp.square, x, checkpoints=1))(2.0) == 32
    assert not answers
    noisy = lambda x: statefx.while_loop(lambda x: x < 9, lambda x: x * (2 + ask()), x)
    with pytest.raises(ValueError, match=r"runs trips again.*io_callback at .*test_loop_gradients.py.*pure_callback"):
        jax.grad(noisy)(1.0)


def test_an_eager_gradient_compiles_once():
    jax.grad(ours)(W, jnp.int32(3), X[0])
    n = jnp.int32(9)
    with counting_compiles() as compiles:
        got = jax.grad(ours)(W, n, X[1])
    assert not compiles
    assert_close(got, jax.grad(oracle)(W, 9, X[1]))


@pytest.mark.parametrize("depth", [1, pytest.param(2, marks=pytest.mark.long)])
def test_lanes_share_the_gradient_of_their_weights(depth):
    def repeat(while_loop, n, step, x):
        return while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, step(s[1])), (0, x), checkpoints=2)[1]

    def total(while_loop, vmap, w, n, x):
        def lane(n, x):
            step = lambda x: jnp.tanh(x @ w)
            for _ in range(depth):
                step = functools.partial(repeat, while_loop, n, step)
            return step(x)

        return vmap(lane)(n, x).sum()

    w, n, x = normal(0, 128, 128) / 11, np.pad(N % 6, (0, 61)), normal(1, 64, 128)
    compiled = jax.jit(jax.grad(functools.partial(total, statefx.while_loop, jax.vmap))).lower(w, n, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32 * w.nbytes
    assert_close(compiled(w, n, x), jax.grad(functools.partial(total, python_while, loop_map))(w, n[:3], x[:3]), 1e-4)


def recurrence(scan, w, xs, **options):
    step = lambda c, x: (jnp.sin(c * w + x["a"]), {"twice": 2 * c, "sign": x["a"] > 0})
    carry, ys = scan(step, jnp.ones_like(w), {"a": xs}, **options)
    return carry.sum() + (ys["twice"] ** 2).sum(), ys


@pytest.mark.parametrize(("steps", "reverse"), [(11, True), (0, False)])
def test_scan_equals_lax_scan(steps, reverse):
    needs_lax_scan()

    def run(scan):
        f = jax.value_and_grad(functools.partial(recurrence, scan, reverse=reverse), (0, 1), has_aux=True)
        return jax.jit(jax.vmap(f))(W, normal(2, 3, steps, 2))

    assert_close(run(functools.partial(statefx.scan, checkpoints=3)), run(lax.scan))


def test_scan_keeps_only_its_checkpoints_and_never_copies_its_rows():
    scan = functools.partial(statefx.scan, checkpoints=10)
    long = lambda x: scan(lambda c, _: (jnp.sin(c), c.sum()), x, length=1000)[1].sum()
    assert temp_bytes(jax.grad(long), spec(4096)) < (10 + 8) * 4096 * 4
    gradient = jax.jit(jax.grad(lambda w, xs: recurrence(scan, w, xs)[0], (0, 1)))
    w, xs = normal(0, 64) / 4, normal(1, 500, 64)
    text = gradient.lower(w, xs).compile().as_text()
    in_loops = text[: text.index("ENTRY")]
    assert "f32[500,64]{1,0} copy(" not in in_loops and "f32[500,64]{1,0} add(" not in in_loops
    needs_lax_scan()
    assert_close(gradient(w, xs), jax.grad(lambda w, xs: recurrence(lax.scan, w, xs)[0], (0, 1))(w, xs), 1e-3)


def test_scan_without_checkpoints_is_lax_scan():
    traced = lambda scan: str(jax.make_jaxpr(functools.partial(recurrence, scan, unroll=2))(W[0], X))
    assert traced(statefx.scan) == traced(lax.scan)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"checkpoints": -1}, "checkpoints must be"),
        ({"f": lambda c, x: c}, "must return a pair"),
        ({"f": lambda c, x: (x, None)}, "f changes the shape of carry"),
        ({"length": 4}, "numbers of steps disagree"),
        ({"xs": None}, "no arrays in xs and no length"),
        ({"xs": [X, 1.0]}, r"xs\[1\] has no axis"),
    ],
)
def test_bad_arguments_of_scan_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        statefx.scan(**{"f": lambda c, x: (c, x), "init": 0.0, "xs": X, "checkpoints": 2} | changes)


def test_a_trip_that_is_run_again_writes_its_own_ref_again():
    def through_ref(x):
        scratch = jax.new_ref(x)
        scratch[...] = jnp.sin(scratch[...])
        return scratch[...]

    def f(while_loop, step, x):
        return while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, 2 * step(s[1])), (0, x), checkpoints=2)[1]

    got = jax.jit(jax.grad(functools.partial(f, statefx.while_loop, through_ref)))(0.3)
    assert_close(got, jax.grad(functools.partial(f, python_while, jnp.sin))(0.3), 1e-4)


def test_a_scan_with_checkpoints_leaks_no_tracer(leak_checker):
    assert statefx.scan(lambda total, x: (total + x, total), 0.0, jnp.ones(3), checkpoints=2)[1].tolist() == [0, 1, 2]


def test_a_scan_with_checkpoints_refuses_a_ref_to_scan_over():
    with pytest.raises(TypeError, match="xs is a Ref"):
        statefx.scan(lambda total, ref: (total + ref[...], None), 0.0, jax.new_ref(jnp.ones(3)), checkpoints=2)


@pytest.mark.parametrize(
    "read",
    [lambda w, i: w[i], lambda w, i: w[3] * w[-1], lambda w, i: w[jnp.stack([i, 2 * i])].sum(0) + w[i]],
    ids=["a moving row", "fixed rows", "rows looked up"],
)
def test_a_trip_adds_only_to_the_rows_that_it_read(read):
    def loss(while_loop, w):
        step = lambda s: (s[0] + 1, jnp.sin(s[1] + read(w, s[0])))
        return while_loop(lambda s: s[0] < 5, step, (jnp.int32(0), jnp.ones(64)))[1].sum()

    w = normal(0, 500, 64)
    compiled = jax.jit(jax.grad(functools.partial(loss, statefx.while_loop))).lower(w).compile()
    in_loops = compiled.as_text().partition("ENTRY")[0]
    assert "f32[500,64]{1,0} copy(" not in in_loops and "f32[500,64]{1,0} add(" not in in_loops
    assert_close(compiled(w), jax.grad(functools.partial(loss, python_while))(w))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["linearised", "checkpointed"])
@pytest.mark.parametrize("is_in_branch", [False, True])
def test_what_an_inner_scan_stacks_may_feed_a_carry_with_no_gradient(wrap, is_in_branch):
    def loss(while_loop, cond, x):
        def scanned(x, log):
            x, xs = lax.scan(lambda x, _: (jnp.sin(x), 2 * x), x, length=3)
            return x, log + xs.sum(0)

        def step(s):
            return s[0] + 1, *(cond(s[0] > 0, scanned, lambda *s: s, *s[1:]) if is_in_branch else scanned(*s[1:]))

        return while_loop(lambda s: s[0] < 3, step, (0, x, x))[1].sum()

    ours = wrap(functools.partial(loss, statefx.while_loop, statefx.cond))
    x = normal(0, 2)
    assert_close(jax.jit(jax.grad(ours))(x), jax.grad(functools.partial(loss, python_while, python_if))(x))


@pytest.mark.parametrize("max_steps", [10_000, 2**31 - 1])
def test_a_bound_that_is_never_reached_takes_no_memory(max_steps):
    def needs(max_steps):
        loss = lambda x: statefx.while_loop(lambda x: x[0] < 2, jnp.exp, x, max_steps=max_steps).sum()
        return jax.jit(jax.grad(loss)).lower(jnp.ones(4096)).compile().memory_analysis().temp_size_in_bytes

    assert needs(max_steps) < 1.1 * needs(None)


@jax.custom_jvp
def opaque_exp(x):
    return jax.lax.stop_gradient(jnp.exp(x))


opaque_exp.defjvp(lambda xs, ts: (opaque_exp(*xs), opaque_exp(*xs) * ts[0]))


@jax.custom_vjp
def opaque_exp_in_reverse(x):
    return jax.lax.stop_gradient(jnp.exp(x))


opaque_exp_in_reverse.defvjp(lambda x: (y := opaque_exp_in_reverse(x), y), lambda y, g: (y * g,))

TWICE = {
    "scan": lambda f, x: statefx.scan(lambda x, _: (f(x), None), x, length=2)[0],
    "batched scan": lambda f, x: jax.vmap(functools.partial(TWICE["scan"], jax.jit(f)))(x[None])[0],
    "checkpointed scan": lambda f, x: jax.checkpoint(functools.partial(TWICE["scan"], f))(x),
    "loop": lambda f, x: statefx.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x))[1],
    "loop in a scan": lambda f, x: statefx.scan(lambda x, _: (TWICE["loop"](f, x), None), x, length=1)[0],
    "cond in a scan": lambda f, x: TWICE["scan"](lambda x: statefx.when(x > 0, f, x), x),
    "closed cond in a scan": lambda f, x: TWICE["scan"](functools.partial(statefx.when, x > 0, f), x),
    "checkpointed cond": lambda f, x: jax.checkpoint(lambda x: statefx.when(x > 0, lambda x: f(f(x)), x))(x),
    "checkpointed loop": lambda f, x: jax.checkpoint(functools.partial(TWICE["loop"], f))(x),
}


@pytest.mark.parametrize("name", TWICE)
@pytest.mark.parametrize("exp", [opaque_exp, opaque_exp_in_reverse])
def test_a_second_derivative_keeps_a_rule_that_calls_its_own_function(name, exp):
    got = jax.jit(jax.grad(jax.grad(functools.partial(TWICE[name], exp))))(0.5)
    assert_close(got, jax.grad(jax.grad(lambda x: jnp.exp(jnp.exp(x))))(0.5), 1e-4)
