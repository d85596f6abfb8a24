"""Refuses a call of a `Resettable` that changes an array outside any Variable.

Such arrays are mostly constant tables. Recording each one's initial value would double it in every checkpoint.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from statefx._compat import jax_tracers
from statefx._jaxpr import analysis
from statefx._objects.search import NUMPY, Search
from statefx._objects.snapshot import Snapshot
from statefx.nnx import _compat as nnx_private


@contextlib.contextmanager
def unchanged(inner: Any) -> Iterator[None]:
    """On a change, the module goes back to what it was."""
    search = Search({"inner": inner}, nnx_private.LAYOUTS)

    def is_bare(found: Any) -> bool:
        return not any(nnx_private.is_variable(link.value) for link in search.trail(found))

    numpy_arrays = [(x, x.copy()) for x in search.found(NUMPY) if x.flags.writeable and is_bare(x)]
    yield
    changed = []
    for array, old in numpy_arrays:
        if array.tobytes() != old.tobytes():
            array[...] = old
            changed.append(search.name(array))
    for container, then in search.changed():
        if is_bare(container):
            now = search.items(container).items()
            changed += [f"{search.name(container)}.{key}" for key, x in now if _has_new_array(x, then.get(key))]
    if changed:
        Snapshot(search, nnx_private.is_object).undo()
        raise refusal(changed[0])


def refusal(name: str) -> ValueError:
    return ValueError(
        f"Resettable cannot reset {name}, an array that changes and is not in a Variable. Put it in an nnx.Variable, "
        "or in an nnx.Intermediate if it is not to be reset."
    )


def _has_new_array(new: Any, old: Any) -> bool:
    if new is old:
        return False
    news, olds = (list(filter(_is_array, jax.tree.leaves(x, nnx_private.is_object))) for x in (new, old))
    # A table that is made on first use counts as new too: nothing tells it from state.
    return len(news) > len(olds) or not all(map(_is_same, news, olds))


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def _is_same(new: Any, old: Any) -> bool:
    """`nnx.jit` and `nnx.remat` put their own results in place of all arrays, changed or not."""
    new, old = jax_tracers.unwrapped(new), jax_tracers.unwrapped(old)
    eqn = jax_tracers.origin(new)
    if new is old or eqn is jax_tracers.UNKNOWN:
        return new is old
    if eqn is jax_tracers.CONSTANT:
        with jax.ensure_compile_time_eval():
            return not isinstance(old, jax.core.Tracer) and bool(jax.numpy.array_equal(new, old, equal_nan=True))
    operand = analysis.handed_on(eqn, updated=False)[jax_tracers.position_in_origin(new)]
    return operand is not None and _is_same(eqn.invars[operand], old)
