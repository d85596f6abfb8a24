"""Copies that are not called `copy`, and moves that are no cause for alarm."""

import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import spec
from jax import lax

import statefx
from statefx.testing import assert_in_place, assert_skips_work

CACHES = spec(8, 128, 512)
WRITE_ARGS = CACHES, jax.ShapeDtypeStruct((8,), bool), jax.ShapeDtypeStruct((8,), jnp.int32), spec(8, 512)
WEIGHTS = spec(512, 512)


def donating(step, argnums=0):
    return jax.jit(step, donate_argnums=argnums)


def waste(step, *args):
    return {(copy.path, copy.how) for copy in statefx.explain(step, *args).copies if copy.is_waste}


def in_chunks(caches, taken, at, rows):
    """Writes a row to each taken lane by fetching the lanes two at a time."""
    order = jnp.argsort(~taken)

    def chunk(i, caches):
        lanes = lax.dynamic_slice_in_dim(order, 2 * i, 2)
        return caches.at[lanes].set(jax.vmap(lambda c, i, row: c.at[i].set(row))(caches[lanes], at[lanes], rows[lanes]))

    return lax.fori_loop(0, taken.sum() // 2, chunk, caches)


def test_lanes_that_are_fetched_and_put_back_fail_both_assertions():
    def step(caches, taken, at, rows):
        rows = jax.vmap(lambda p, row: statefx.cond(p, jnp.sin, jnp.cos, row, strategy="cond"))(taken, rows)
        return lax.cond(taken.any(), in_chunks, lambda caches, *_: caches, caches, taken, at, rows)

    for check in assert_in_place, assert_skips_work:
        with pytest.raises(AssertionError, match=r"caches f32\[.*128,512\], \d+ KiB, taken out, written to in part"):
            check(donating(step), *WRITE_ARGS)


def test_a_guarded_write_is_in_place_as_it_is_by_hand():
    step = donating(jax.vmap(lambda c, p, i, row: statefx.when(p, lambda c: c.at[i].set(row), c, strategy="gather")))
    assert statefx.explain(step, *WRITE_ARGS).copies == []
    assert_in_place(donating(jax.vmap(lambda c, p, i, row: c.at[i].set(jnp.where(p, row, c[i])))), *WRITE_ARGS)


@pytest.mark.parametrize(
    ("step", "how"),
    [
        (lambda m, i: jnp.where(jnp.arange(512)[None, None] == i, 0, m), "select"),
        (lambda m, i: m[jnp.arange(8) ^ i], "gather"),
        (lambda m, i: jnp.concatenate([m[1:], jnp.full_like(m[:1], i)]), "slice"),
        (lambda m, i: m.at[i].set(m[i].at[i].set(1)), "round trip"),
    ],
    ids=["mask of columns", "permutation", "queue", "write to a slice"],
)
def test_state_that_passes_through_a_move_is_copied(step, how):
    assert ("m", how) in waste(donating(step), CACHES, 1)


def test_the_lanes_that_statefx_fetches_are_listed_and_raise_no_alarm():
    def lane(cache, p, at, row):
        return cache, statefx.cond(p, lambda: cache @ cache[:64].T, lambda: jnp.zeros((128, 64)), strategy="cond")

    step = donating(jax.vmap(lane))
    args = spec(64, 128, 512), jax.ShapeDtypeStruct((64,), bool), spec(64), spec(64, 512)
    copies = statefx.explain(step, *args).copies
    assert copies and {(copy.path, copy.how, copy.every_step) for copy in copies} == {("cache", "fetch", False)}
    assert_in_place(step, *args)


def sync(cond, target, online, p):
    return cond(p, lambda: online, lambda: target)


@pytest.mark.parametrize("cond", [functools.partial(statefx.cond, rate=0.01), lax.cond])
def test_a_rare_sync_of_a_target_network_is_in_place(cond):
    def train(target, online, p):
        online = 0.9 * online + 1
        return sync(cond, target, online, p), online

    only_read = donating(functools.partial(sync, cond))
    (copy,) = statefx.explain(only_read, WEIGHTS, WEIGHTS, True).copies
    assert (copy.path, copy.every_step) == ("online", False)
    assert_in_place(only_read, WEIGHTS, WEIGHTS, True)
    assert_in_place(donating(train, (0, 1)), WEIGHTS, WEIGHTS, True)
    undonated = statefx.explain(functools.partial(sync, cond), WEIGHTS, WEIGHTS, True).undonated
    assert [state.path for state in undonated] == ["target"]


def test_an_argument_that_is_only_read_may_be_copied():
    step = jax.jit(lambda table, i, x: table.at[i].set(0) @ x)
    assert [copy.every_step for copy in statefx.explain(step, WEIGHTS, 1, spec(512, 8)).copies] == [True]
    assert_in_place(step, WEIGHTS, 1, spec(512, 8))


def test_training_with_lookups_transposes_and_scanned_layers_is_in_place():
    def loss(params, tokens):
        layer = lambda x, w: (jnp.tanh(x @ w.T), None)
        return (lax.scan(layer, params["table"][tokens], params["layers"])[0] @ params["table"].T).sum()

    def step(params, tokens):
        return jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, tokens))

    assert_in_place(donating(step), {"table": WEIGHTS, "layers": spec(2, 512, 512)}, jnp.zeros(1024, int))
