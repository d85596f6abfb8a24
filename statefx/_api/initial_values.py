"""What a reset puts in place of each leaf: `init=`, matched to the state and checked against it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from statefx._compat.jax_core import PyTree
from statefx._jaxpr import arrays
from statefx._state import types
from statefx._state.traces import Flat

Initial = list[Any] | Callable[[], list[Any]]


def initial_leaves(init: PyTree, state: Flat) -> Initial:
    """An initial value for each leaf, or a function that gives them."""
    is_function = callable(init) and (jax.tree_util.all_leaves([init]) or isinstance(init, jax.tree_util.Partial))
    return (lambda: at_each_leaf(init(), state, "init")) if is_function else at_each_leaf(init, state, "init")


def at_each_leaf(prefix: PyTree, state: Flat, what: str) -> list[Any]:
    """The value of a tree prefix at each leaf of the state."""
    values, treedef = jax.tree.flatten(prefix, lambda x: x is None)
    if treedef.num_nodes == len(values) == 1:
        return values * len(state.leaves)
    try:
        subtrees = treedef.flatten_up_to(state.treedef.unflatten(state.leaves))
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{what} must be one value or a tree prefix of the state, but has the structure {treedef}, "
            f"while the state has {state.treedef}."
        ) from error
    return [value for value, subtree in zip(values, subtrees) for _ in jax.tree.leaves(subtree)]


def checked(value: Any, leaf: jax.Array, label: str) -> Any:
    """`value` in the dtype of `leaf`, to whose shape it can be broadcast."""
    if value is None:
        if arrays.is_key(leaf):
            raise TypeError(f"{label} is a PRNG key, which has no zero. Pass init= with a key for it.")
        value = 0
    fits = types.is_array(value)
    if types.is_scalar(value):
        if types.holds(leaf.dtype, value):
            return types.as_dtype(value, leaf.dtype)
        fits = False
    elif fits:
        aval = types.type_of(value)
        keys = arrays.is_key(leaf) or arrays.is_key(aval)
        fits = aval.dtype == leaf.dtype if keys else types.rank(aval.dtype) <= types.rank(leaf.dtype)
        fits &= aval.ndim <= leaf.ndim and all(a in (1, b) for a, b in zip(aval.shape[::-1], leaf.shape[::-1]))
        fits = fits and (keys or types.holds_all(leaf.dtype, value))
    if not fits:
        raise TypeError(
            f"init gives {types.show(value)} for {label}, which is {types.show(leaf)}. "
            "Give it a value of that shape, or a scalar, that this dtype can hold. Cast a traced value of a wider "
            "range yourself, with .astype()."
        )
    return value if arrays.is_key(leaf) else in_device_memory(jnp.asarray(value)).astype(leaf.dtype)


def filled(value: Any, leaf: jax.Array, label: str) -> jax.Array:
    value, aval = checked(value, leaf, label), jax.typeof(leaf)
    placed = aval.sharding if any(aval.sharding.spec) else None
    dims = range(leaf.ndim - value.ndim, leaf.ndim)
    return arrays.conform(lax.broadcast_in_dim(value, leaf.shape, tuple(dims), out_sharding=placed), aval)


def in_device_memory(x: Any) -> Any:
    if jax.typeof(x).memory_space == jax.memory.Space.Device:
        return x
    place = jax.memory.Space.Device if isinstance(x, jax.core.Tracer) else x.sharding.with_memory_kind("device")
    return jax.device_put(x, place)
