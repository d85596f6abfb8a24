"""One table of behaviours for Haiku, linen and NNX, with a Python `if` as the oracle."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks import FRAMEWORKS, Haiku, Nnx
from helpers import assert_close, conditionals, forced, loop_map, plain

X = np.array([0.5, -1.0, 2.0], np.float32)


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


def one_branch_writes(m, p, x):
    return m.cond(p, lambda x: m.add("a", m.layers[0](x)) or x, m.layers[1], x) + m.get("a")


def each_branch_writes_its_own(m, p, x):
    m.cond(p, lambda: m.add("a", m.layers[0](x)), lambda: m.add("n", 1))
    return m.get("a")


def a_write_is_read_back(m, p, x):
    return m.cond(p, lambda: m.set("a", m.layers[0](x)) or m.get("a") * 2, lambda: m.get("a"))


def a_function_is_reused_after_a_write(m, p, x):
    read = lambda: m.get("a") * x
    first = m.cond(p, read, lambda: x)
    m.add("a", m.layers[0](x))
    return first + m.cond(p, read, lambda: x)


def scalars_are_written(m, p, x):
    m.add("b", 2)
    m.cond(p, lambda: m.set("b", 0.0), lambda: m.set("n", 7))
    m.cond(p, lambda: m.set("n", 1), lambda: m.set("b", 3))
    return x


def nested(m, p, x):
    inner = lambda x: m.cond(m.get("n") > 0, lambda: m.add("a", x), lambda: m.add("n", 1)) or m.layers[1](x)
    return m.switch(p + m.get("n"), [m.layers[0], inner, inner], x)


def with_no_else(m, p, x):
    m.when(p, lambda x: m.add("n", 1), x)
    y = m.when(p, lambda x: m.add("a", x) or m.layers[0](x), x)
    return sum(m.when(1 - p, lambda x, y: (y, m.layers[1](x)), x, y))


PROGRAMS = [
    with_no_else,
    one_branch_writes,
    each_branch_writes_its_own,
    a_write_is_read_back,
    a_function_is_reused_after_a_write,
    scalars_are_written,
    nested,
]


def trainable(model):
    def loss(params, state, p):
        out, state = model.apply(params, state, p, X)
        return (out**2).sum(), state

    return jax.value_and_grad(loss, has_aux=True)


@pytest.mark.parametrize("program", PROGRAMS)
def test_outputs_state_and_gradients(framework, program, leak_checker):
    ours, oracle = trainable(framework(program)), trainable(framework(program, oracle=True))
    runs = ours, jax.jit(ours), jax.jit(trainable(framework(program, strategy="select")))
    params, state = framework(program).init()
    for p in 1, 0, 1:
        want = oracle(params, state, p)
        for run in runs:
            got = run(params, state, p)
            assert_close(got, want)
            assert all(got[0][1][name].dtype == state[name].dtype for name in state)
        state = got[0][1]


@pytest.mark.parametrize("program", PROGRAMS)
def test_each_lane_has_its_own_state(framework, program):
    params, state = framework(program).init()
    args = params, state, jnp.array([1, 0, 1]), jnp.stack([X, 2 * X, -X])
    got = jax.jit(jax.vmap(framework(program, strategy="cond").apply, (None, None, 0, 0)))(*args)
    out, new = loop_map(framework(program, oracle=True).apply, (None, None, 0, 0))(*args)
    assert_close(got, (out, {name: new[name].astype(state[name].dtype) for name in state}))  # It keeps its dtypes.


def test_only_changed_state_is_routed(framework):
    def program(m, p):
        m.cond(p, lambda: m.add("n", 1) or m.set("a", jax.jit(lambda x: x)(m.get("a"))), lambda: m.set("b", m.get("b")))

    (eqn,) = conditionals(framework(program).apply, *framework(program).init(), True)
    assert [v.aval.str_short() for v in (*eqn.invars, *eqn.outvars)] == ["bool[]", "int32[]", "int32[]"]


def draws(m, p):
    twice = lambda: (m.key(), m.key())[1]
    once = m.key
    return m.cond(p, twice, once), m.cond(p, once, twice), m.cond(p, twice, twice), m.key()


def distinct(keys):
    return len({plain(key).tobytes() for key in keys}) == len(keys)


@pytest.mark.parametrize("p", [True, False])
def test_no_key_repeats(framework, p, leak_checker):
    start = framework(draws).init()
    keys, _ = jax.jit(framework(draws).apply)(*start, p)
    assert distinct(keys)
    if framework in (Haiku, Nnx):
        assert_close(keys, framework(draws, oracle=True).apply(*start, p)[0], 0)


@pytest.mark.parametrize("deep", [False, True])
def test_a_shared_stream_stays_shared(framework, deep):
    def program(m, p, q):
        def long():
            first = m.cond(q, m.key, lambda: (m.key(), m.key())[1]) if deep else m.key()
            return first, m.key()

        return m.cond(p, long, lambda: (m.key(),) * 2), m.key()

    model = framework(program)
    start, preds = model.init(), (jnp.array([True, False, True]), jnp.array([True, True, False]))
    results = []
    for lowering in "gather", "loop", "select":
        with forced(lowering):
            results.append(jax.jit(jax.vmap(lambda p, q: model.apply(*start, p, q)[0], out_axes=(0, None)))(*preds))
    (first, second), after = results[0]
    assert all(distinct([key, after]) for key in (*first, *second))
    assert_close(results[1:], results[:1] * 2, 0)


def test_a_shared_stream_moves_past_a_branch_that_no_lane_takes(framework):
    program = lambda m, p: (m.cond(p, lambda: (m.key(), m.key(), None)[2], lambda: None), m.key())[1]
    start = framework(program).init()
    after = jax.vmap(lambda p: framework(program).apply(*start, p)[0], out_axes=None)(jnp.array([False, False]))
    assert_close(after, framework(program, oracle=True).apply(*start, True)[0], 0)


@pytest.mark.parametrize("failure", ["raises", "mismatch"])
def test_a_failed_conditional_leaves_no_trace(framework, failure):
    def program(m, p, attempt):
        def bad():
            m.add("a", m.layers[0](X)), m.key()
            return 1 / 0 if failure == "raises" else X

        if attempt:
            with contextlib.suppress(ZeroDivisionError if failure == "raises" else TypeError):
                m.cond(p, lambda: m.add("n", 1) or m.key(), bad)
                pytest.fail("The conditional should have raised.")
        m.add("a", m.layers[0](X))
        return m.key()

    start = framework(program).init()
    assert_close(
        jax.jit(lambda p: framework(program).apply(*start, p, True))(True),
        framework(program).apply(*start, True, False),
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ones(2, np.float32), r"\ba different types: float32\[3\].* in false_fun, but float32\[2\].* in true_fun"),
        (np.ones(3, np.int32), r"\ba different types: float32\[3\].*int32\[3\]"),
        ((X, X), r"\ba different pytree structures"),
    ],
)
def test_a_mismatch_names_the_state(framework, value, message):
    model = framework(lambda m, p: m.cond(p, lambda: m.set("a", value), lambda: None))
    with pytest.raises(TypeError, match=message):
        model.apply(*model.init(), True)


@pytest.mark.parametrize("shared", [True, False])
def test_a_batched_predicate_cannot_write_shared_state(framework, shared):
    model = framework(lambda m, p: m.cond(p, lambda: m.add("n", 1), lambda: None))
    refusal = pytest.raises(ValueError, match=r"writes \S*\bn, which is shared across the batch.*batch axis")
    with refusal if shared else contextlib.nullcontext():
        _, state = jax.vmap(model.apply, (None, None, 0), (0, None if shared else 0))(*model.init(), jnp.array([1, 0]))
        assert state["n"].tolist() == [1, 0]


def test_a_list_in_the_state_is_edited_in_place(framework, leak_checker):
    def program(m, p):
        m.set("a", [jnp.zeros(()), {"k": 0}])
        state = m.live("a")

        def bump():
            m.live("a")[0] += 1
            state[1]["k"] += 2

        m.cond(p, bump, lambda: None)
        return state, m.get("a")

    model = framework(program)
    run = jax.jit(lambda p: model.apply(*start, p)[0])
    start = model.init()
    assert_close([run(True), run(False)], [([1, {"k": 2}],) * 2, ([0, {"k": 0}],) * 2])


def test_a_numpy_array_in_the_state_is_edited_in_place(framework):
    def program(m, p, x):
        def edit():
            m.live("a")[0] = 5
            return x * m.live("a")

        m.set("a", np.ones(3, np.float32))
        return m.cond(p, edit, lambda: x * m.live("a")), m.get("a")

    model, oracle = framework(program), framework(program, oracle=True)
    start = model.init()
    for p in True, False:
        assert_close(jax.jit(model.apply)(*start, p, X), oracle.apply(*start, p, X))
