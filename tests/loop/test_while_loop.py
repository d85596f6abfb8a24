"""One loop with no vmap: values, types, effects, errors and eager calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, counting_compiles, normal
from jax import lax
from jax.experimental import checkify
from oracles import python_while

import statefx
from statefx._jaxpr import jaxprs, structure, table


def loops(jaxpr):
    return [eqn for eqn in jaxprs.walk(jaxpr) if table.kind(eqn) is table.Kind.LOOP]


def walk(while_loop, limit, key, **options):
    def step(state):
        key, draw = jax.random.split(state["key"])
        return {"key": key, "at": state["at"] + jax.random.uniform(draw, (2,)), "trips": state["trips"] + 1}

    return while_loop(lambda s: s["at"].sum() < limit, step, {"key": key, "at": jnp.zeros(2), "trips": 0}, **options)


@pytest.mark.parametrize("max_steps", [None, 0, 2, 100])
def test_it_equals_a_python_loop(max_steps):
    jitted = jax.jit(lambda limit, key: walk(statefx.while_loop, limit, key, max_steps=max_steps))
    for limit in -1.0, 5.0:
        assert_close(
            jitted(limit, jax.random.key(0)), walk(python_while, limit, jax.random.key(0), max_steps=max_steps)
        )


def test_it_leaks_no_tracer(leak_checker):
    total = lambda w: jax.vmap(lambda x: statefx.while_loop(lambda x: x < 9, lambda x: x * w, x))(jnp.ones(2)).sum()
    assert jax.eval_shape(jax.grad(total), 2.0).shape == ()


@pytest.mark.parametrize(
    ("init", "body"),
    [
        (0, lambda x: x + 1),
        (0, lambda x: x + 0.5),
        (0.0, lambda x: x + jnp.bfloat16(1)),
        (0, lambda x: x + jnp.uint8(1)),
        (0.0, lambda x: x + jnp.float32(1)),
        (np.float16(0), lambda x: x + 1),
    ],
)
def test_python_numbers_take_the_dtypes_that_lax_gives_them(init, body):
    typed = lambda loop: jax.eval_shape(lambda: loop(lambda x: x < 3, body, init)).dtype
    assert typed(statefx.while_loop) == typed(lax.while_loop)


def test_a_type_passes_from_leaf_to_leaf():
    shift = lambda s: (s[0] + 1, s[2], s[3], jnp.float16(1.5))
    got = statefx.while_loop(lambda s: s[0] < 3, shift, (0, 0, 0, 0))
    assert [(x.dtype, float(x)) for x in got[1:]] == [(jnp.float16, 1.5)] * 3


def test_only_what_changes_and_is_used_is_carried():
    def f(weights, x):
        step = lambda s: (s[0] + 1, s[1], jnp.sin(s[2] @ s[1]), jnp.cos(s[3]))
        _, same, x, _ = statefx.while_loop(lambda s: s[0] < 3, step, (0, weights, x, jnp.ones(7)))
        assert same is weights
        return x

    args = normal(0, 5, 5), normal(1, 5)
    assert [x.aval.shape for x in loops(jax.make_jaxpr(f)(*args))[0].outvars] == [(), (5,), (7,)]
    assert "cosine" not in jax.jit(f).lower(*args).as_text()


def test_effects_fire_in_order_as_in_python():
    def run(while_loop):
        events = []
        note = lambda what, i: jax.debug.callback(lambda i: events.append((what, int(i))), i, ordered=True)
        while_loop(lambda i: (note("test", i), i < 2)[1], lambda i: (note("body", i), i + 1)[1], 0)
        jax.effects_barrier()
        return events

    assert run(statefx.while_loop) == run(python_while)


def test_refs_are_read_and_written_under_every_transform():
    def f(while_loop, x, n):
        count, total, scale = jax.new_ref(jnp.zeros_like(n)), jax.new_ref(x), jax.new_ref(2.0)

        def body(_):
            count[...] += 1
            total[...] = jnp.sin(total[...]) * scale[...]

        while_loop(lambda _: count[...] < n, body, None)
        return total[...]

    xs, ns = jnp.array([0.5, 1.0]), jnp.array([1, 3])
    got = jax.jit(jax.vmap(jax.value_and_grad(lambda x, n: f(statefx.while_loop, x, n))))(xs, ns)
    plain = lambda x, n: python_while(lambda s: s[0] < n, lambda s: (s[0] + 1, jnp.sin(s[1]) * 2), (0, x))[1]
    assert_close([tuple(x[i] for x in got) for i in range(2)], list(map(jax.value_and_grad(plain), xs, ns)))
    assert_close(f(statefx.while_loop, xs[1], ns[1]), got[0][1])


def test_checkify_sees_only_the_trips_that_run():
    def halve(x):
        checkify.check(x != 3, "met three")
        return x // 2

    checked = jax.jit(checkify.checkify(jax.vmap(lambda x, least: statefx.while_loop(lambda x: x > least, halve, x))))
    error, out = checked(jnp.array([12, 64]), jnp.array([3, 1]))
    assert error.get() is None and out.tolist() == [3, 1]
    assert "met three" in checked(jnp.array([12, 64]), jnp.array([2, 1]))[0].get()


def test_eager_calls_compile_once_and_never_mix_up_bodies():
    def f(x, scale=1.5):
        inner = lambda x: lax.scan(lambda x, _: (jax.nn.relu(x) * scale, x), x, length=2)[1][1] * scale
        return statefx.while_loop(
            lambda x: x < 50, lambda x: statefx.cond(x > 9, jnp.square, inner, x), x, max_steps=99
        )

    assert f(1.0) == 1.5**12
    with counting_compiles() as compiles:
        assert f(8.0) == 18.0**2
    assert not compiles
    assert f(1.0, scale=2.0) == 256
    with jax.disable_jit():
        assert statefx.while_loop(lambda x: x < 5, lambda x: x + 2, 0) == 6


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: x * 0.0, lambda x: x * -0.0),
        (lambda x: x - jnp.sin(x), lambda x: jnp.sin(x) - x),
        (lambda x: x**2, lambda x: x**3),
        (lambda x: x + np.arange(2.0), lambda x: x + np.ones(2)),
        (lambda x: jax.jit(lambda x: x + 1)(x), lambda x: jax.jit(lambda x: x + 2)(x)),
    ],
)
def test_traces_are_alike_only_if_they_compute_the_same(first, second):
    key = lambda f: structure.Alike(jax.make_jaxpr(lambda x: f(x))(jnp.ones(2)))
    assert key(first) == key(first) != key(second)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"body_fun": lambda s: {"x": s["x"].astype(int)}}, TypeError, r"dtype of carry\['x'\].*astype"),
        ({"body_fun": lambda s: {"x": s["x"][:1]}}, TypeError, r"shape of carry\['x'\] from \(2,\) to \(1,\)"),
        ({"body_fun": lambda s: None}, TypeError, "pytree structure"),
        ({"body_fun": lambda s: {"x": "done"}}, TypeError, r"carry\['x'\] in what body_fun returns is 'done'"),
        ({"init": {"x": jnp.sin}}, TypeError, r"carry\['x'\] in init.*Close over"),
        ({"body_fun": 3}, TypeError, "body_fun must be a function"),
        ({"cond_fun": lambda s: s["x"] > 0}, TypeError, r"scalar, but returns shape \(2,\)"),
        ({"cond_fun": lambda s: None}, TypeError, "must be a boolean"),
        ({"checkpoints": 0}, ValueError, "checkpoints must be None or a whole number"),
        ({"checkpoints": 2.5}, ValueError, "checkpoints must be"),
        ({"checkpoints": True}, ValueError, "checkpoints must be"),
        ({"max_steps": -1}, ValueError, "max_steps must be"),
        ({"strategy": "fast"}, ValueError, "Unknown strategy"),
        ({"name": 3}, TypeError, "name must be"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    good = {"cond_fun": lambda s: s["x"][0] < 3, "body_fun": lambda s: {"x": s["x"] + 1}, "init": {"x": jnp.ones(2)}}
    with pytest.raises(error, match=message):
        statefx.while_loop(**good | changes)


def test_a_traced_bound_says_what_to_do():
    with pytest.raises(TypeError, match=r"max_steps is traced.*counter"):
        jax.jit(lambda n: statefx.while_loop(lambda i: True, lambda i: i + 1, 0, max_steps=n))(3)


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        (np.int8(0), lambda i: 300, "returns is 300, which int8 cannot hold"),
        (np.uint8(0), lambda i: -1, "returns is -1, which uint8 cannot hold"),
        (300, lambda i: np.int8(1), "init is 300, which int8 cannot hold"),
        (np.int8(0), lambda i: jnp.where(i < 1, 300, 0), "a traced Python number, which int8 may not hold"),
    ],
)
def test_a_number_is_not_wrapped_into_a_narrow_carry(first, then, message):
    with pytest.raises(TypeError, match=message):
        statefx.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, then(s[0])), (0, first))


def test_the_keywords_of_lax():
    keywords = {"cond_fun": lambda i: i < 3, "body_fun": lambda i: i + 2, "init_val": 0}
    assert statefx.while_loop(**keywords) == jax.lax.while_loop(**keywords)
    with pytest.raises(TypeError, match="first carry once"):
        statefx.while_loop(**keywords, init=0)
