"""Finds the one type that the branches' values for a leaf share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval
from statefx._state.traces import Computed, Flat, known_value

_KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def is_scalar(x: object) -> bool:
    return isinstance(x, bool | int | float | complex)


def is_array(x: object) -> bool:
    """Whether `x` can pass through a conditional."""
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSUMm"
    return isinstance(x, Computed | jax.Array) or is_scalar(x) or jax_core.is_literal_array(x)


def numeric(value: Any, what: str, kinds: str, wanted: str) -> Any:
    """`value` as a tracer, or as an array that stays concrete under `jit`."""
    array: Any = value
    if not isinstance(value, jax.Array):
        try:
            array = np.asarray(value.__jax_array__() if hasattr(value, "__jax_array__") else value)
        except jax.errors.TracerArrayConversionError:
            array = jnp.asarray(value)
    kind = "f" if jnp.issubdtype(array.dtype, jnp.floating) else getattr(array.dtype, "kind", "?")
    if kind not in kinds:
        shown = f"an array of {array.dtype}" if hasattr(value, "dtype") else repr(value)
        raise TypeError(f"{what} must be {wanted}, but is {shown}.")
    return array


def type_of(x: Any) -> Aval:
    if is_scalar(x):
        return jax.typeof(next(kind for kind in (bool, int, float, complex) if isinstance(x, kind))())
    return x.aval if isinstance(x, Computed) else jax.typeof(x)


def tree_of(flat: Flat) -> Any:
    """The pytree, with types in place of its arrays."""
    return flat.treedef.unflatten([type_of(x) if is_array(x) else x for x in flat.leaves])


def rank(dtype: DTypeLike) -> int:
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), len(_KINDS))


def holds(dtype: DTypeLike, value: Any) -> bool:
    """Whether a Python number can take a dtype, losing at most precision."""
    return _in_range(dtype, value) and (value == 0 or bool(as_dtype(value, dtype) != 0))


def _in_range(dtype: DTypeLike, value: Any) -> bool:
    kind = rank(dtype)
    if kind == len(_KINDS) or (value.imag and kind < 3):
        return False
    if kind >= 2:
        if not np.isfinite(complex(value)):
            # Some 8-bit floats have no infinity.
            return bool(np.isnan(complex(value))) or bool(np.isinf(np.asarray(np.inf).astype(dtype)))
        return abs(value) <= float(jnp.finfo(dtype).max)
    low, high = (0, 1) if kind == 0 else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return low <= value.real <= high and value.real % 1 == 0


def holds_all(dtype: DTypeLike, x: Any) -> bool:
    """Whether an array's values lie in the range of a dtype of no lower kind. Unknown ones may be any of their type."""
    own = type_of(x).dtype
    if _covers(dtype, own):
        return True
    array = x.known if isinstance(x, Computed) else known_value(x)
    if array is None:
        return False
    with jax.ensure_compile_time_eval():
        xp = jnp if isinstance(array, jax.Array) else np
        sizes = xp.abs(array) if rank(own) == 3 else array
        finite = xp.where(xp.isfinite(sizes), sizes, xp.zeros((), sizes.dtype))
        extremes = (finite.min(), finite.max(), sizes.min(), sizes.max()) if finite.size else ()
        return all(_in_range(dtype, extreme.item()) for extreme in extremes)


def _covers(dtype: DTypeLike, other: Any) -> bool:
    """Whether a dtype has the range of another, if not its precision."""
    if rank(other) < 2:
        low, high = (0, 1) if rank(other) == 0 else (jnp.iinfo(other).min, jnp.iinfo(other).max)
        return holds(dtype, low) and holds(dtype, high)
    return rank(dtype) >= 2 and jnp.finfo(dtype).maxexp >= jnp.finfo(other).maxexp and holds(dtype, np.inf)


def as_dtype(value: Any, dtype: DTypeLike) -> np.ndarray:
    """A Python number that the dtype `holds`."""
    return np.asarray(value if rank(dtype) == 3 else value.real, dtype)


def _is_flexible(x: object) -> bool:
    return is_scalar(x) or type_of(x).weak_type


def fits(x: Any, dtype: DTypeLike) -> bool:
    if is_scalar(x):
        return holds(dtype, x)
    aval = type_of(x)
    if aval.dtype == dtype or not aval.weak_type:
        return aval.dtype == dtype
    known = x.known if isinstance(x, Computed) else known_value(x)
    if known is not None and not np.ndim(known):
        return holds(dtype, known.item())
    # It stands for a Python number that may be any. A narrow dtype could round it to something else altogether.
    is_kind = rank(aval.dtype) <= rank(dtype) < len(_KINDS)
    return is_kind and (known is not None or jnp.dtype(dtype).itemsize >= 4) and holds_all(dtype, x)


def cast_remedy(x: Any, dtype: DTypeLike) -> str:
    """What to do about a value that does not fit a dtype."""
    if is_scalar(x) or not type_of(x).weak_type:
        return "Cast one of them with .astype()."
    return (
        f"One is a traced Python number, which {jnp.dtype(dtype)} may not hold. Cast it with "
        f"jnp.asarray(..., {jnp.dtype(dtype).name!r}) if it fits, or else cast the other to a wider dtype."
    )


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
        remedy = cast_remedy(x, joined.dtype)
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
    return jax_core.with_varying(joined, frozenset().union(*map(jax_core.varying, avals)))


def promoted(values: Sequence[Any], branches: Sequence[str], label: Callable[[], str]) -> tuple[Any, bool]:
    """The dtype that `jnp.where` gives these values, and whether it is weak."""
    avals = list(map(type_of, values))
    # `result_type` takes only a Python number for weak, and not a type that says so.
    kinds = [np.zeros((), aval.dtype).item() if aval.weak_type else aval.dtype for aval in avals]
    dtype = avals[0].dtype if all(aval.dtype == avals[0].dtype for aval in avals) else jnp.result_type(*kinds)
    for x, branch in zip(values, branches):
        if is_scalar(x) and not holds(dtype, x):
            raise TypeError(f"{branch} gives {label()} the value {x!r}, which {dtype} cannot hold. Cast the others.")
    return dtype, all(aval.weak_type or rank(aval.dtype) < rank(dtype) for aval in avals)


def show(x: Any) -> str:
    if is_scalar(x) or not is_array(x):
        return repr(x)
    aval = type_of(x)
    return f"{aval.dtype}[{','.join(map(str, aval.shape))}] (shape {aval.shape})"
