"""Splits a pytree into its arrays, which are traced, and everything else, which is handed on as it is."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from statefx._jaxpr import arrays


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSUMm"  # JAX has no objects, text or dates.
    return isinstance(leaf, jax.Array | jax.Ref | jax.core.Tracer)


@dataclasses.dataclass(frozen=True)
class _Rest:
    """All of a pytree but its arrays. It is part of the key of `jit`'s cache."""

    treedef: Any
    is_array: tuple[bool, ...]
    identities: tuple[object, ...]
    others: list[Any] = dataclasses.field(compare=False)
    # During a call, the caller's own arguments. `jit` shows only copies, which do not tell whether a dict is state.
    given: list[Any] = dataclasses.field(compare=False, default_factory=list)


def _identity(leaf: Any) -> object:
    if isinstance(leaf, float | complex | np.inexact):
        return type(leaf), repr(leaf)  # 0.0 equals -0.0, and NaN does not equal itself.
    try:
        hash(leaf)
    except TypeError:
        return object()  # It may have changed since the last call, so it equals nothing.
    return type(leaf), leaf  # 1 equals True.


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["rest"])
@dataclasses.dataclass(frozen=True)
class ArraysAndRest:
    """Any pytree, in a form that can go into and out of `jit`."""

    arrays: list[Any]
    rest: _Rest

    @classmethod
    def of(cls, tree: Any) -> "ArraysAndRest":
        leaves, treedef = jax.tree.flatten(tree)
        flags = tuple(map(is_array, leaves))
        others = [leaf for leaf, flag in zip(leaves, flags) if not flag]
        return cls(arrays.pick(leaves, flags), _Rest(treedef, flags, tuple(map(_identity, others)), others))

    def joined(self) -> Any:
        own, others = iter(self.arrays), iter(self.rest.others)
        return self.rest.treedef.unflatten(next(own if flag else others) for flag in self.rest.is_array)
