"""An update may give an optimizer's state other types than `init` did, as float32 gradients do to bfloat16 momentum.

A wrapper chooses between state from before an update and state from after it. The later type is the one to keep.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval

Tree = Any


def is_float0(x: Any) -> bool:
    """Whether this is the gradient of an integer, which holds no numbers and allows no arithmetic."""
    return getattr(x, "dtype", None) == jax.dtypes.float0


def traced(fun: Callable[[], Tree]) -> tuple[jax_core.Jaxpr, Tree]:
    """The jaxpr of `fun`, and its result with a type in place of each array."""
    jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)()
    return jaxpr, jax.tree.structure(shapes).unflatten(jaxpr.out_avals)


def converted(tree: Tree, types: Tree) -> Tree:
    """The leaves in these shapes and dtypes. Weak types count, since they decide the dtypes of the next update."""
    if jax.tree.structure(tree) != jax.tree.structure(types):
        raise TypeError(
            f"An update of the inner optimizer changes the structure of its state from {jax.tree.structure(tree)} to "
            f"{jax.tree.structure(types)}. Make its init return every array that its update does."
        )
    return jax.tree.map(_converted, tree, types)


def _converted(leaf: Any, wanted: Aval) -> Any:
    have = jax.typeof(leaf)
    if (have.dtype, have.weak_type) != (wanted.dtype, wanted.weak_type):
        leaf = jax_core.with_weak_type(leaf, wanted.dtype, wanted.weak_type)
    return leaf if have.shape == wanted.shape else jnp.broadcast_to(leaf, wanted.shape)


def common(first: Aval, second: Aval) -> Aval:
    """A type that holds the values of both."""
    if (first.dtype, first.shape) == (second.dtype, second.shape):
        return first
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(first.dtype, second.dtype)
    return jax.core.ShapedArray(jnp.broadcast_shapes(first.shape, second.shape), jax.dtypes.canonicalize_dtype(dtype))
