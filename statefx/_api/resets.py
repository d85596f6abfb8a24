"""Returning state to its initial value, whole or row by row."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from statefx._api import arguments
from statefx._api.arguments import Strategy
from statefx._api.initial_values import Initial, at_each_leaf, checked, filled, in_device_memory, initial_leaves
from statefx._jaxpr import arrays
from statefx._state import types
from statefx._state.purity import Pure
from statefx._state.router import route
from statefx._state.traces import Flat


def reset_if(
    pred: ArrayLike,
    state: Any,
    init: Any = None,
    *,
    axis: Any = None,
    strategy: Strategy = "auto",
    rate: float | None = None,
    name: str | None = None,
) -> Any:
    """`state`, or its initial value if `pred`. Shapes, dtypes and shardings stay; NaNs do not.

    >>> import jax.numpy as jnp, statefx
    >>> statefx.reset_if(jnp.array([True, False]), jnp.ones((2, 3)), axis=0).tolist()
    [[0.0, 0.0, 0.0], [1.0, 1.0, 1.0]]

    With donated state, a call that does not fire touches none of it, and under `vmap` or with a
    vector `pred` only the rows that fire are written. Under `grad`, what was reset passes its
    gradient to `init` and none to `state`.

    Args:
        pred: A scalar, or a vector with one entry for each row.
        state: Any pytree.
        init: None for zeros, a scalar or an array, a tree prefix of `state`, or a pure function with no
            arguments that returns one of those. A function runs only if the reset fires, unless the reset is
            lowered as "select". Each value is broadcast and cast to its leaf, and is refused if it may lie outside
            the range of that dtype. A typed PRNG key has no zero, so it needs a value.
        axis: For a vector `pred`, where the rows lie: an int, or a tree prefix of `state` in which None
            leaves a leaf alone. A scalar `pred` resets every leaf whatever this is.
        strategy: As for `cond`.
        rate: How often `pred` is true.
        name: Identifies the reset in plans, reports and profiles.

    Returns:
        A pytree like `state`, in the same memory and on the same devices.

    Raises:
        TypeError: If a leaf is not an array or a number, or `init` does not fit it.
        ValueError: If `init` or `axis` is not a prefix of `state`, or a leaf does not have the rows of `pred`.
    """
    flat = Flat(*jax.tree.flatten(state))
    leaves = reset_leaves(
        pred, flat, flat.labels("state"), initial_leaves(init, flat), axis, strategy=strategy, rate=rate, name=name
    )
    return flat.treedef.unflatten(leaves)


def periodic_reset(
    step: ArrayLike,
    state: Any,
    init: Any = None,
    *,
    every: ArrayLike,
    axis: Any = None,
    strategy: Strategy = "auto",
    name: str | None = None,
) -> Any:
    """`reset_if(step > 0 and step % every == 0, ...)`.

    >>> import statefx
    >>> [float(statefx.periodic_reset(step, 5.0, every=2)) for step in range(4)]
    [5.0, 5.0, 0.0, 5.0]

    Under `vmap` and `grad` it is `reset_if`.

    Args:
        step: An integer, or a vector with one for each row.
        state: Any pytree.
        init: As for `reset_if`.
        every: The period. It may be traced, and then never fires unless it is positive.
        axis: As for `reset_if`.
        strategy: As for `cond`.
        name: Identifies the reset in plans, reports and profiles.

    Returns:
        A pytree like `state`.

    Raises:
        TypeError: If `step` is not an integer, and as for `reset_if`.
        ValueError: If `every` is not a whole number of steps, and as for `reset_if`.
    """
    period = arguments.period(every, traced=True)
    count = arguments.on_host(types.numeric(step, "step", "iu", "an integer"))
    if isinstance(period, int):
        in_range = period <= np.iinfo(count.dtype).max
        fires = (count > 0) & (count % period == 0) if in_range else count != count  # False, in its type and layout.
    else:
        wide = jax.dtypes.canonicalize_dtype(np.uint64)
        fires = (count > 0) & (period > 0) & (jnp.asarray(count).astype(wide) % period.astype(wide) == 0)
    rate = 1 / period if isinstance(period, int) else None
    return reset_if(fires, state, init, axis=axis, strategy=strategy, rate=rate, name=name)


def reset_leaves(
    pred: Any, state: Flat, names: Sequence[str], initial: Initial, axis: Any, **options: Any
) -> list[Any]:
    pred = arguments.predicate(pred, "The predicate of a reset")
    for leaf, label in zip(state.leaves, names):
        if not types.is_array(leaf):
            raise TypeError(f"{label} is of type {type(leaf).__name__}, and only arrays and numbers can be reset.")
    leaves = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in state.leaves]
    values = initial if callable(initial) else lambda: initial
    if pred.ndim:
        axes = _row_axes(pred, axis, state, names)
        # JAX cannot index an array in host memory.
        outs = [x if a is None else in_device_memory(x) for x, a in zip(leaves, axes)]
        # One vmap for each way in which explicit mesh axes split the rows.
        splits = [None if a is None else jax.typeof(x).sharding.spec[a] for x, a in zip(leaves, axes)]
        for split in dict.fromkeys(split for split, a in zip(splits, axes) if a is not None):
            own = [a if other == split else None for a, other in zip(axes, splits)]
            outs = _reset_rows(pred, outs, names, initial, own, options)
    else:
        outs = _choose(pred, leaves, names, lambda xs: list(map(filled, values(), xs, names)), options)
    return list(map(_placed_like, outs, leaves))


def _choose(
    pred: Any, leaves: list[Any], names: Sequence[str], fresh: Callable[[list[Any]], list[Any]], options: dict[str, Any]
) -> list[Any]:
    call = arguments.for_cond(pred, fresh, lambda xs: xs, **options)
    if not isinstance(call.index, jax.core.Tracer) and call.index:
        if any(isinstance(x, jax.core.Tracer) for x in leaves):
            # Even a known reset goes through a conditional, which hands the old sharding on.
            call = dataclasses.replace(call, index=lax.optimization_barrier(call.index))
        elif any(len(x.sharding.device_set) > 1 for x in leaves):
            return jax.jit(fresh, out_shardings=[x.sharding for x in leaves])(leaves)
    return route(call, (leaves,), Pure(), names=names)


def _reset_rows(
    pred: Any,
    leaves: list[Any],
    names: Sequence[str],
    initial: Initial,
    axes: Sequence[int | None],
    options: dict[str, Any],
) -> list[Any]:
    rows = [axis is not None for axis in axes]
    wholes, labels, positions = arrays.pick(leaves, rows), arrays.pick(names, rows), arrays.pick(axes, rows)
    known = [] if callable(initial) else list(map(checked, arrays.pick(initial, rows), wholes, labels))
    # Known initial rows are batched like the state; a function's are looked up when a row fires.
    known = [filled(x, whole, label) if x.ndim else x for x, whole, label in zip(known, wholes, labels)]

    def row_of(value: Any, whole: Any, label: str, axis: Any, row: Any) -> Any:
        value = checked(value, whole, label)
        return lax.dynamic_index_in_dim(jnp.broadcast_to(value, whole.shape), row, axis, False) if value.ndim else value

    def one(fires: Any, row: Any, xs: list[Any], own: list[Any]) -> list[Any]:
        def fresh(xs: list[Any]) -> list[Any]:
            values = own
            if callable(initial):
                values = [row_of(*each, row) for each in zip(arrays.pick(initial(), rows), wholes, labels, positions)]
            return list(map(filled, values, xs, labels))

        return _choose(fires, xs, labels, fresh, options)

    lanes = jnp.asarray(pred), jnp.arange(pred.shape[0])
    sharding = jax.typeof(wholes[0]).sharding
    if split := sharding.spec[positions[0]]:
        if callable(initial):
            # JAX cannot look rows up by numbers that are split between devices, so all rows are made at once.
            each = lambda xs: _reset_rows(pred, xs, names, initial(), axes, options)
            return _choose(pred.any(), leaves, names, each, options)
        lanes = jax.reshard(lanes, sharding.update(spec=jax.P(split)))
    elif any((sharding := jax.typeof(lanes[0]).sharding).spec):
        lanes = jax.reshard(lanes, sharding.update(spec=jax.P()))
    own_axes = [axis if x.ndim else None for x, axis in zip(known, positions)]
    outs = jax.vmap(one, (0, 0, positions, own_axes), positions)(*lanes, wholes, known)
    return arrays.place(outs, rows, leaves)


def _row_axes(pred: Any, axis: Any, state: Flat, names: Sequence[str]) -> list[int | None]:
    if pred.ndim > 1:
        raise TypeError(
            f"The predicate of a reset must be a scalar or a vector, but has shape {pred.shape}. "
            "Use jax.vmap for the other dimensions."
        )
    if axis is None:
        raise ValueError(
            f"The predicate of a reset has shape {pred.shape}, so it resets rows and needs axis= to say where "
            "they lie, for instance axis=0."
        )
    axes: list[int | None] = []
    for position, leaf, label in zip(at_each_leaf(axis, state, "axis"), state.leaves, names):
        shape = np.shape(leaf)
        if position is not None and (isinstance(position, bool) or not isinstance(position, int | np.integer)):
            raise TypeError(f"axis must be an int or None for each leaf, but is {position!r} for {label}.")
        if position is not None and not (-len(shape) <= position < len(shape) and shape[position] == pred.shape[0]):
            raise ValueError(
                f"{label} has shape {shape}, which does not have the predicate's {pred.shape[0]} rows on axis "
                f"{position}. Pass axis= as a tree with this leaf's own axis, or None to leave it alone."
            )
        axes.append(None if position is None else int(position) % len(shape))
    return axes


def _placed_like(new: Any, old: Any) -> Any:
    """Outside `jit` nothing else puts new values where the old ones were."""
    if isinstance(new, jax.core.Tracer) or isinstance(old, jax.core.Tracer):
        return arrays.in_memory_of(jax.typeof(old), new)
    return new if new.sharding == old.sharding else jax.device_put(new, old.sharding)
