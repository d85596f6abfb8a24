"""The norm of a gradient, over all its leaves and all devices, and likewise the mean of a loss."""

import collections
import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import optax
from jax import lax

from statefx._api import conditionals
from statefx._mesh import devices
from statefx.optax._state_types import is_float0

_LARGEST = float(jnp.finfo(jnp.float32).max)
_LEAST_EXACT = 2.0**-40  # In a smaller norm, the squares that round to zero in float32 may matter.


def global_norm(gradients: optax.Updates, axis_name: Hashable | None) -> jax.Array:
    """In float32, and finite if every element is. What several devices share is counted once."""
    of_vmap = _axes_of_vmap(axis_name)
    groups: dict[frozenset[Hashable], list[jax.Array]] = collections.defaultdict(list)
    for leaf in jax.tree.leaves(gradients):
        if jnp.size(leaf) and not is_float0(leaf):
            parts = (leaf.real, leaf.imag) if jnp.iscomplexobj(leaf) else (leaf,)
            groups[devices.differing_axes(leaf) | of_vmap] += [_widened(lax.stop_gradient(x)) for x in parts]
    norms = [_joined([_local_norm(leaves)], axes) if axes else _local_norm(leaves) for axes, leaves in groups.items()]
    if len(norms) == 1:
        return norms[0]
    return _joined(norms) if norms else jnp.zeros((), jnp.float32)


def global_mean(value: jax.Array, axis_name: Hashable | None) -> jax.Array:
    """In float32, and the same on all devices."""
    axes = tuple(sorted(devices.differing_axes(value) | _axes_of_vmap(axis_name), key=str))
    value = _widened(lax.stop_gradient(value))
    mean = lax.psum(value / lax.axis_size(axes), axes) if axes else value
    return jnp.where(jnp.isfinite(mean), jnp.clip(mean, -_LARGEST, _LARGEST), mean).astype(jnp.float32)


def _axes_of_vmap(axis_name: Hashable | None) -> frozenset[Hashable]:
    named = () if axis_name is None else tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    return frozenset(named) - set(jax.sharding.get_abstract_mesh().manual_axes)


def _widened(leaf: jax.Array) -> jax.Array:
    """Half-precision squares would overflow, and stop adding up."""
    return jnp.asarray(leaf, jnp.float64 if jnp.result_type(leaf) == jnp.float64 else jnp.float32)


def _local_norm(leaves: Sequence[jax.Array]) -> jax.Array:
    """Reads the gradients once, and again only if their squares leave the range of float32."""
    norm = jnp.sqrt(sum(jnp.sum(jnp.square(x)).astype(jnp.float32) for x in leaves))
    is_doubtful = jnp.isinf(norm) | (norm < _LEAST_EXACT)
    return conditionals.when(is_doubtful, lambda _: _joined(leaves), norm, strategy="cond", name="rescaled_norm")


def _joined(parts: Sequence[jax.Array], axes: frozenset[Hashable] = frozenset()) -> jax.Array:
    """The norm of these arrays along these axes, with the elements scaled so that no square overflows."""
    names = tuple(sorted(axes, key=str))
    over_axes = lambda collective, x: collective(x, names) if names else x
    with jax.numpy_dtype_promotion("standard"):
        largest = over_axes(lax.pmax, functools.reduce(jnp.maximum, [jnp.max(jnp.abs(x)) for x in parts]))
        # Well within the range, since XLA may multiply by the reciprocal, and flushes a tiny one to zero.
        limits = jnp.finfo(largest.dtype)
        scale = jnp.clip(largest, 4 * limits.tiny, limits.max / 16)
        scaled = jnp.sqrt(over_axes(lax.psum, sum(jnp.sum(jnp.square(x / scale)) for x in parts)))
        return jnp.where(jnp.isfinite(scaled), jnp.minimum(scale * scaled, _LARGEST), scaled).astype(jnp.float32)
