"""Tuning has no outside effect, and its plan fits the step that has them."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import spec
from jax import lax
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

import statefx
from statefx._tune import stopwatch

tune = functools.partial(statefx.tune, progress=False)
reset = functools.partial(statefx.periodic_reset, every=1000, name="memory")


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr(stopwatch, "_SECONDS_EACH", 0.0)
    monkeypatch.setattr(stopwatch, "_ROUNDS", (2, 2))


@pytest.fixture
def fired():
    """A list for callbacks to add to, which must stay empty."""
    calls = []
    yield calls
    jax.effects_barrier()
    assert not calls


def read(fired, like=0.0):
    return io_callback(lambda: fired.append("read") or np.float32(like), spec())


def test_nothing_fires_at_any_depth_and_the_plan_fits(capsys):
    calls = []

    def loud(x):
        jax.debug.print("{}", x, ordered=True)
        jax.debug.callback(calls.append, x)
        return x

    watched = jax.custom_vjp(lambda x: x)
    watched.defvjp(lambda x: (loud(x), None), lambda _, g: (loud(g),))

    @jax.jit
    def step(i, x):
        x = reset(i, x)
        io_callback(calls.append, None, x, ordered=True)
        x = lax.scan(lambda x, _: (jax.jit(loud)(x), None), x, length=2)[0]
        x = statefx.while_loop(lambda x: loud(x).sum() < 3, lambda x: loud(x) + 1, jnp.ones(2)) + x
        return jax.grad(lambda x: statefx.when(i > 0, lambda x: jnp.sin(watched(x)), x, name="loud").sum())(x)

    arguments = 1, jnp.ones(2)
    plan = tune(step, *arguments)
    jax.effects_barrier()
    assert not calls and not capsys.readouterr().out
    with warnings.catch_warnings(action="error"):
        sites = statefx.explain(plan.apply(step), *arguments).sites
        plan.apply(step)(*arguments)
    jax.effects_barrier()
    assert calls and capsys.readouterr().out
    assert {site.key for site in sites} >= plan.entries.keys() >= {"memory"}
    assert any(entry.seconds for entry in plan.entries.values())


@pytest.mark.parametrize("jit", [jax.jit, nnx.jit], ids=["jax", "nnx"])
def test_static_arguments_results_and_devices(jit, fired):
    def step(scale, i, x, *, offset):
        each = lambda x: jax.debug.callback(fired.append, x) or x
        x = jax.shard_map(each, in_specs=jax.P("d"), out_specs=jax.P("d"))(reset(i, x))
        jax.debug.inspect_array_sharding(x, callback=fired.append)
        return x * scale + offset + read(fired)

    with jax.set_mesh(jax.make_mesh((4,), ("d",))):
        jitted = jit(step, static_argnames=("scale", "offset"))
        plan = tune(jitted, 2, 1, jax.device_put(jnp.ones(8), jax.P("d")), offset=3, memory_limit=1 << 30)
    assert plan.entries["memory"].seconds


@pytest.mark.parametrize(
    "use",
    [
        lambda get: lax.while_loop(lambda x: x < 1, lambda x: x + get(), 0.0),
        lambda get: statefx.while_loop(lambda _: get() < 1, lambda x: x + 1, 0.0),
        lambda get: jax.jit(lambda by: lax.while_loop(lambda x: x < 1, lambda x: x + by, 0.0))(get()),
        lambda get: lax.scan(lambda c, _: (get(), jax.pure_callback(np.log, spec(), c)), 1.0, length=2),
    ],
    ids=["body", "test", "before", "carried to a pure_callback"],
)
def test_a_result_that_could_hang_the_step_is_refused(use, fired):
    step = jax.jit(lambda i, x: (reset(i, x), use(lambda: read(fired, 1))))
    with pytest.raises(ValueError, match=r"io_callback at .*test_effects.py:\d+ reaches .* as an argument"):
        tune(step, 1, jnp.ones(2))


def test_a_loop_beside_a_result_is_no_obstacle(fired):
    inner = jax.jit(lambda i: (read(fired), lax.while_loop(lambda n: n < i, lambda n: n + 1, 0)))
    assert tune(jax.jit(lambda i, x: (inner(i), reset(i, x))), 1, jnp.ones(2)).entries["memory"].seconds


def test_lanes_that_a_result_steers_are_not_timed(fired):
    lanes = jax.vmap(lambda x: statefx.when(x > 0, jnp.sin, x, name="lanes"))
    with pytest.warns(UserWarning, match="cannot time lanes, where"):
        plan = tune(jax.jit(lambda x: lanes(x + read(fired))), jnp.ones(4))
    assert not plan.entries["lanes"].seconds


def test_an_effect_that_cannot_be_switched_off_is_refused(fired):
    write = buffer_callback(lambda *_: fired.append("write"), spec(2), has_side_effect=True)
    with pytest.raises(ValueError, match="effect of buffer_callback"):
        tune(jax.jit(lambda i, x: write(reset(i, x))), 1, jnp.ones(2))


def test_a_pure_callback_sees_only_real_values():
    seen = set()
    noted = lambda x: jax.pure_callback(lambda x: seen.add(float(x)) or x, spec(), x)
    assert tune(jax.jit(lambda i, x: noted(reset(i, x))), 1, 5.0).entries["memory"].seconds
    assert seen == {5}


def test_each_run_starts_from_the_refs_as_they_were():
    closed, given, seen = jax.new_ref(5.0), jax.new_ref(7.0), set()
    model = nnx.List([nnx.Variable(jnp.float32(9), ref=True)])

    @jax.jit
    def step(i, x, given, inside):
        refs = closed, given, *jax.tree.leaves(inside)
        total = jax.pure_callback(lambda x: seen.add(float(x)) or x, spec(), sum(ref[...] for ref in refs))
        for ref in refs:
            ref[...] += 1
        return total, reset(i, x)

    assert tune(step, 1, jnp.ones(2), given, model).entries["memory"].seconds
    assert seen == {21} and [ref[...] for ref in (closed, given, *jax.tree.leaves(model))] == [5, 7, 9]
