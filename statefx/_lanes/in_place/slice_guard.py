"""Keeps a lane that runs alone clear of a fault of XLA before JAX 0.12.

That XLA turns `dynamic_slice(dynamic_slice(x, i), j)` into `dynamic_slice(x, i + j)`, which is wrong if a start is out
of range. A gather or a scatter with one index becomes such a slice, so code that is right under `vmap` could go wrong
for one lane. The inner slice is a window that the code takes, or a device's shard, which the compiler takes.
"""

import math

from jax import lax

from statefx._compat import jax_core, jax_lowering
from statefx._compat.jax_core import Eqn, Jaxpr, aval_of
from statefx._jaxpr import interpreter, table
from statefx._jaxpr.table import Kind
from statefx._lanes.in_place import writes


def guarded(jaxpr: Jaxpr, *, has_automatic_axes: bool) -> Jaxpr:
    def edit(eqn: Eqn) -> list[Eqn]:
        if _takes_window(eqn):
            return [jax_lowering.in_place_of(eqn, lambda *args: lax.optimization_barrier(interpreter.bind(eqn, args)))]
        if has_automatic_axes and _scatters_once(eqn):  # A `Write` never becomes a slice.
            return [jax_lowering.in_place_of(eqn, lambda buffer, *rest: [writes.of(eqn, rest).apply(buffer)])]
        return [eqn]

    return interpreter.edit(jaxpr, edit) if jax_core.SLICES_MERGE_UNCLAMPED else jaxpr


def _takes_window(eqn: Eqn) -> bool:
    """Whether this reads several elements of a dimension, but not all, from a start that is computed."""
    if table.kind(eqn) not in (Kind.DYNAMIC_SLICE, Kind.GATHER):
        return False
    return any(1 < part < whole for part, whole in zip(eqn.params["slice_sizes"], aval_of(eqn.invars[0]).shape))


def _scatters_once(eqn: Eqn) -> bool:
    return table.kind(eqn) in (Kind.SCATTER, Kind.SCATTER_ADD) and math.prod(aval_of(eqn.invars[1]).shape[:-1]) == 1
