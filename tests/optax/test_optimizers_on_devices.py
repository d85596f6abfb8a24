"""On several devices, each wrapper decides alike on all, and its inner optimizer may hold a collective."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close
from jax import P, lax

from statefx.optax import multi_steps, periodic_reset, skip_spikes

AVERAGED = optax.chain(optax.stateless(lambda g, _: lax.pmean(g, "d")), optax.sgd(1.0, momentum=0.5))


def on_devices(kind, fun):
    if kind == "pmap":
        return jax.pmap(fun, "d")
    mesh = jax.sharding.Mesh(jax.devices(), ("d",))
    device = lambda x: jax.tree.map(lambda y: y[None], fun(x[0]))
    return jax.jit(jax.shard_map(device, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=kind == "shard_map"))


def run(optimizer):
    """The updates and the last state, on one device's row of gradients."""

    def device(gradients):
        state, seen = optimizer.init(0.0), []
        for gradient in gradients:
            update, state = optimizer.update(gradient, state, 0.0)
            seen.append(update)
        return jnp.stack(seen), state

    return device


KINDS = pytest.mark.parametrize("kind", ["pmap", "unchecked", "shard_map"])


@KINDS
@pytest.mark.parametrize("axis_name", [None, "d"])
def test_a_spike_on_one_device_is_skipped_by_all(kind, axis_name):
    gradients = np.ones((4, 3), np.float32)
    gradients[1, 2] = 100
    updates, state = on_devices(kind, run(skip_spikes(AVERAGED, window=2, axis_name=axis_name)))(gradients)
    assert_close(updates, np.float32([[-1, -1.5, 0]] * 4))
    assert_close(state.last_norm, np.full(4, np.linalg.norm(gradients[:, 2])))


@KINDS
def test_a_gradient_that_devices_share_is_counted_once(kind):
    optimizer = skip_spikes(optax.sgd(1.0), axis_name="d")
    norm = lambda gradient: optimizer.update(lax.pmean(gradient, "d"), optimizer.init(0.0))[1].last_norm
    assert_close(on_devices(kind, norm)(jnp.arange(4.0)), np.full(4, 1.5))


@KINDS
def test_the_inner_optimizer_may_average_over_devices(kind):
    gradients = np.arange(16, dtype=np.float32).reshape(4, 4)
    means = gradients.mean(0)
    first, second = -means[:2].mean(), -means[2:].mean()
    got, _ = on_devices(kind, run(multi_steps(AVERAGED, 2)))(gradients)
    assert_close(got, np.float32([[0, first, 0, second + first / 2]] * 4))
    got, _ = on_devices(kind, run(periodic_reset(AVERAGED, every=2)))(gradients)
    assert_close(got, -np.float32([means + np.roll(means, 1) * [0, 0.5, 0, 0.5]] * 4))
