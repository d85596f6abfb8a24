"""A layer under a mask may name the batch axis, and still skips."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from jax import P, lax

import statefx

AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
X, W = normal(0, 4, 8, 16), normal(1, 16, 16) / 4
MASKS = {
    "tokens": np.asarray(X[..., 0] > 0.5),
    "on one device": np.arange(32).reshape(4, 8) < 3,
    "rows": np.arange(4) == 1,
}


def dropout(x):
    return x * jax.random.bernoulli(jax.random.key(0), 0.8, x.shape)


def in_shards(batch, check_vma=True):
    """A tensor-parallel MLP, written with `shard_map`."""

    def local(up, down, x):
        return lax.psum(jnp.tanh(x @ up) @ down, "model")

    specs = P(None, "model"), P("model"), P(batch)
    mapped = jax.shard_map(local, in_specs=specs, out_specs=P(batch), check_vma=check_vma)
    placed = lambda x, spec: jax.reshard(x, spec) if jax.sharding.get_abstract_mesh().explicit_axes else x
    return lambda w, x: placed(mapped(*map(placed, (w, w.T, x), specs)), P("data"))


def named_outputs(w, x):
    hidden = jnp.einsum("btd,de->bte", x, w, out_sharding=P("data", None, "model"))
    return jnp.einsum("bte,de->btd", dropout(jnp.tanh(hidden)), w, out_sharding=P("data"))


def sequence_parallel(w, x):
    x = jax.reshard(jnp.tanh(jax.reshard(x, P("data", "model"))), P("data"))
    return named_outputs(w, x)


def flattened(w, x):
    return jnp.dot(jnp.tanh(x.reshape(-1, 16) @ w), w.T, out_sharding=P("data")).reshape(x.shape)


def constrained(w, x):
    hidden = lax.with_sharding_constraint(lax.with_sharding_constraint(x, P("data")) @ w, P("data", None, "model"))
    return lax.with_sharding_constraint(dropout(jnp.tanh(hidden)) @ w.T, P("data"))


def jitted_with_shardings(w, x):
    return jax.jit(constrained, out_shardings=P("data"))(w, x)


def rolled_in_shards(w, x):
    swap = lambda x: jnp.roll(lax.ppermute(x, "data", [(0, 1), (1, 0)]), 1, 1)
    return jnp.tanh(
        jax.shard_map(lambda w, x: swap(x @ w) @ w, in_specs=(P(), P("data")), out_specs=P("data"))(w, x) @ w
    )


def agreeing(w, x):
    local = lambda x: lax.stop_gradient(
        lax.pmax(lax.stop_gradient(x), "model") - lax.pmin(lax.stop_gradient(x), "model")
    )
    spread = jax.shard_map(local, in_specs=P("data", None, "model"), out_specs=P("data"))
    return x * jnp.tile(spread(x @ w), 2)


LAYERS = {
    "out_sharding": (EXPLICIT, named_outputs, 0.7),
    "reshard": (EXPLICIT, sequence_parallel, 0.7),
    "flattened": (EXPLICIT, flattened, 0.8),
    "constraints": (AUTO, constrained, 0.8),
    "jit": (AUTO, jitted_with_shardings, 0.8),
    "shard_map": (AUTO, in_shards("data"), 0.8),
    "explicit shard_map": (EXPLICIT, in_shards("data"), 0.8),
    "unchecked shard_map": (AUTO, in_shards("data", check_vma=False), 0),
    "shard_map of the tensor axis": (AUTO, in_shards(None), 0.8),
    "lanes cross devices": (AUTO, rolled_in_shards, 0.5),
    "pmax": (AUTO, agreeing, 0.8),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("name", LAYERS)
def test_equals_where_and_skips(name, mask):
    kind, layer, least = LAYERS[name]
    where = lambda mask, fun, x: jnp.where(jnp.expand_dims(mask, range(mask.ndim, 3)), fun(x), x)
    loss = lambda when, w, x, mask: jnp.sin(when(mask, functools.partial(layer, w), x)).sum()
    step = lambda when: jax.jit(jax.value_and_grad(functools.partial(loss, when), (0, 1)))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind,) * 2)):
        args = jax.device_put((W, X, MASKS[mask]), (P(None, "model"), P("data"), P("data")))
        ours = step(functools.partial(statefx.when, strategy="gather"))
        got, want = ours(*args), step(where)(*args)
        assert_close(got, want, 1e-4)
        assert kind is AUTO or jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
        if mask == "tokens":
            assert statefx.explain(ours, *args).sites[0].row_wise_share >= least


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_statistic_over_all_devices_under_each_devices_own_mask(check_vma):
    def layer(w, x):
        return (x - lax.pmean(x.mean((0, 1), keepdims=True), "data")) @ w + lax.psum(x @ w, "data")

    def step(when):
        local = lambda w, x, mask: lax.psum(jnp.sin(when(mask, functools.partial(layer, w), x)).sum(), "data")
        mapped = jax.shard_map(local, in_specs=(P(), P("data"), P("data")), out_specs=P(), check_vma=check_vma)
        return jax.jit(jax.value_and_grad(mapped, (0, 1)))(W, X, MASKS["on one device"])

    with jax.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(AUTO,))):
        where = lambda mask, fun, x: jnp.where(mask[..., None], fun(x), x)
        assert_close(step(functools.partial(statefx.when, strategy="gather")), step(where), 1e-4)
