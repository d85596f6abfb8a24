import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close
from jax import lax
from rewriting_helpers import sites

import statefx

eqxi = pytest.importorskip("equinox.internal")

STARTS = jnp.array([0.5, 3.0, 40.0, 4000.0])


def halvings(x, kind="checkpointed"):
    def body(carry):
        count, x, trail = carry
        return count + 1, x / 2, trail.at[count].set(x)

    init = 0, x, jnp.zeros(8)
    return eqxi.while_loop(lambda c: c[1] > 1, body, init, max_steps=8, buffers=lambda c: c[2], kind=kind)


@pytest.mark.parametrize("kind", ["checkpointed", "lax"])
def test_each_lane_ends_by_itself(kind):
    fun = lambda x: halvings(x, kind)
    (loop,) = sites(jax.vmap(statefx.rewrite(fun)), STARTS)
    assert loop.params["lanes"]
    assert_close(jax.vmap(statefx.rewrite(fun))(STARTS), jax.jit(jax.vmap(fun))(STARTS))
    assert [(each.kind, each.lanes) for each in statefx.explain(jax.vmap(fun), STARTS).skippable] == [("while", 4)]


def test_its_reverse_mode_works_inside_and_outside():
    loss = lambda x: halvings(x)[1]
    want = jnp.array([1, 2.0**-2, 2.0**-6, 2.0**-8])
    assert_close(jax.vmap(statefx.rewrite(jax.grad(loss)))(STARTS), want)
    assert_close(jax.jit(jax.grad(lambda x: jax.vmap(statefx.rewrite(loss))(x).sum()))(STARTS), want)


def test_a_finished_lane_of_a_loop_that_stays_tied_writes_nothing():
    def fun(x):
        def body(carry):
            count, x, trail = carry
            eqxi.nonbatchable(jnp.zeros(()))
            write = lambda: (jax.debug.callback(lambda: None), trail.at[count].set(x))[1]
            return count + 1, x / 2, lax.cond(x > 0, write, lambda: trail)

        init = 0, x, jnp.zeros(8)
        return eqxi.while_loop(lambda c: c[1] > 1, body, init, max_steps=8, buffers=lambda c: c[2], kind="lax")

    assert [bool(site.params["lanes"]) for site in sites(jax.vmap(statefx.rewrite(fun)), STARTS)] == [True, False]
    assert_close(jax.vmap(statefx.rewrite(fun))(STARTS), jax.jit(jax.vmap(halvings))(STARTS))
