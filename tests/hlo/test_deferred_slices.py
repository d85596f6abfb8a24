"""A layer that is skipped does not slice its weights."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, normal, python_if
from jax import lax

import statefx

LAYERS, WIDTH = 4, 72
WEIGHTS = {"w": normal(0, LAYERS, WIDTH, WIDTH) / 9, "v": normal(1, LAYERS, WIDTH, WIDTH) / 9}
X = normal(2, 3, WIDTH)
skipping = functools.partial(statefx.cond, strategy="cond")


def block(cond, runs, layer, x):
    return cond(runs, lambda: jnp.tanh(x @ layer["w"]) @ layer["v"], lambda: x)


def unrolled(cond, weights, x, runs):
    for i in range(LAYERS):
        x = block(cond, runs[i], jax.tree.map(lambda w, i=i: w[i], weights), x)
    return x


def scanned(weights, x, runs, wrap=lambda f: f, **options):
    step = wrap(functools.partial(block, skipping))
    return lax.scan(lambda x, at: (step(*at, x), None), x, (runs, weights), **options)[0]


def indexed(weights, x, runs):
    layer = lambda i: jax.tree.map(lambda w: w[i], weights)
    return lax.fori_loop(0, LAYERS, lambda i, x: block(skipping, runs[i], layer(i), x), x)


def slices_outside_branches(fun, *args):
    """Counts, in the compiled text, the instructions outside every branch whose result is one layer's matrix."""
    text = jax.jit(lambda *args: fun(*args)).lower(*args).compile().as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) \(.*?\{$(.*?)^\}", text, re.MULTILINE | re.DOTALL))
    outside = re.findall(r"ENTRY (%\S+)", text) + re.findall(r"body=(%[\w.\-]+)", text)
    pattern = rf"= f32\[(?:[12],)?{WIDTH},{WIDTH}\]\S* (?:fusion|dynamic-slice|slice|copy)\("
    return sum(len(re.findall(pattern, bodies[name])) for name in outside)


def gradient(fun):
    return jax.grad(lambda weights, x, runs: (fun(weights, x, runs) ** 2).sum(), 1)


@pytest.mark.parametrize(
    ("form", "transform"),
    [
        (scanned, None),
        (scanned, gradient),
        (functools.partial(scanned, wrap=jax.jit), None),
        (functools.partial(scanned, wrap=jax.checkpoint), gradient),
        (functools.partial(scanned, unroll=2), None),
        (indexed, None),
        (functools.partial(unrolled, skipping), None),
    ],
    ids=["scan", "gradient", "jit", "checkpoint", "unroll", "fori_loop", "python loop"],
)
def test_only_a_layer_that_runs_is_sliced(form, transform):
    transform = transform or (lambda fun: fun)
    runs = [True, False, False, True]
    args = WEIGHTS, X, jnp.array(runs)
    assert slices_outside_branches(transform(form), *args) == 0
    want = transform(functools.partial(unrolled, python_if))(WEIGHTS, X, runs)
    assert_close(jax.jit(transform(form))(*args), want, 1e-4)


def test_a_layer_that_no_lane_runs_is_not_sliced():
    batched = jax.vmap(scanned, (None, 0, 0))
    runs = [[True, False, False, True], [True, True, False, False], [False] * 4]
    assert slices_outside_branches(batched, WEIGHTS, X, jnp.array(runs)) == 0
    want = jnp.stack([unrolled(python_if, WEIGHTS, x, own) for x, own in zip(X, runs)])
    assert_close(jax.jit(batched)(WEIGHTS, X, jnp.array(runs)), want, 1e-4)


def test_one_variable_turns_the_edits_off(monkeypatch):
    args = WEIGHTS, X, jnp.ones(LAYERS, bool)
    monkeypatch.setenv("STATEFX_EDIT_HLO", "0")
    assert slices_outside_branches(scanned, *args) == 2

    def read_then_reset(memory, i):
        row = memory[i]
        return statefx.reset_if(i == 0, memory, strategy="cond"), row

    lowered = lambda: jax.jit(lambda *args: read_then_reset(*args)).lower(jnp.ones((256, 256)), 1).as_text()
    assert "stablehlo.reduce" not in lowered()
    monkeypatch.setenv("STATEFX_EDIT_HLO", "1")
    assert "stablehlo.reduce" in lowered()
    monkeypatch.setenv("STATEFX_EDIT_HLO", "off")
    with pytest.raises(ValueError, match="STATEFX_EDIT_HLO is 'off'"):
        lowered()


def test_a_function_that_others_call_keeps_its_meaning():
    shared = jax.jit(functools.partial(block, skipping))

    def fun(weights, x, runs):
        summed = jax.tree.map(lambda w: w.sum(0), weights)
        return shared(runs[0], summed, scanned(weights, x, runs, wrap=lambda _: shared))

    runs = [True, False, True, False]
    want = block(python_if, True, jax.tree.map(lambda w: w.sum(0), WEIGHTS), unrolled(python_if, WEIGHTS, X, runs))
    assert_close(jax.jit(fun)(WEIGHTS, X, jnp.array(runs)), want, 1e-4)


def test_a_slice_of_data_that_is_overwritten_stays_where_it_is():
    def fun(stack, x, runs):
        def step(i, carry):
            stack, x = carry
            old = stack[i]
            return stack.at[i].set(1), skipping(runs[i], lambda: x @ old, lambda: x)

        return lax.fori_loop(0, LAYERS, step, (stack, x))

    text = jax.jit(fun).lower(WEIGHTS["w"], X, jnp.ones(LAYERS, bool)).as_text()
    assert text.index(f"sizes = [1, {WIDTH}, {WIDTH}]") < text.index("stablehlo.case")


def test_a_lowering_that_fails_leaves_nothing_for_the_next():
    unlowerable = jax.extend.core.Primitive("unlowerable")
    unlowerable.def_abstract_eval(lambda x: x)
    args = WEIGHTS, X, jnp.ones(LAYERS, bool)
    with pytest.raises(NotImplementedError):
        jax.jit(lambda *args: unlowerable.bind(scanned(*args))).lower(*args)
    assert slices_outside_branches(scanned, *args) == 0


def test_slices_still_move_if_pricing_lowers_something_on_the_way():
    def step(x, at):
        runs, layer = at
        solve = lambda: lax.linalg.triangular_solve(layer["w"], x, unit_diagonal=True) @ layer["v"]
        return skipping(runs, solve, lambda: x), None

    fun = lambda weights, x, runs: lax.scan(step, x, (runs, weights))[0]
    assert slices_outside_branches(fun, WEIGHTS, X, jnp.ones(LAYERS, bool)) == 0


def test_a_conditional_of_the_users_own_is_left_as_it_is():
    def fun(weights, x, runs, first):
        plain = lax.scan(lambda x, at: (block(lax.cond, *at, x), None), x, (runs, weights))[0]
        return first(runs[0], lambda: plain @ weights["w"].sum(0), lambda: plain)

    args = WEIGHTS, X, jnp.ones(LAYERS, bool)
    alone = slices_outside_branches(functools.partial(fun, first=lax.cond), *args)
    assert slices_outside_branches(functools.partial(fun, first=skipping), *args) == alone >= 2
