"""On an H100, state that is read and then conditionally written is never copied."""

import functools

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from cards import BF16, count, has_graphs, needs_compiler, spec
from flax import nnx
from jax import lax

import statefx
import statefx.haiku
import statefx.linen
import statefx.nnx
from statefx.testing import assert_in_place, assert_skips_work

pytestmark = needs_compiler
donating = functools.partial(jax.jit, donate_argnums=0)
SHAPE = 65536, 512  # 128 MiB.

READS = {
    "slice": lambda memory, i: lax.dynamic_slice_in_dim(memory, i, 64),
    "fixed slice": lambda memory, i: memory[:64],
    "row": lambda memory, i: memory[i][None],
    "index array": lambda memory, i: memory[(i + 7 * jnp.arange(64)) % len(memory)],
    "jitted": jax.jit(lambda memory, i: lax.dynamic_slice_in_dim(memory, i, 64) + 1),
    "take": lambda memory, i: jnp.take(memory, i * jnp.arange(64), axis=0),
}
WRITES = {
    "reset": lambda fires, memory: statefx.reset_if(fires, memory),
    "write": lambda fires, memory: statefx.when(fires, lambda m: m.at[3].set(1), memory),
    "decay": lambda fires, memory: statefx.when(fires, lambda m: m / 2, memory, rate=0.01),
}


def assert_never_copied(step, *args):
    counts = count(step, *args)
    assert counts.temp < 16 and (counts.waits == 0 or not has_graphs)
    assert_in_place(step, *args)


@pytest.mark.parametrize("around", ["alone", "scan"])
@pytest.mark.parametrize(
    "use", [lambda rows, w: jnp.tanh(rows @ w).sum(), lambda rows, w: 2 * rows], ids=["dot", "cheap"]
)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("read", READS)
def test_read_then_write(read, write, use, around):
    def one(w, memory, i):
        rows = READS[read](memory, i)
        return WRITES[write](i % 1000 == 0, memory), use(rows, w)

    def step(memory, i, w):
        return (
            one(w, memory, i) if around == "alone" else lax.scan(functools.partial(one, w), memory, i + jnp.arange(4))
        )

    assert_never_copied(donating(step), spec(SHAPE), spec((), "int32"), spec((512, 512)))


def test_the_check_fails_for_lax_cond():
    def step(memory, i, w):
        out = jnp.tanh(READS["slice"](memory, i) @ w).sum()
        return lax.cond(i % 1000 == 0, jnp.zeros_like, lambda m: m, memory), out

    args = spec(SHAPE), spec((), "int32"), spec((512, 512))
    assert count(donating(step), *args).temp >= 128
    with pytest.raises(AssertionError, match=r"memory f32.*on every step"):
        assert_in_place(donating(step), *args)


def in_haiku(i, w):
    rows = READS["index array"](hk.get_state("memory", SHAPE, init=jnp.zeros), i)
    statefx.haiku.when(i % 1000 == 0, lambda: hk.set_state("memory", jnp.zeros(SHAPE)))
    return rows @ w


class InLinen(nn.Module):
    @nn.compact
    def __call__(self, i, w):
        memory = self.variable("state", "memory", jnp.zeros, SHAPE)
        rows = READS["slice"](memory.value, i)
        statefx.linen.when(i % 1000 == 0, lambda module: module.put_variable("state", "memory", jnp.zeros(SHAPE)), self)
        return rows @ w


def in_nnx(state, i, w):
    memory = nnx.Variable(state["memory"])
    rows = READS["row"](memory[...], i)
    statefx.nnx.when(i % 1000 == 0, lambda: memory.set_value(jnp.zeros(SHAPE)))
    return {"memory": memory.get_value()}, rows @ w


@pytest.mark.parametrize(
    ("scope", "step"),
    [
        ("~", lambda state, i, w: hk.transform_with_state(in_haiku).apply({}, state, None, i, w)[::-1]),
        ("state", lambda state, i, w: InLinen().apply(state, i, w, mutable="state")[::-1]),
        (None, in_nnx),
    ],
    ids=["haiku", "linen", "nnx"],
)
def test_read_then_reset_in_each_framework(scope, step):
    state = {"memory": spec(SHAPE)}
    assert_never_copied(donating(step), {scope: state} if scope else state, spec((), "int32"), spec((512, 512)))


@pytest.mark.parametrize("strategy", ["auto", "select", "gather", "loop"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_write_to_part_of_a_lanes_buffer(strategy, axis):
    def lane(cache, live, at, x, w):
        return statefx.when(live, lambda cache: cache.at[1, at].set(x @ w), cache, strategy=strategy)

    shape = [4, 1024, 256]
    shape.insert(axis, 48)
    args = spec(shape, BF16), spec((48,), bool), spec((48,), "int32"), spec((48, 256), BF16), spec((256, 256), BF16)
    step = donating(jax.vmap(lane, (axis, 0, 0, 0, None), axis))
    assert count(step, *args).temp < 2
    assert_in_place(step, *args)


@pytest.mark.parametrize(("shape", "axis"), [((64, 1024, 512), 0), ((6, 32, 512, 256), 1), ((20000, 1024), 0)])
def test_a_reset_of_rows_writes_only_those(shape, axis):
    step = donating(lambda cache, done: statefx.reset_if(done, cache, axis=axis))
    args = spec(shape, BF16), spec((shape[axis],), bool)
    counts = count(step, *args)
    assert counts.temp < 2 and counts.loops == 0 and (counts.waits == 0 or not has_graphs)
    assert_in_place(step, *args)
    assert_skips_work(step, *args)


def by_head(q, k):
    return jnp.einsum("ht,htd->hd", jax.nn.softmax(jnp.einsum("hd,htd->ht", q, k)), k)


def grouped(q, k):
    return jnp.einsum("hgt,thd->hgd", jax.nn.softmax(jnp.einsum("hgd,thd->hgt", q, k)), k)


@pytest.mark.parametrize("appends", [False, True])
@pytest.mark.parametrize(
    ("attend", "query", "cache"),
    [
        (by_head, (16, 128), (16, 4096, 128)),
        (grouped, (8, 4, 128), (8192, 8, 128)),
        (lambda q, k: jax.nn.dot_product_attention(q, k, k), (1, 16, 128), (4096, 16, 128)),
    ],
    ids=["by head", "grouped", "jax.nn"],
)
def test_idle_slots_read_no_cache_and_live_ones_copy_none(attend, query, cache, appends):
    def slot(cache, live, q):
        def decode(cache, q):
            cache = cache.at[0, 1].set(q.reshape(-1, 128)[0]) if appends else cache
            return cache, attend(q, cache)

        return statefx.when(live, decode, cache, q)

    step, args = donating(jax.vmap(slot)), (spec((64, *cache), BF16), spec((64,), bool), spec((64, *query), BF16))
    report = statefx.explain(step, *args)
    plain = count(jax.vmap(attend), args[2], args[0])
    assert report.sites[0].lowering == "gather" and not report.copies
    assert report.temp_bytes <= max(plain.temp, 8) * 2**20 + 2**20  # One slot's cache is 16 MiB.
    assert not report.waits or not has_graphs
