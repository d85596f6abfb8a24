"""Puts the batch on the axis of each result on which `lax`'s control flow has it.

JAX (0.10 to 0.12) batches a `custom_jvp` or `custom_vjp` function at once and its rule only later, and takes for
granted that the two agree on that axis. A rule that was right beside `lax.cond` must be right beside statefx's.
Upstream, still open: https://github.com/jax-ml/jax/issues/16374.

The primitives themselves keep a buffer's batch axis where it is, so that it is updated in place. XLA cancels the
transposition of a result against the one with which `vmap` puts the axis back.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from statefx._compat import jax_tracers
from statefx._compat.jax_core import Jaxpr
from statefx._jaxpr import table
from statefx._lanes.operation import Axes, name_of
from statefx._mesh import collectives


def at_front(results: Sequence[Any], dims: Axes) -> tuple[list[Any], Axes]:
    """The results of a batching rule, as `lax.cond` and `lax.while_loop` give them."""
    moved = [jnp.moveaxis(x, dim, 0) if dim else x for x, dim in zip(results, dims)]
    return moved, [None if dim is None else 0 for dim in dims]


def before_moves(args: Sequence[Any], dims: Axes) -> tuple[list[Any], Axes]:
    """The arguments of a batching rule as they were before `at_front`, so that a buffer stays in place through many."""
    pairs = list(map(_before_move, args, dims))
    return [x for x, _ in pairs], [dim for _, dim in pairs]


def _before_move(x: Any, dim: int | None) -> tuple[Any, int | None]:
    eqn = jax_tracers.maker(x) if dim == 0 else None
    if eqn is None or eqn.primitive.name != table.TRANSPOSE:
        return x, dim
    first, *rest = eqn.params["permutation"]
    return (eqn.invars[0], first) if rest == sorted(rest) else (x, dim)


def is_used(axis: Any, bodies: Sequence[Jaxpr]) -> bool:
    """Whether a body calls a collective over the axis of a `vmap` that is under way."""
    name = name_of(axis)
    return name is not None and any(any(collectives.uses_of(body, [name])) for body in bodies)


def stacked(x: jax.Array) -> jax.Array:
    """`x`. Under `vmap` its batch follows its first axis, as in what `lax.scan` stacks."""
    return _stacked_p.bind(x)


_stacked_p = Primitive("statefx_stacked")
_stacked_p.def_impl(lambda x: x)
_stacked_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_stacked_p, lambda _, x: [x])
batching.primitive_batchers[_stacked_p] = lambda args, dims: (stacked(jnp.moveaxis(args[0], dims[0], 1)), 1)
ad.deflinear2(_stacked_p, lambda ct, _: [ct])
