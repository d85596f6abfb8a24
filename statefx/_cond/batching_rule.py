"""A conditional under `vmap`. A batched index adds a level of lanes; any other batch goes into the branches."""

import contextlib
from collections.abc import Sequence
from typing import Any

from jax.interpreters import batching

from statefx._compat import jax_core
from statefx._cond.conditional import Conditional
from statefx._lanes import batch_axes
from statefx._lanes.operation import Axes, level_of


def batch(cond: Conditional, axis: Any, args: Sequence[Any], dims: Axes) -> tuple[list[Any], Axes]:
    args, dims = batch_axes.before_moves(args, dims)
    if all(dim is None for dim in dims) and not batch_axes.is_used(axis, cond.branches):
        return cond.apply(args[0], args[1:]), [None] * len(cond.out_avals)
    # Code that moves lanes between devices must keep its form, so there any batch becomes lanes.
    if dims[0] is None and not (cond.own_axes and any(dim is not None for dim in dims)):
        with contextlib.suppress(NotImplementedError):  # Lanes can also run a primitive that `vmap` lacks.
            batched, own_dims = _into_branches(cond, axis, dims[1:])
            return batch_axes.at_front(batched.apply(args[0], args[1:]), own_dims)
    _refuse_unbatchable(cond)
    return batch_axes.at_front(*with_level(cond, axis, args, dims, summed=[False] * len(cond.out_avals)))


def with_level(
    cond: Conditional, axis: Any, args: Sequence[Any], dims: Axes, summed: Sequence[bool]
) -> tuple[list[Any], Axes]:
    """Applies a conditional under one more `vmap` that batches its index."""
    # Keeping an operand's axis lets the output reuse its buffer.
    kept = [0 if alias is None else dims[1 + alias] or 0 for alias in cond.aliases()]
    out_dims = [None if is_sum else dim for dim, is_sum in zip(kept, summed)]
    level = level_of(axis, args, dims[1:], out_dims)
    index = batching.bdim_at_front(args[0], dims[0], axis.size, axis.explicit_mesh_axis)
    cond, operands = cond.with_level(level, args[1:])
    return cond.apply(index, operands), out_dims


def _refuse_unbatchable(cond: Conditional) -> None:
    where = f"The conditional at {cond.site.source} has a predicate that is batched by vmap, and a branch"
    effects = cond.effects()
    if any(map(jax_core.is_ref_effect, effects)):
        raise ValueError(f"{where} uses a Ref. Read the Ref before the conditional and write its result after it.")
    if any(map(jax_core.is_check_effect, effects)):
        raise ValueError(f"{where} calls checkify.check. Check `~pred | condition` outside the conditional.")


def _into_branches(cond: Conditional, axis: Any, dims: Axes) -> tuple[Conditional, Axes]:
    """Applies a `vmap` that shares the index to the branches, inside any lanes that the conditional has already.

    With lanes on axis 0 of `x[lane, i]`, a new axis at 0 gives `x[new, lane, i]`: the lanes move to axis 1, and
    one lane's `x[new, i]` has the new axis at 0.
    """
    inner = list(dims)  # Where the new axis lies once the lane axes are gone.
    lanes = []
    for level in cond.lanes:
        shifted = [a if a is None or d is None else a + (a >= d) for a, d in zip(level.in_axes, inner)]
        inner = [d if a is None or d is None else d - (a < d) for a, d in zip(shifted, inner)]
        lanes.append(level._replace(in_axes=tuple(shifted)))
    batched = map(any, zip(*(jax_core.batch(branch, axis, inner)[1] for branch in cond.branches)))
    aliases = [None] * len(cond.out_avals) if lanes else cond.aliases()
    out_dims = [(0 if alias is None else inner[alias] or 0) if flag else None for flag, alias in zip(batched, aliases)]
    for i, level in enumerate(lanes):
        shifted = [a if a is None or d is None else a + 1 for a, d in zip(level.out_axes, out_dims)]
        lanes[i] = level._replace(out_axes=tuple(shifted))
    branches = tuple(jax_core.batch(branch, axis, inner, out_dims)[0] for branch in cond.branches)
    return cond.replace(branches=branches, lanes=tuple(lanes)), out_dims
