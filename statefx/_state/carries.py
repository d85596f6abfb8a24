"""Traces the body of a loop, and finds the types that its carry keeps from trip to trip."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval, Jaxpr, PyTree
from statefx._jaxpr import arrays
from statefx._state import traces, types
from statefx._state.traces import Flat


class Body(NamedTuple):
    """A jaxpr that takes `consts` and then the carry, and whose last outputs are the next carry."""

    jaxpr: Jaxpr
    consts: list[Any]
    init: list[Any]  # In the types that the body was traced for.


class Carry:
    """The first value of a loop's carry, with a name for each leaf."""

    def __init__(self, init: PyTree, names: Sequence[str] | None, function: str) -> None:
        leaves, self.treedef = jax.tree.flatten(init)
        self.labels = list(names or Flat(leaves, self.treedef).labels("carry"))
        self.function = function  # What the user calls the body.
        self.leaves = [self._checked(x, label, "init") for x, label in zip(leaves, self.labels)]

    def flatten(self, result: Any) -> list[Any]:
        """The leaves of what the body returned, which must have the structure of the first value."""
        leaves, treedef = jax.tree.flatten(result)
        if treedef != self.treedef:
            raise TypeError(
                f"{self.function} changes the pytree structure of the carry from {self.treedef} to {treedef}. "
                "Return the structure of init, and give init a first value for all that the loop will hold."
            )
        return [self._checked(x, label, f"what {self.function} returns") for x, label in zip(leaves, self.labels)]

    def trace(self, step: Callable[..., Any], then: Callable[[Any], Sequence[Any]], extra: Sequence[Aval] = ()) -> Body:
        """Traces `new = step(carry, *extra)`, and `then(new)`, which gives the first outputs.

        As in `lax.while_loop`, a Python number in the first value takes the dtype that the body gives it.
        That can change what the body makes of other leaves, so it is traced until the types hold.
        """
        init = list(map(_as_array, self.leaves))
        while True:
            avals = list(map(jax.typeof, init))
            jaxpr, consts = traces.trace_open(
                functools.partial(self._trip, step, then), [*avals, *extra], self.function
            )
            init = self._conformed(self.leaves, jaxpr.out_avals[len(jaxpr.out_avals) - len(init) :], "init")
            if list(map(jax.typeof, init)) == avals:
                return Body(jaxpr, consts, init)

    def _trip(self, step: Callable[..., Any], then: Callable[[Any], Sequence[Any]], *args: Any) -> list[Any]:
        leaves, extra = args[: len(self.leaves)], args[len(self.leaves) :]
        results = self.flatten(step(self.treedef.unflatten(leaves), *extra))
        joined = map(self._joined, map(jax.typeof, leaves), results, self.labels)
        results = self._conformed(results, list(joined), f"what {self.function} returns")
        return [*then(self.treedef.unflatten(results)), *results]

    def _conformed(self, leaves: Sequence[Any], avals: Sequence[Aval], where: str) -> list[Any]:
        for x, aval, label in zip(leaves, avals, self.labels):
            check_fits(x, aval.dtype, f"{label} in {where}")
        return arrays.conform_all(list(map(_as_array, leaves)), avals)

    def _checked(self, x: Any, label: str, where: str) -> Any:
        if isinstance(x, jax.Ref):
            raise TypeError(f"{label} in {where} is a Ref, which a loop cannot carry. Close over it instead.")
        if not types.is_array(x):
            raise TypeError(
                f"{label} in {where} is {x!r}, but a loop can carry only arrays and numbers. Close over it instead."
            )
        return x

    def _joined(self, before: Aval, result: Any, label: str) -> Aval:
        """The narrowest type that holds a leaf both before and after a trip."""
        after = jax.typeof(_as_array(result))
        if before.shape != after.shape:
            raise TypeError(
                f"{self.function} changes the shape of {label} from {before.shape} to {after.shape}. A carry keeps "
                "its shape: give init the full shape, and write a part of it with .at[].set()."
            )
        if _gives_way(after, before):
            joined = before
        elif _gives_way(before, after) or before.dtype == after.dtype:
            joined = after
        else:
            raise TypeError(
                f"{self.function} changes the dtype of {label} from {before.dtype} to {after.dtype}. A carry keeps "
                f"its dtype: cast the result with .astype({before.dtype.name!r}), or give init the other dtype."
            )
        # An axis that splits the lanes of a `vmap` around the loop cannot split a lane's carry too.
        placed = before if any(before.sharding.spec) else arrays.without_axes(after, jax_core.vmapped_mesh_axes())
        joined = joined.update(sharding=placed.sharding)
        return jax_core.with_varying(joined, jax_core.varying(before) | jax_core.varying(after))


def check_fits(x: Any, dtype: DTypeLike, label: str) -> None:
    """Raises if a leaf of a carry would change its value by taking the dtype that the carry keeps."""
    if types.is_scalar(x) and not types.holds(dtype, x):
        raise TypeError(f"{label} is {x!r}, which {dtype} cannot hold. Carry a wider dtype.")
    if not types.fits(x, dtype):
        raise TypeError(f"{label} is {types.show(x)}, but the carry keeps {dtype}. {types.cast_remedy(x, dtype)}")


def _as_array(x: Any) -> Any:
    return x if isinstance(x, jax.Array) or jax.typeof(x).dtype == jax.dtypes.float0 else jnp.asarray(x)


def _gives_way(weak: Aval, other: Aval) -> bool:
    """Whether a value is weakly typed, and promotion with the other gives it the other's dtype."""
    if not weak.weak_type or not jnp.issubdtype(other.dtype, jnp.number):
        return False
    return types.rank(weak.dtype) <= types.rank(other.dtype)
