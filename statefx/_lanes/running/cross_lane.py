"""Lets the code of one lane do something with all lanes of a pass at once.

A pass is a `vmap`, so whatever it computes from a lane's values has one copy for each lane. A sum over the
lanes, or a write by each into one buffer, must instead come out with no lane axis. Only a batching rule can
do that, so this primitive carries one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching

from statefx._compat.jax_core import Aval
from statefx._jaxpr import arrays
from statefx._lanes.operation import Axes
from statefx._mesh import casts

# From the pass's `vmap`, the arguments and their lane axes, to the results and theirs.
BatchRule = Callable[[Any, Sequence[jax.Array], Axes], tuple[Sequence[jax.Array], Axes]]


def with_rule(
    rule: BatchRule, args: Sequence[jax.Array], out_avals: Sequence[Aval], kept: Sequence[int | None] = ()
) -> list[jax.Array]:
    """The results of `rule`, once the pass's `vmap` reaches this call.

    `kept` names, for each result, an argument that it writes in place, and only on the live lanes.
    """
    kept = kept or [None] * len(out_avals)
    return _collective_p.bind(*args, rule=rule, out_avals=tuple(out_avals), kept=tuple(kept))


def combine(
    fun: Callable[..., jax.Array], shared: Sequence[jax.Array], own: Sequence[jax.Array], aval: Aval
) -> jax.Array:
    """`fun(*shared, *own)` with the lanes first in each of `own`. All lanes share its result."""

    count = len(shared)

    def rule(axis: Any, args: Sequence[jax.Array], dims: Axes) -> tuple[Sequence[jax.Array], Axes]:
        stacked = [
            batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
            for x, dim in zip(args[count:], dims[count:])
        ]
        result = fun(*args[:count], *stacked)
        return [arrays.conform(casts.retype(result, aval), aval)], [None]

    return with_rule(rule, [*shared, *own], [aval])[0]


_collective_p = Primitive("statefx_collective")
_collective_p.multiple_results = True
_collective_p.def_abstract_eval(lambda *_, out_avals, **__: out_avals)
batching.fancy_primitive_batchers[_collective_p] = lambda axis, args, dims, *, rule, **_: rule(axis, args, dims)
