"""Collectives for lowerings. They keep their operand's type, whether or not a `shard_map` checks what varies."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from statefx._compat import jax_lowering
from statefx._jaxpr import arrays
from statefx._mesh import casts
from statefx._mesh.placement import MeshAxes


def position(like: jax.Array, axes: MeshAxes) -> jax.Array:
    """This device's number along the axes, in the type of an integer scalar `like`."""
    return casts.retype(lax.axis_index(axes), jax.typeof(like)).astype(like.dtype)


def greatest(x: jax.Array, axes: MeshAxes) -> jax.Array:
    """The greatest of the devices' counts or flags."""
    if not axes:
        return x
    return _apply(lambda x: lax.pmax(x.astype(jnp.int32), axes).astype(x.dtype), x)


def total(x: jax.Array, axes: MeshAxes) -> jax.Array:
    return _apply(lambda x: lax.psum(x, axes).astype(x.dtype), x) if axes else x


def swapped(x: jax.Array, axes: MeshAxes) -> jax.Array:
    """Sends the n-th of equal parts of the first axis to the n-th device, and puts what that one sends in its place."""
    return _apply(lambda x: lax.all_to_all(x, axes, 0, 0, tiled=True), x)


def _apply(fun: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    if arrays.is_key(x):
        return jax.random.wrap_key_data(_apply(fun, jax.random.key_data(x)), impl=jax.random.key_impl(x))
    return _exchange_p.bind(jnp.asarray(x), fun=fun)


_exchange_p = Primitive("statefx_exchange")
_exchange_p.def_abstract_eval(lambda aval, *, fun: aval)
batching.defvectorized(_exchange_p)  # Only `greatest` meets a vmap.
mlir.register_lowering(_exchange_p, jax_lowering.lower_unchecked, cacheable=False)
