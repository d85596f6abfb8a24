import sys

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close
from jax import lax
from jax.extend.core import Primitive
from rewriting_helpers import FLAGS, W, X, heavy, products, sites, tree_where

import statefx


def reset(p, x):
    fresh = heavy(x)
    return tree_where(p, {"x": fresh, "seen": 2 * fresh, "t": 0}, {"x": x, "seen": x + 1, "t": 7})


def interleaved(p, x):
    fresh = heavy(x)
    first = jnp.where(p, fresh, x)
    return jnp.where(x[0] > 0, first, 0), jnp.where(p, fresh + 1, x)


def crossed(p, x):
    """Each predicate's second select needs the other's first, so they cannot both be one conditional."""
    q = x[0] > 0
    a, b = jnp.where(p, heavy(x), x), jnp.where(q, heavy(-x), x)
    return jnp.where(q, heavy(a), a), jnp.where(p, heavy(b), b)


def predicate_again(_, x):
    fresh = heavy(x)
    return jnp.where(x[0] > 0, fresh, x), jnp.where(~(x[0] > 0), x, fresh + 1)


def both_from_one_call(p, x):
    return jnp.where(p, *jax.jit(lambda x: (heavy(x), heavy(heavy(-x))))(x))


def shared_cheap_select(p, x):
    clipped = lambda y: jnp.where(x[0] > 0, y + y[0], y)
    return jnp.where(p, clipped(heavy(x)), clipped(x))


def with_keys(p, x):
    key = jax.random.fold_in(jax.random.key(0), (9 * x[0]).astype(int))
    return tree_where(p, (jax.random.split(key)[0], heavy(x)), (key, x))


# For each conditional, outermost first, the products in each of its branches.
CASES = {
    "where": (lambda p, x: jnp.where(p, heavy(x), x), [[0, 1]]),
    "select": (lambda p, x: lax.select(p, x, heavy(x)), [[1, 0]]),
    "select_n": (lambda p, x: lax.select_n(p + (x[0] > 0).astype(int), x, heavy(x), heavy(heavy(-x))), [[0, 1, 2]]),
    "a number as predicate": (lambda p, x: tree_where(1.0 * p, (h := heavy(x), -h), (x, x)), [[0, 1]]),
    "a predicate of one element": (lambda p, x: jnp.where(p.reshape(1), heavy(x), x), [[0, 1]]),
    "a tree": (reset, [[0, 1]]),
    "searchsorted": (lambda p, x: jnp.where(p, jnp.searchsorted(jnp.arange(9.0), heavy(x)), 0), [[0, 1]]),
    "keys": (with_keys, [[0, 1]]),
    "in a jitted helper": (lambda p, x: jax.jit(lambda p, a, b: jnp.where(p, a, b) + 1)(p, heavy(x), x), [[0, 1]]),
    "both sides from one call": (both_from_one_call, [[2, 1]]),
    "nested": (lambda p, x: jnp.where(p, jnp.where(x[0] > 0, heavy(x), heavy(-x)), x), [[0, 2], [1, 1]]),
    "one after another": (lambda p, x: jnp.where(p, heavy(y := jnp.where(p, heavy(x), x)), y), [[0, 1], [0, 1]]),
    "interleaved": (interleaved, [[0, 1]]),
    "crossed": (crossed, [[0, 1]] * 3),
    "the predicate computed again": (predicate_again, [[0, 1]]),
    "a cheap select on both sides": (shared_cheap_select, [[0, 1]]),
    "used elsewhere too": (lambda p, x: (jnp.where(p, h := heavy(x), x), h), []),
    "used by the predicate": (lambda p, x: jnp.where((h := heavy(x))[0] > 0, h, x), []),
    "used by both sides": (lambda p, x: jnp.where(p, (h := heavy(x)) + 1, h), []),
    "a predicate for each element": (lambda p, x: jnp.where(x > 0, heavy(x), x), []),
    "cheap": (lambda p, x: jnp.where(p, x + 1, x), []),
}


@pytest.mark.parametrize("case", CASES)
def test_a_conditional_holds_the_work_that_only_one_side_needs(case):
    fun, want = CASES[case]
    rewritten = statefx.rewrite(fun)
    found = [products(site) for site in sites(rewritten, FLAGS[0], X[0])]
    if case == "crossed":  # One predicate's selects stay together.
        assert sorted(found) == [[0, 1], [0, 1], [0, 2]]
    else:
        assert found == want
    assert_close(*jax.jit(lambda *args: (jax.vmap(rewritten)(*args), jax.vmap(fun)(*args)))(FLAGS, X))


def test_the_untaken_side_adds_nothing_to_a_gradient():
    fun = lambda w, x: jnp.where(x[0] > 0, heavy(jnp.sqrt(x[0]) * x, w), x).sum()
    gradient = lambda f, x: jax.jit(jax.grad(lambda w: jax.vmap(f, (None, 0))(w, x).sum()))(W)
    assert jnp.isnan(gradient(fun, X)).any()
    assert_close(gradient(statefx.rewrite(fun), X), gradient(fun, X[X[:, 0] > 0]), 1e-4)


def test_a_large_array_that_one_side_only_fills_or_updates_is_worth_a_conditional():
    big = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    for other in jnp.zeros_like, lambda x: x.at[3].set(1.0):
        assert len(sites(statefx.rewrite(lambda p, x, other=other: jnp.where(p, other(x), x)), FLAGS[0], big)) == 1


def test_effects_are_not_skipped_and_keep_their_order():
    seen = []

    def fun(p, x):
        def noted(x):
            jax.debug.callback(lambda: seen.append("inside"), ordered=True)
            return heavy(x)

        y = jnp.where(p, heavy(jax.jit(noted)(x)), x)
        jax.debug.callback(lambda _: seen.append("after"), y, ordered=True)
        jax.debug.callback(lambda: seen.append("last"), ordered=True)
        return y

    assert [products(site) for site in sites(statefx.rewrite(fun), FLAGS[1], X[0])] == [[0, 1]]
    statefx.rewrite(fun)(FLAGS[1], X[0])
    jax.effects_barrier()
    assert seen == ["inside", "after", "last"]


def test_an_unknown_primitive_is_not_skipped():
    unknown = Primitive("unknown")
    unknown.def_abstract_eval(lambda x: x)
    fun = lambda p, x: jnp.where(p, heavy(unknown.bind(heavy(heavy(x)))), x)
    assert [products(site) for site in sites(statefx.rewrite(fun), FLAGS[0], X[0])] == [[0, 1]]


def test_draws_that_depend_on_the_batch_stay_in_the_batch():
    fun = lambda p, key: jnp.where(p, heavy(jax.random.normal(key, X[0].shape)), 0)
    keys = jax.random.split(jax.random.key(0, impl="rbg"), len(FLAGS))
    (site,) = sites(statefx.rewrite(fun), FLAGS[0], keys[0])
    assert "random_bits" not in str(site)


def chain(length, work):
    def fun(p, x):
        for i in range(length):
            x = jnp.where(x[0] > i, work(x), x)
        return x

    return fun


def test_cheap_selects_are_left_exactly_as_they_were():
    fun = chain(50, jnp.negative)
    (call,) = jax.make_jaxpr(statefx.rewrite(fun))(FLAGS[0], X[0]).eqns
    assert str(call.params["jaxpr"]) == str(jax.make_jaxpr(fun)(FLAGS[0], X[0]))


def tower(length):
    """Each select lies within one side of the next, and all read one value."""

    def fun(p, x):
        y = heavy(x)
        for i in range(length):
            y = jnp.where(x[0] > i, y + x, x)
        return y

    return fun


@pytest.mark.parametrize("make", [lambda n: chain(n, jnp.negative), lambda n: chain(n, heavy), tower])
def test_rewriting_takes_linear_time(make):
    def calls(length):
        count = 0

        def note(*_):
            nonlocal count
            count += 1

        sys.setprofile(note)
        try:
            jax.make_jaxpr(statefx.rewrite(make(length)))(FLAGS[0], X[0])
        finally:
            sys.setprofile(None)
        return count

    calls(2)
    assert calls(40) < 4.4 * calls(10)
