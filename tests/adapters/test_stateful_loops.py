"""`while_loop` in Haiku, linen and NNX, with a Python `while` as the oracle."""

import contextlib

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from frameworks import FRAMEWORKS, Linen
from helpers import assert_close, loop_map

import statefx
from statefx._jaxpr import jaxprs, table

KEY, X = jax.random.key(0), np.array([0.5, -1.0, 2.0], np.float32)


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


def state_steers_the_loop(m, trips, x):
    def body(x):
        m.add("n", 1)
        m.when(m.get("n") % 2 == 1, lambda: m.add("a", m.layers[1](x)))
        return jnp.tanh(m.layers[0](x)) * m.get("a")

    return m.while_loop(lambda _: m.get("n") < trips, body, x)


def test_outputs_state_and_gradients(framework, leak_checker):
    def trainable(model):
        def loss(params, state, trips):
            out, state = model.apply(params, state, trips, X)
            return (out**2).sum(), state

        return jax.value_and_grad(loss, has_aux=True)

    start = framework(state_steers_the_loop).init()
    ours = jax.jit(trainable(framework(state_steers_the_loop)))
    for trips in 0, 3:
        assert_close(ours(*start, trips), trainable(framework(state_steers_the_loop, oracle=True))(*start, trips), 1e-4)


def test_each_lane_has_its_own_state(framework):
    args = *framework(state_steers_the_loop).init(), jnp.array([2, 0, 3]), X
    got = jax.jit(jax.vmap(framework(state_steers_the_loop).apply, (None, None, 0, None)))(*args)
    assert_close(got, loop_map(framework(state_steers_the_loop, oracle=True).apply, (None, None, 0, None))(*args))


def repeat(m, trips, body):
    return m.while_loop(lambda i: i < trips, lambda i: (body(), i + 1)[1], 0)


def test_a_write_that_changes_nothing_on_the_first_trip(framework):
    def program(m):
        m.set("a", m.get("n"))
        repeat(m, 3, lambda: (m.set("a", m.get("n")), m.add("n", 1)))

    model = framework(program)
    assert model.apply(*model.init())[1]["a"] == 2


def test_only_changed_state_is_carried(framework):
    model = framework(lambda m: repeat(m, 3, lambda: (m.add("b", m.get("a")[0].astype(jnp.bfloat16)), m.get("n"))))
    (eqn,) = (e for e in jaxprs.walk(jax.make_jaxpr(model.apply)(*model.init())) if table.kind(e) is table.Kind.LOOP)
    assert {var.aval.dtype.name for var in eqn.outvars} <= {"int32", "bfloat16", "bool"}
    assert all(var.aval.shape == () for var in eqn.outvars)


def draws(m, trips):
    def body(carry):
        i, bits = carry
        return i + 1, bits.at[i].set(jax.random.bits(m.key()))

    first = jax.random.bits(m.key())
    return first, m.while_loop(lambda c: c[0] < trips, body, (0, jnp.zeros(3, jnp.uint32)))[1], m.key()


def test_each_trip_draws_fresh_keys(framework, leak_checker):
    start = framework(draws).init()
    first, bits, last = got = jax.jit(framework(draws).apply)(*start, 3)[0]
    assert len({int(first), *bits.tolist(), int(jax.random.bits(last))}) == 5
    if framework is not Linen:
        assert_close(got, framework(draws, oracle=True).apply(*start, 3)[0], 0)


def test_a_shared_stream_stays_shared(framework):
    start = framework(draws).init()
    lanes = jax.vmap(lambda trips: framework(draws).apply(*start, trips)[0], out_axes=(None, 0, None))
    _, bits, last = jax.jit(lanes)(jnp.array([1, 3]))
    assert jax.random.bits(last) not in bits.ravel() and len(set(bits[1].tolist())) == 3


def test_lanes_of_different_length_cannot_write_shared_state(framework):
    model = framework(lambda m, trips: repeat(m, trips, lambda: m.add("n", 1)))
    with pytest.raises(ValueError, match=r"loop whose predicate is batched by vmap writes \S*\bn, which is shared"):
        jax.vmap(model.apply, (None, None, 0), (0, None))(*model.init(), jnp.array([1, 2]))


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (lambda m: repeat(m, 2, lambda: m.set("a", X[:2])), r"shape of \S*\ba from \(3,\) to \(2,\)"),
        (lambda m: repeat(m, 2, lambda: m.set("n", X[0])), r"dtype of \S*\bn from int32 to float32"),
        (lambda m: repeat(m, 2, lambda: m.set("a", (X, X))), r"pytree structure of \S*\ba from"),
        (lambda m: m.while_loop(lambda _: m.add("n", 1) or False, abs, 0), r"cond_fun changes \S*\bn,.*in body_fun"),
        (lambda m: m.while_loop(lambda _: False, lambda x: (m.key(), [x])[1], 0), "pytree structure of carry"),
    ],
)
def test_an_error_names_the_leaf_and_leaves_no_trace(framework, loop, message):
    def program(m, attempt):
        with pytest.raises((TypeError, ValueError), match=message) if attempt else contextlib.nullcontext():
            attempt and loop(m)
        return m.key()

    model = framework(program)
    start = model.init()
    assert_close(model.apply(*start, True), model.apply(*start, False), 0)


def once(cond_fun, body_fun, carry):
    return cond_fun(carry), body_fun(carry)


def test_haiku_init_is_as_if_the_body_ran_once_whatever_the_trips(leak_checker):
    def model(loop):
        def forward(trips):
            def body(carry):
                hk.set_state("trips", hk.get_state("trips", (), init=jnp.zeros) + 1)
                return carry[0] + 1, hk.dropout(hk.next_rng_key(), 0.5, hk.Linear(3)(carry[1]))

            loop(lambda carry: carry[0] + 0 * hk.Linear(1)(carry[1])[0] < trips, body, (0, X))
            return hk.Linear(3)(X)

        return hk.transform_with_state(forward)

    init = jax.jit(model(statefx.haiku.while_loop).init)
    start = model(once).init(KEY, 0)
    assert_close([init(KEY, 0), init(KEY, 3)], [start, start])
    assert model(statefx.haiku.while_loop).apply(*start, KEY, 3)[1]["~"]["trips"] == 3


def test_linen_init_is_as_if_the_body_ran_once_whatever_the_trips(leak_checker):
    def model(loop):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, trips):
                def body(m, carry):
                    return carry[0] + 1, nn.Dense(3)(carry[1]) * m.param("gain", nn.initializers.normal(), ())

                loop(lambda _, carry: carry[0] < trips, body, self, (0, X))
                return nn.Dense(3)(X) * self.param("last", nn.initializers.normal(), ())

        return Model()

    init = jax.jit(model(statefx.linen.while_loop).init)
    want = model(lambda _, body, m, carry: body(m, carry)).init(KEY, 0)
    assert_close([init(KEY, 0), init(KEY, 3)], [want, want])


class Noise(nn.Module):
    @nn.compact
    def __call__(self):
        return jax.random.bits(self.make_rng("fresh")), jax.random.bits(self.make_rng("same"))


@pytest.mark.parametrize("kind", [Noise, nn.jit(Noise), nn.remat(Noise)])
def test_linen_modules_made_before_the_loop_draw_fresh_keys(kind, leak_checker):
    class Model(nn.Module):
        def setup(self):
            self.noise = kind()

        def __call__(self):
            def body(_, carry):
                i, bits = carry
                return i + 1, bits.at[i].set(jnp.stack(self.noise()))

            init = 0, jnp.zeros((3, 2), jnp.uint32)
            _, bits = statefx.linen.while_loop(lambda _, c: c[0] < 3, body, self, init, split_rngs={"same": False})
            return bits, self.noise()[0]

    bits, after = jax.jit(lambda: Model().apply({}, rngs={"fresh": KEY, "same": KEY}))()
    assert len({*bits[:, 0].tolist(), int(after)}) == 4 and len(set(bits[:, 1].tolist())) == 1


def test_linen_filters_and_keys_match_nn_while_loop():
    def run(loop):
        class Model(nn.Module):
            @nn.compact
            def __call__(self):
                def body(m, _):
                    m.put_variable("a", "n", m.get_variable("a", "n") + m.get_variable("b", "n"))
                    return (
                        jax.random.key_data(m.make_rng("noise")),
                        m.is_mutable_collection("b"),
                        m.has_variable("c", "n"),
                    )

                init = jax.random.key_data(KEY), True, True
                return loop(lambda m, _: m.get_variable("a", "n") < 3, body, self, init, "a", "b", {"noise": True})

        return Model().apply({name: {"n": 1} for name in "abc"}, mutable=True, rngs={"noise": KEY})

    assert_close(run(statefx.linen.while_loop), run(nn.while_loop), 0)


def test_nnx_objects_in_the_carry():
    def body(carry):
        count, total, i = carry
        count[...] += 1
        return count, jax.tree.map(jnp.add, total, step), i + 1

    count, step = nnx.Variable(jnp.zeros(())), nnx.State({"w": nnx.Param(jnp.full((), 2.0))})
    same, total, _ = statefx.nnx.while_loop(lambda carry: carry[2] < 3, body, (count, step, 0))
    assert same is count and (count[...], total["w"][...], step["w"][...]) == (3, 8, 2)


def test_state_that_has_no_value_before_the_loop_is_refused():
    model = hk.transform_with_state(lambda: statefx.haiku.while_loop(abs, lambda x: hk.set_state("n", x) or x, 0))
    with pytest.raises(ValueError, match=r"~/n is first created in body_fun.*before the loop"):
        model.apply({}, {}, None)


def test_cond_fun_fires_once_on_the_first_carry_when_more_state_turns_out_to_change():
    seen = []

    def test(i):
        jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True)
        return i < 1

    def body(i):
        hk.set_state("a", hk.get_state("b"))
        hk.set_state("b", hk.get_state("b") + 1)
        return i + 1

    zero = jnp.zeros(())
    model = hk.transform_with_state(lambda: statefx.haiku.while_loop(test, body, 0))
    model.apply({}, {"~": {"a": zero, "b": zero}}, None)
    jax.effects_barrier()
    assert seen == [0, 1]


def test_a_write_to_a_carried_module_that_the_body_replaces_is_refused():
    count = nnx.Dict(n=nnx.Variable(jnp.int32(1)))

    def body(carry):
        i, live, _ = carry
        before = nnx.clone(live)
        live["n"][...] += 1
        return i + 1, live, before

    with pytest.raises(ValueError, match=r"changes the object at carry\[2\] and returns another"):
        statefx.nnx.while_loop(lambda carry: carry[0] < 3, body, (0, count, count))
    assert count["n"][...] == 1


def test_the_cores_loop_refuses_a_linen_key_that_every_trip_would_share():
    class Noisy(nn.Module):
        def __call__(self):
            return statefx.while_loop(lambda x: x < 3, lambda x: x + jax.random.uniform(self.make_rng("noise")), 0.0)

    with pytest.raises(ValueError, match=r"changes a random stream.*statefx\.linen"):
        Noisy().apply({}, rngs={"noise": KEY})
