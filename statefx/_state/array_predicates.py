"""Makes each element of an array predicate a lane.

The predicate's axes lead every operand and result. One lane's code sees them at size 1, so that a batch-first layer
runs as it is:

    when(mask[B, T], mlp, x[B, T, D])      is      vmap(vmap(lambda m, x: when(m, mlp, x[None, None])[0, 0]))(mask, x)
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from statefx._jaxpr import arrays
from statefx._state import types
from statefx._state.traces import Flat

# From a lane's index, its number and its operands, to its output and to whatever all lanes give alike.
OneLane = Callable[[jax.Array, jax.Array, Flat], tuple[Flat, Any]]


def each_lane(index: Any, operands: Flat, one_lane: OneLane) -> tuple[Flat, Any]:
    lanes, rank = np.shape(index), np.ndim(index)
    is_array = list(map(types.is_array, operands.leaves))
    given = [jnp.asarray(x) for x in arrays.pick(operands.leaves, is_array)]
    _check_operands(given, lambda: arrays.pick(operands.labels("operands"), is_array), lanes)
    numbers = lax.iota(jnp.uint32, math.prod(lanes)).reshape(lanes)
    *given, index, numbers = _sharded_alike([*given, jnp.asarray(index), numbers], rank)
    is_shared = [[x.shape[d] != size for d, size in enumerate(lanes)] for x in given]
    output = Flat([], None)

    def run(index: jax.Array, number: jax.Array, values: list[jax.Array]) -> tuple[list[jax.Array], Any]:
        nonlocal output
        leaves = arrays.place((lax.expand_dims(x, range(rank)) for x in values), is_array, operands.leaves)
        own, shared = one_lane(index, number, Flat(leaves, operands.treedef))
        results = _without_lane_axes(own, rank)
        output = Flat([_ARRAY if types.is_array(x) else x for x in own.leaves], own.treedef)
        return results, shared

    for d in reversed(range(rank)):
        run = jax.vmap(run, (0, 0, [None if flags[d] else 0 for flags in is_shared]), (0, None))
    results, shared = run(index, numbers, [lax.squeeze(x, arrays.positions(own)) for x, own in zip(given, is_shared)])
    return Flat(arrays.place(results, (x is _ARRAY for x in output.leaves), output.leaves), output.treedef), shared


_ARRAY = object()  # Stands in for a leaf of the output, whose tracer must not outlive the `vmap`.


def _check_operands(given: Sequence[jax.Array], labels: Callable[[], list[str]], lanes: tuple[int, ...]) -> None:
    for i, x in enumerate(given):
        if x.ndim < len(lanes) or any(have not in (1, want) for have, want in zip(x.shape, lanes)):
            raise ValueError(
                f"The predicate has shape {lanes}, so each of its elements is a lane and its axes must lead every "
                f"operand, or be of size 1 there. But {labels()[i]} has shape {x.shape}. Close over what all "
                "lanes share, and give a value that some share an axis of size 1, as in x[:, None]. For a lane that "
                "holds a whole row, leave that axis out of the predicate."
            )


def _without_lane_axes(output: Flat, rank: int) -> list[jax.Array]:
    results = []
    for i, x in enumerate(output.leaves):
        if types.is_array(x):
            if np.ndim(x) and np.shape(x)[:rank] != (1,) * rank:
                raise ValueError(
                    f"With a predicate of {rank} axes a branch computes one lane, so each result must be a scalar or "
                    f"begin with the axes {(1,) * rank}. But {output.labels('output')[i]} has shape {np.shape(x)}. "
                    "Keep those axes, and pass an array of all lanes as an operand instead of closing over it."
                )
            results.append(lax.squeeze(jnp.asarray(x), range(rank)) if np.ndim(x) else jnp.asarray(x))
    return results


def _sharded_alike(values: Sequence[jax.Array], rank: int) -> list[jax.Array]:
    """`vmap` takes only values whose mapped axes are split over the same explicit mesh axes."""
    avals = list(map(jax.typeof, values))
    entries: list[Any] = []
    for d in range(rank):
        taken = [name for entry in entries for name in arrays.mesh_names(entry)]
        entries.append(next(filter(None, (arrays.entry_without(aval.sharding.spec[d], taken) for aval in avals)), None))
    if not any(entries):
        return list(values)
    mesh = next(aval.sharding.mesh for aval in avals if any(aval.sharding.spec))
    taken = [name for entry in entries for name in arrays.mesh_names(entry)]

    def resharded(x: jax.Array, aval: Any) -> jax.Array:
        leading = (entry if size > 1 else None for entry, size in zip(entries, x.shape))
        spec = jax.P(*leading, *tuple(arrays.spec_without(aval.sharding.spec, taken))[rank:])
        return x if spec == aval.sharding.spec else jax.reshard(x, jax.NamedSharding(mesh, spec))

    return list(map(resharded, values, avals))
