"""State that is written in part must be donated, whatever the form of the write."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import spec
from jax import lax

import statefx
from statefx.testing import assert_in_place

BANK = spec(4, 256, 256)


def add(bank, i):
    return bank.at[i, 0].add(1)


def through_a_ref(bank, i):
    ref = jax.new_ref(bank)
    ref[i, 0] += 1
    return jax.freeze(ref)


def counted(loop):
    return lambda bank, i: loop(lambda c: c[0] < i, lambda c: (c[0] + 1, add(c[1], c[0])), (0, bank))[1]


def on_devices(bank, i):
    mesh = jax.sharding.Mesh(jax.devices(), "d")
    return jax.shard_map(add, mesh=mesh, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"))(bank, i)


WRITES = {
    "add": add,
    "max": lambda bank, i: bank.at[i, 0].max(1),
    "apply": lambda bank, i: bank.at[i, 0].apply(jnp.sin),
    "then a reset": lambda bank, i: statefx.periodic_reset(i, add(bank, i), every=500),
    "when": lambda bank, i: statefx.when(i > 0, lambda bank: add(bank, i), bank),
    "every branch": lambda bank, i: lax.cond(i > 0, lambda: add(bank, i), lambda: add(bank, 0)),
    "lax loop": counted(lax.while_loop),
    "loop": counted(statefx.while_loop),
    "loop with one carry": lambda bank, i: lax.while_loop(lambda b: b[0, 0, 0] < i, lambda b: add(b, 0), bank),
    "scan": lambda bank, i: statefx.scan(lambda bank, j: (add(bank, j), None), bank, i + jnp.arange(3))[0],
    "scanned layers": lambda bank, i: lax.map(lambda layer: add(layer, i), bank),
    "stacked layers": lambda bank, i: jnp.stack([add(layer, i) for layer in bank]),
    "vmap": lambda bank, i: jax.vmap(lambda b: statefx.when(b[0, 0] > 0, lambda b: add(b, i), b), 1, 1)(bank),
    "batched loop": lambda bank, i: jax.vmap(counted(statefx.while_loop))(bank, i + jnp.arange(4)),
    "queue": lambda bank, i: jnp.concatenate([bank[1:], jnp.full_like(bank[:1], i)]),
    "roll": lambda bank, i: jnp.roll(bank, 1, 1).at[:, 0].set(1.0 * i),
    "other dtype": lambda bank, i: add(bank.astype(jnp.float16), i).astype(bank.dtype),
    "no gradient": lambda bank, i: lax.stop_gradient(lax.dynamic_update_slice(bank, jnp.ones((1, 1, 1)), (i, i, i))),
    "checkpoint": jax.checkpoint(add),
    "ref": through_a_ref,
    "shard_map": on_devices,
}


@pytest.mark.parametrize("write", WRITES)
def test_state_that_is_written_in_part_must_be_donated(write):
    with pytest.raises(AssertionError, match=r"bank f\w*32\["):
        assert_in_place(jax.jit(lambda bank, i: WRITES[write](bank, i)), BANK, 1)


def test_an_nnx_variable_is_named():
    class Memory(nnx.Module):
        def __init__(self):
            self.bank = nnx.Variable(jnp.zeros(BANK.shape))

    def step(model, i):
        statefx.nnx.when(i > 0, lambda: model.bank.set_value(add(model.bank[...], i)))

    with pytest.raises(AssertionError, match=r"(?s)not donated.*model.bank"):
        assert_in_place(nnx.jit(step), Memory(), 1)
    assert_in_place(nnx.jit(step, donate_argnums=0), Memory(), 1)


@pytest.mark.parametrize(
    "step",
    [
        lambda bank, table, i: bank.at[i].add(table[i]),
        lambda bank, table, i: (add(bank, i), add(table, i).sum(0)),
        lambda bank, table, i: (bank, jnp.zeros_like(table).at[0].add(table[i])),
        lambda bank, table, i: (bank, jnp.broadcast_to(table[i], table.shape)),
        lambda bank, table, i: (bank, table @ table),
    ],
    ids=["gives a row", "is summed", "a row of it in zeros", "a row of it repeated", "product"],
)
def test_an_argument_that_is_only_read_need_not_be_donated(step):
    jitted = jax.jit(step, donate_argnums=0)
    assert_in_place(jitted, BANK, BANK, 1)
    assert not statefx.explain(jitted, BANK, BANK, 1).undonated


def test_a_weight_is_no_state_of_a_step_that_returns_its_gradient():
    step = jax.grad(lambda w, x: jnp.tanh(jnp.tanh(x @ w) @ w).sum())
    assert not statefx.explain(step, jnp.ones((512, 512)), jnp.ones((8, 512))).undonated
