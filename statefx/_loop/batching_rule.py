"""A loop under `vmap`. If lanes can end apart, that adds a level of lanes; any other batch goes into the body."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from statefx._compat import jax_core
from statefx._jaxpr import arrays, fixed_points
from statefx._lanes import batch_axes
from statefx._lanes.operation import Axes, level_of
from statefx._loop.loop import Loop


def batch(loop: Loop, axis: Any, args: Sequence[jax.Array], dims: Axes) -> tuple[list[jax.Array], Axes]:
    if all(dim is None for dim in dims) and not batch_axes.is_used(axis, [loop.body]):
        return loop.apply(args[0], args[1:]), [None] * len(loop.out_avals)
    consts, carry = loop.split([dim is not None for dim in dims[1:]])

    def batched_after_trip(state: list[bool]) -> tuple[Sequence[bool], None]:
        """Of the flag and the carry. Once the flag is batched, the rest no longer matters."""
        return state if state[0] else jax_core.batch(loop.body, axis, _leading([*consts, *state[1:]]))[1], None

    with contextlib.suppress(NotImplementedError):  # Lanes can also run a primitive that `vmap` lacks.
        (ends_apart, *carry), _ = fixed_points.over_trips([dims[0] is not None, *carry], batched_after_trip)
        if not ends_apart:
            return _into_body(loop, axis, args, dims, [*consts, *carry])
    return _add_level(loop, axis, args, dims)


def _add_level(loop: Loop, axis: Any, args: Sequence[jax.Array], dims: Axes) -> tuple[list[jax.Array], Axes]:
    consts, carry = loop.split([dim is not None for dim in dims[1:]])
    mapped = [*consts, *[True] * len(carry)]
    level = level_of(axis, args, _leading(mapped), (0,) * len(carry))
    going, *operands = (_with_axis(x, dim, axis) if flag else x for x, dim, flag in zip(args, dims, [True, *mapped]))
    loop, operands = loop.with_level(level, operands)
    if level.mesh_axis:
        going, *operands = arrays.conform_all([going, *operands], [loop.flags_aval(), *loop.operand_avals()])
    return loop.apply(going, operands), level.out_axes


def _into_body(
    loop: Loop, axis: Any, args: Sequence[jax.Array], dims: Axes, mapped: list[bool]
) -> tuple[list[jax.Array], Axes]:
    _, carry = loop.split(mapped)
    body, _ = jax_core.batch(loop.body, axis, _leading(mapped), _leading([False, *carry]))
    going, *operands = args
    for i, dim in enumerate(dims[1:]):
        if mapped[i]:
            # The new axis belongs to one lane, so it follows the lane axes, as in `lax.while_loop`.
            lane_axes = sum(level.in_mapped[i] for level in loop.lanes)
            operands[i] = jnp.moveaxis(_with_axis(operands[i], dim, axis), 0, lane_axes)
    return loop.replace(body=body).apply(going, operands), [len(loop.lanes) if flag else None for flag in carry]


def _leading(mapped: Sequence[bool]) -> tuple[int | None, ...]:
    return tuple(0 if flag else None for flag in mapped)


def _with_axis(x: Any, dim: int | None, axis: Any) -> Any:
    return batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
