"""A conditional under `vmap`. A batched index adds a level of lanes; any other batch goes into the branches."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from statefx._cond.conditional import Conditional, Lift
from statefx._cond.primitive import branch_p
from statefx._jaxpr import analysis, compat
from statefx._lanes.batch import Level

Axes = Sequence[int | None]


def _batch(axis: Any, args: Sequence[Any], dims: Axes, **params: Any) -> tuple[list[Any], Axes]:
    cond = Conditional(**params)
    index, *operands = args
    named = [eqn for branch in cond.branches for eqn in analysis.uses_of_axes(branch, [axis.name])]
    if dims[0] is not None:
        _refuse_unbatchable(cond, named, axis.name)
        # Keeping an operand's axis lets the output reuse its buffer.
        out_dims = [0 if alias is None else dims[1 + alias] or 0 for alias in cond.aliases()]
        level = Level(axis.size, tuple(dims[1:]), tuple(out_dims), axis.explicit_mesh_axis)
        cond, index = cond.replace(lanes=(level, *cond.lanes)), jnp.moveaxis(index, dims[0], 0)
        return branch_p.bind(index, *operands, **vars(cond)), out_dims
    if not named and all(dim is None for dim in dims):
        return branch_p.bind(*args, **params), [None] * len(cond.out_avals)
    cond, own_dims = _into_branches(cond, axis, dims[1:])
    return branch_p.bind(*args, **vars(cond)), own_dims


def _refuse_unbatchable(cond: Conditional, named: Sequence[Any], name: Any) -> None:
    where = f"The conditional at {cond.site.source} has a predicate that is batched by vmap, and a branch"
    effects = compat.caller_effects(cond.branches)
    if any(map(compat.is_ref_effect, effects)):
        raise ValueError(f"{where} uses a Ref. Read the Ref before the conditional and write its result after it.")
    if any(map(compat.is_check_effect, effects)):
        raise ValueError(f"{where} calls checkify.check. Check `~pred | condition` outside the conditional.")
    if named:
        raise ValueError(
            f"{where} calls {named[0].primitive.name} over that vmap's axis {name!r}, though only some lanes "
            "run the branch. Call it before or after the conditional."
        )


def _into_branches(cond: Conditional, axis: Any, dims: Axes) -> tuple[Conditional, Axes]:
    inner = list(dims)  # Where the new axis lies once the lane axes are gone.
    lanes = []
    for level in cond.lanes:
        shifted = [a if a is None or d is None else a + (a >= d) for a, d in zip(level.in_axes, inner)]
        inner = [d if a is None or d is None else d - (a < d) for a, d in zip(shifted, inner)]
        lanes.append(level._replace(in_axes=tuple(shifted)))
    batched = map(any, zip(*(compat.batch(branch, axis, inner)[1] for branch in cond.branches)))
    aliases = [None] * len(cond.out_avals) if lanes else cond.aliases()
    out_dims = [(0 if alias is None else inner[alias] or 0) if flag else None for flag, alias in zip(batched, aliases)]
    for i, level in enumerate(lanes):
        shifted = [a if a is None or d is None else a + 1 for a, d in zip(level.out_axes, out_dims)]
        lanes[i] = level._replace(out_axes=tuple(shifted))
    branches = tuple(compat.batch(branch, axis, inner, out_dims)[0] for branch in cond.branches)
    lifts = tuple(lift and _batched_lift(lift, axis, inner, out_dims) for lift in cond.lifts)
    return cond.replace(branches=branches, lifts=lifts, lanes=tuple(lanes)), out_dims


def _batched_lift(lift: Lift, axis: Any, in_dims: Axes, out_dims: Axes) -> Lift:
    def build(in_mapped: Sequence[bool], out_mapped: Sequence[bool]) -> Callable[..., list[Any]]:
        in_axes = (None, *(None if d is None else d + mapped for d, mapped in zip(in_dims, in_mapped)))
        out_axes = [None if d is None else d + mapped for d, mapped in zip(out_dims, out_mapped)]
        return jax.vmap(lift.build(in_mapped, out_mapped), in_axes, out_axes, axis.name, axis.size)

    return Lift(build)


batching.fancy_primitive_batchers[branch_p] = _batch
