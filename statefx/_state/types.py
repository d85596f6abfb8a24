"""Finds the one type that the branches' values for a leaf share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from statefx._jaxpr import compat
from statefx._jaxpr.compat import Aval
from statefx._state.tracing import Computed, Flat

_KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def is_scalar(x: Any) -> bool:
    return isinstance(x, bool | int | float | complex)


def is_array(x: Any) -> bool:
    """Whether `x` can pass through a conditional."""
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSUMm"
    return isinstance(x, Computed | jax.Array) or is_scalar(x) or compat.is_literal_array(x)


def type_of(x: Any) -> Aval:
    if is_scalar(x):
        return jax.typeof(next(kind for kind in (bool, int, float, complex) if isinstance(x, kind))())
    return x.aval if isinstance(x, Computed) else jax.typeof(x)


def tree_of(flat: Flat) -> Any:
    """The pytree, with types in place of its arrays."""
    return flat.treedef.unflatten([type_of(x) if is_array(x) else x for x in flat.leaves])


def rank(dtype: Any) -> int:
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), len(_KINDS))


def holds(dtype: Any, value: Any) -> bool:
    """Whether a Python number can take a dtype, losing at most precision."""
    kind = rank(dtype)
    if kind == len(_KINDS) or (value.imag and kind < 3):
        return False
    if kind >= 2:
        return not np.isfinite(complex(value)) or abs(value) <= float(jnp.finfo(dtype).max)
    low, high = (0, 1) if kind == 0 else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return low <= value.real <= high and value.real % 1 == 0


def holds_all(dtype: Any, array: Any) -> bool:
    """Whether an array's values are within the range of a dtype of no lower kind, if they are known."""
    if isinstance(array, jax.core.Tracer) or np.can_cast(array.dtype, dtype) or rank(dtype) > 2:
        return True
    with jax.ensure_compile_time_eval():
        xp = jnp if isinstance(array, jax.Array) else np
        finite = xp.where(xp.isfinite(array), array, xp.zeros((), array.dtype))
        return not finite.size or all(holds(dtype, extreme.item()) for extreme in (finite.min(), finite.max()))


def as_dtype(value: Any, dtype: Any) -> np.ndarray:
    """A Python number that the dtype `holds`."""
    return np.asarray(value if rank(dtype) == 3 else value.real, dtype)


def _is_flexible(x: Any) -> bool:
    return is_scalar(x) or type_of(x).weak_type


def fits(x: Any, dtype: Any) -> bool:
    if is_scalar(x):
        return holds(dtype, x)
    aval = type_of(x)
    if aval.dtype == dtype or not aval.weak_type:
        return aval.dtype == dtype
    if not isinstance(x, Computed | jax.core.Tracer) and not aval.shape:
        return holds(dtype, x.item())
    return max(rank(aval.dtype), 2) <= rank(dtype) < len(_KINDS)


def join(values: Sequence[Any], before: Any, branches: Sequence[str], label: Callable[[], str]) -> Aval:
    """The shared type. `before` is the state that the values replace, or None."""
    avals = [type_of(x) for x in values]
    firm = [b for b, x in enumerate(values) if not _is_flexible(x)]
    lead = firm[0] if firm else max(range(len(avals)), key=lambda b: rank(avals[b].dtype))
    joined = avals[lead]
    old = type_of(before) if is_array(before) else None
    if not firm and old is not None and all(fits(x, old.dtype) for x in values):
        joined = joined.update(dtype=old.dtype, weak_type=old.weak_type)
    for b, (x, aval) in enumerate(zip(values, avals)):
        if aval.shape == joined.shape and fits(x, joined.dtype):
            continue
        remedy = "Cast one of them with .astype()."
        if aval.shape != joined.shape:
            remedy = "Give them one shape, for instance with jnp.full_like, jnp.broadcast_to or padding."
        raise TypeError(
            f"The branches give {label()} different types: {show(values[lead])} in {branches[lead]}, "
            f"but {show(x)} in {branches[b]}. {remedy}"
        )
    placed = [aval for aval in (old, *avals) if aval is not None and aval.shape == joined.shape]
    if sharded := next((aval for aval in placed if any(aval.sharding.spec)), None):
        joined = joined.update(sharding=sharded.sharding)
    if old is not None:
        joined = joined.update(memory_space=old.memory_space)
    return compat.with_varying(joined, frozenset().union(*map(compat.varying, avals)))


def show(x: Any) -> str:
    if is_scalar(x) or not is_array(x):
        return repr(x)
    aval = type_of(x)
    return f"{aval.dtype}[{','.join(map(str, aval.shape))}] (shape {aval.shape})"
