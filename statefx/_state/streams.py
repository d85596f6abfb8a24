"""Keeps a random stream shared when a batched predicate moves it on."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from statefx._lanes.operation import LANES


def keep_shared(index: Any, before: Sequence[Any], own: Any, shared: Any, *, counts: bool = False) -> Any:
    """Gives `own`, except under a `vmap` that batches `index` and none of `before`, where it gives `shared`.

    If the stream `counts` its draws, the result is at least the count of every lane.
    """
    return _stream_p.bind(index, own, shared, *before, counts=counts)


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[int | None], *, counts: bool) -> tuple[Any, int | None]:
    if all(dim is None for dim in dims):
        return _stream_p.bind(*args, counts=counts), None
    index, own, shared, *before = args
    index_dim, own_dim, shared_dim, *before_dims = dims
    # Inside a branch each lane draws as a Python `if` would, whichever lowering runs it.
    stays_shared = axis.name != LANES and index_dim is not None and all(dim is None for dim in before_dims)
    if stays_shared and counts:
        highest = [x if d is None else x.max(d, initial=0) for x, d in ((own, own_dim), (shared, shared_dim))]
        count = jnp.maximum(*highest)
        return _stream_p.bind(index, count, count, *before, counts=counts), None  # A `vmap` further out does the same.
    if stays_shared:
        return shared, shared_dim
    # This `vmap` takes `own`, and leaves the choice open for those around it.
    if own_dim is None:
        return _stream_p.bind(index, own, shared if shared_dim is None else own, *before, counts=counts), None
    own = batching.bdim_at_front(own, own_dim, axis.size, axis.explicit_mesh_axis)
    shared = batching.bdim_at_front(shared, shared_dim, axis.size, axis.explicit_mesh_axis)
    return _stream_p.bind(index, own, shared, *before, counts=counts), 0


_stream_p = Primitive("statefx_stream")
_stream_p.def_impl(lambda _, own, *__, counts: own)
_stream_p.def_abstract_eval(lambda _, own, *__, counts: own)
mlir.register_lowering(_stream_p, lambda ctx, _, own, *__, counts: [own])
batching.fancy_primitive_batchers[_stream_p] = _batch
