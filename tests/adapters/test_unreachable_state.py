"""`Resettable` resets all of a module's state, or refuses by name."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close
from test_resettable import Haiku, Linen, Nnx

import statefx


def counter(keep, use):
    class Counter(hk.Module):
        def __init__(self):
            super().__init__()
            self.kept = keep(hk.get_state("n", (), init=jnp.zeros))

        def __call__(self):
            hk.set_state("n", n := use(self.kept) + 1)
            return n

    return Counter


def counts(forward, transform):
    model, seen = hk.transform_with_state(forward), []
    state = jax.tree.map(jnp.zeros_like, transform(model.init)(None)[1])
    for _ in range(3):
        n, state = transform(model.apply)({}, state, None)
        seen.append(int(n))
    return seen


READ_EARLY = {
    "kept": counter(lambda n: n, lambda n: n),
    "derived": counter(lambda n: {"twice": [2 * n]}, lambda kept: kept["twice"][0] / 2),
    "in a closure": counter(lambda n: lambda: n, lambda get: get()),
    "and again": counter(lambda n: 2 * n, lambda n: n - hk.get_state("n", (), init=jnp.zeros)),
}


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("name", READ_EARLY)
def test_haiku_state_that_a_constructor_reads_is_refused_and_the_remedy_works(name, transform):
    with pytest.raises(ValueError, match="cannot reset counter/n"):
        counts(lambda: statefx.haiku.Resettable(READ_EARLY[name](), 2)(), transform)
    assert counts(lambda: statefx.haiku.Resettable(lambda: READ_EARLY[name]()(), 2)(), transform) == [1, 2, 1]


def test_haiku_state_that_a_constructor_only_declares_is_reset():
    declares = counter(lambda n: None, lambda _: hk.get_state("n"))
    assert counts(lambda: statefx.haiku.Resettable(declares(), 2)(), jax.jit) == [1, 2, 1]


def test_a_haiku_checkpoint_does_not_get_past_the_refusal():
    model = hk.transform_with_state(lambda: statefx.haiku.Resettable(READ_EARLY["kept"](), init=0)(reset=True))
    with pytest.raises(ValueError, match="cannot reset counter/n"):
        model.apply({}, {"counter": {"n": jnp.ones(())}}, None)


class Bare(nnx.Module):
    def __init__(self, call):
        self.table, self.host, self.call = jnp.arange(3.0), np.zeros(3, np.float32), call
        self.stats, self.later = nnx.data({"sum": jnp.zeros(3)}), nnx.data(None)
        self.total = nnx.Variable({"sum": jnp.zeros(3)})

    def __call__(self):
        self.total["sum"] += self.table
        return self.call(self)


def replace(m):
    m.table += 1


CHANGES = {
    "table": replace,
    "stats.sum": lambda m: m.stats.update(sum=m.stats["sum"] + 1),
    "later": lambda m: setattr(m, "later", m.table * 2),
    "host": lambda m: m.host.fill(1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_an_nnx_array_outside_a_variable_is_refused_and_stays(name):
    model = statefx.nnx.Resettable(Bare(CHANGES[name]), 2)
    before = jax.tree.map(np.array, nnx.state(model))
    with pytest.raises(ValueError, match=f"cannot reset inner.{name}"):
        model()
    assert_close(nnx.state(model), before)


@pytest.mark.parametrize("lift", [nnx.jit, nnx.remat])
@pytest.mark.parametrize("around", [nnx.jit, lambda f: f], ids=["jit", "eager"])
def test_a_constant_nnx_table_passes_through_transforms(lift, around):
    step = around(lambda model: model())
    model = statefx.nnx.Resettable(Bare(lift(lambda m: m.total["sum"][1])), 2)
    assert [int(step(model)) for _ in range(3)] == [1, 2, 1]
    with pytest.raises(ValueError, match=r"cannot reset inner\.table"):
        step(statefx.nnx.Resettable(Bare(lift(replace)), 2))


def test_an_nnx_ref_outside_a_variable_is_refused():
    inner = Bare(replace)
    inner.later = jax.new_ref(jnp.zeros(3))
    with pytest.raises(ValueError, match=r"cannot reset inner\.later"):
        statefx.nnx.Resettable(inner, 2)


@pytest.mark.parametrize("framework", [Haiku, Linen, Nnx])
@pytest.mark.parametrize("arrange", [jnp.transpose, lambda t: jnp.broadcast_to(t[0], (2, 2))])
def test_a_table_that_jax_takes_for_a_literal_keeps_its_arrangement(framework, arrange, request):
    if (flag := "jax_use_simplified_jaxpr_constants") in jax.config.values:  # JAX 0.12.2 has no such setting.
        request.addfinalizer(lambda old=jax.config.values[flag]: jax.config.update(flag, old))
        jax.config.update(flag, True)
    table = np.float32([[1, 2], [3, 4]])
    model = framework({"table": lambda: arrange(table)}, 1)
    found, _ = jax.jit(model.apply)(model.state, reset=True)
    assert_close(found["table"], np.asarray(arrange(table))[:, 0])
