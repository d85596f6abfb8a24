"""What conditionals, experts and optimizers cost an H100 in waits for the host and in temporary memory."""

import functools
import json
import os
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from cards import BF16, MIB, count, has_graphs, like, mesh, needs_compiler, spec
from helpers import python
from jax import lax
from jax._src import config

import statefx
import statefx.optax
import statefx.testing

pytestmark = needs_compiler
with_graphs = pytest.mark.skipif(not has_graphs, reason="this XLA makes no graphs for an absent device")


def mlp(w, x):
    return jax.nn.gelu(x @ w[0]) @ w[1]


def gradient(fun):
    return jax.grad(lambda *args: (fun(*args).astype("float32") ** 2).mean(), (0, 1))


def tokens(count, width):
    weights = spec((width, 4 * width), BF16), spec((4 * width, width), BF16)
    return weights, spec((count, width), BF16), spec((count,), bool)


def skipping(fun=mlp, **hint):
    return jax.vmap(lambda w, x, live: statefx.when(live, lambda x: x + fun(w, x), x, **hint), (None, 0, 0))


@with_graphs
@pytest.mark.parametrize("hint", [{}, {"rate": 0.1}], ids=["no hint", "rate"])
@pytest.mark.parametrize("transform", [lambda fun: fun, gradient], ids=["forward", "gradient"])
def test_tokens_are_skipped_with_no_wait_and_no_more_memory(transform, hint):
    step, args = transform(skipping(**hint)), tokens(24576, 3072)
    counts = count(step, *args)
    where = count(transform(lambda w, x, live: jnp.where(live[:, None], x + mlp(w, x), x)), *args)
    assert (counts.waits, counts.loops) == (0, 0) and counts.temp <= where.temp
    statefx.testing.assert_skips_work(step, *args)


def repeated(w, x):
    return lax.fori_loop(0, 4, lambda _, x: mlp(w, x), x)


@pytest.mark.parametrize("fun", [mlp, repeated])
def test_a_small_site_has_no_wait(fun):
    w, x, live = tokens(64, 128)
    alone = lambda w, x, live: statefx.when(live[0], lambda x: fun(w, x), x)
    for step in skipping(fun), alone:
        counts = count(step, w, x, live)
        assert counts.loops == 0 and (counts.waits == 0 or not has_graphs)


def test_passes_that_wait_are_long():
    (site,) = (report := statefx.explain(skipping(repeated, rate=0.1), *tokens(32768, 2048))).sites
    fetched = max(copy.bytes for copy in report.copies if copy.how == "fetch") // (2 * 2048)
    assert site.lowering == "gather" and site.flops * fetched / site.lanes / 600e12 >= 20 * 10e-6


def with_capacity(w, x, route):
    experts, flat = len(w[0]), route.ravel()
    place = (jax.nn.one_hot(flat, experts, dtype="int32").cumsum(0) - 1)[jnp.arange(flat.size), flat]
    slots = jnp.zeros((experts, 2 * flat.size // experts, x.shape[1]), x.dtype)
    out = jax.vmap(mlp)(w, slots.at[flat, place].set(jnp.repeat(x, route.shape[1], 0), mode="drop"))
    return out.at[flat, place].get(mode="fill", fill_value=0).reshape(*route.shape, -1).sum(1)


def dispatched(w, x, route, **options):
    token = lambda x, route: jax.vmap(lambda e: statefx.dispatch(e, mlp, w, x, **options))(route).sum(0)
    return jax.vmap(token)(x, route)


@pytest.mark.parametrize("transform", [lambda fun: fun, gradient], ids=["forward", "gradient"])
@pytest.mark.parametrize(("experts", "count_", "top", "hidden"), [(32, 8192, 4, 1024), (8, 4096, 2, 4096)])
def test_experts_have_no_loop_of_unknown_length(experts, count_, top, hidden, transform):
    weights = spec((experts, 1024, hidden), BF16), spec((experts, hidden, 1024), BF16)
    args = weights, spec((count_, 1024), BF16), spec((count_, top), "int32")
    ours, theirs = count(transform(dispatched), *args), count(transform(with_capacity), *args)
    assert ours.loops == 0 and (ours.waits == 0 or not has_graphs) and ours.temp <= theirs.temp
    statefx.testing.assert_skips_work(transform(dispatched), *args)


@pytest.mark.parametrize(
    "inner",
    [optax.adam(1e-3), optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3)), optax.sgd(0.1)],
    ids=["adam", "clipped", "sgd"],
)
@pytest.mark.parametrize(
    "wrap",
    [
        statefx.optax.skip_spikes,
        lambda inner: statefx.optax.multi_steps(inner, 4),
        lambda inner: statefx.optax.multi_steps(statefx.optax.skip_spikes(inner), 4),
    ],
    ids=["skip_spikes", "multi_steps", "both"],
)
def test_an_optimizer_wrapper_stores_no_tree_of_updates(wrap, inner):
    params = [spec((2048, 2048))] * 6 + [spec((2048,))] * 2

    def temp(optimizer):
        def step(both, grads):
            updates, state = optimizer.update(grads, both[1], both[0])
            return optax.apply_updates(both[0], updates), state

        return count(
            jax.jit(step, donate_argnums=0), (params, like(jax.eval_shape(optimizer.init, params))), params
        ).temp

    assert temp(wrap(inner)) <= temp(inner) + 96 / 8


def test_prices_know_the_rate_of_each_dtype():
    def estimate(dtype):
        step = jax.vmap(lambda w, x, live: statefx.when(live, lambda x: x @ w, x), (None, 0, 0))
        reason = (
            statefx.explain(step, spec((8192, 8192), dtype), spec((8192, 8192), dtype), spec((8192,), bool))
            .sites[0]
            .reason
        )
        return float(reason.split("select ")[1].split()[0])

    assert 1.8 < estimate("float32") / estimate(BF16) < 2.2


def waiting(x, w, n):
    x = lax.cond(n > 0, lambda: lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ w), x), lambda: x)
    return lax.while_loop(lambda x: x[0, 0] > 0, lambda x: jnp.tanh(jnp.tanh(jnp.tanh(x @ w) @ w) @ w) @ w @ w, x)


def test_explain_reports_each_wait_with_its_line():
    with config.traceback_in_locations_limit(10):
        report = statefx.explain(waiting, spec((512, 512)), spec((512, 512)), spec((), "int32"))
    first = waiting.__code__.co_firstlineno
    lines = f"{__file__}:{first + 1}", f"{__file__}:{first + 2}"
    assert [(wait.source, wait.kind) for wait in report.waits] == list(zip(lines, ["conditional", "loop"]))
    assert "The host waits for the GPU" in str(report) and json.dumps(report.to_dict())


@with_graphs
def test_the_remedy_for_a_loop_removes_its_waits():
    report = statefx.explain(waiting, spec((512, 512)), spec((512, 512)), spec((), "int32"))
    code = (
        "import cards, statefx, test_waits_and_memory as t; x = cards.spec((512, 512));"
        "print(statefx.explain(t.waiting, x, x, cards.spec((), 'int32')).waits)"
    )
    env = {"XLA_FLAGS": report.waits[1].remedy.split("XLA_FLAGS=")[1].rstrip("."), "JAX_PLATFORMS": "cpu"}
    assert python("-c", code, env=env | {"PYTHONPATH": os.pathsep.join(sys.path)}).stdout == "[]\n"


def test_explain_reports_a_stored_tree_of_updates():
    def step(params, grads, cond):
        updates = cond(grads[0][0, 0] > 0, lambda: [g @ g for g in grads], lambda: [g / 2 for g in grads])
        return optax.apply_updates(params, updates)

    params = [spec((1024, 1024))] * 4
    with config.traceback_in_locations_limit(10):
        report = statefx.explain(jax.jit(functools.partial(step, cond=lax.cond), donate_argnums=0), params, params)
    (found,) = report.temporaries
    assert found.bytes // MIB == 16 and found.source == f"{__file__}:{step.__code__.co_firstlineno + 1}"


@pytest.mark.parametrize("kind", ["A100", "H200", "B200"])
def test_other_cards_compile(kind):
    step = jax.jit(lambda memory, i: (memory[i] * 2, statefx.periodic_reset(i, memory, every=100)), donate_argnums=0)
    cards = mesh(kind, data=2)
    assert kind in cards.devices[0].device_kind
    statefx.testing.assert_in_place(step, spec((4096, 4096), "float32", None, "data", on=cards), 3)
