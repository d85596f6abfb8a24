"""Gives each lane what it would get alone, from the equations for which `vmap` may not.

Only such an equation runs one lane after another, and only if it has to. The code around it stays batched.

- Under `vmap`, JAX's `rbg` keys draw for all lanes from the first lane's key, so the numbers would depend on which
  lanes share a pass. Upstream, by design: https://github.com/jax-ml/jax/issues/19085.
- A kernel may have no batching rule, or one that covers only some cases, as `ragged_dot` has.
- A rule may return the gradient of a shared operand already summed over the batch, as cuDNN attention's does for its
  bias. A pass would sum it again, padding included.
"""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from statefx._compat import jax_core, jax_lowering
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import analysis, arrays, interpreter, jaxprs, table
from statefx._jaxpr.table import Kind
from statefx._lanes.operation import Axes, Op


class _Trust(enum.Enum):
    """When the equation's own batching rule is used."""

    NEVER = enum.auto()
    IF_NOTHING_IS_SHARED = enum.auto()  # And it works. With no shared operand, a rule has no gradient to sum.
    IF_IT_WORKS = enum.auto()  # It raises no error, and gives every floating-point result a lane axis.


def guarded(op: Op) -> Op:
    """The operation, with its code fit for the `vmap` of a pass."""

    @functools.cache
    def visit(body: Jaxpr) -> Jaxpr:
        eqns = list(map(guard, body.eqns))
        return body if all(new is old for new, old in zip(eqns, body.eqns)) else jax_core.with_body(body, eqns=eqns)

    def guard(eqn: Eqn) -> Eqn:
        if (trust := _trust(eqn, op.has_sums)) is None:
            return eqn if eqn.primitive is _each_lane_p else interpreter.with_bodies(eqn, visit)
        body = jax_lowering.traced_at(eqn, lambda *args: interpreter.bind(eqn, args))
        return eqn.replace(primitive=_each_lane_p, params={"body": body, "trust": trust})

    return op.with_bodies(visit)


def _trust(eqn: Eqn, has_sums: bool) -> _Trust | None:
    """None if the equation needs no guard."""
    if analysis.draws_by_batch(eqn):
        return _Trust.NEVER
    row = table.of(eqn)
    # With effects or Refs, a whole lane runs alone. Equinox's primitives exist to see the `vmap`.
    is_plain = all(isinstance(x.aval, jax.core.ShapedArray) for x in eqn.invars)
    if row.batches or not is_plain or any(map(jax_core.is_observable, eqn.effects)):
        return None
    if eqn.primitive.name in (table.EQUINOX_MASK_LANES, table.EQUINOX_MASKED_WRITE):
        return None
    if any(map(analysis.draws_by_batch, jaxprs.with_inner(eqn))):
        return _Trust.NEVER
    return _Trust.IF_NOTHING_IS_SHARED if has_sums and row.kind is Kind.UNKNOWN else _Trust.IF_IT_WORKS


def _batch(axis: Any, args: Sequence[jax.Array], dims: Axes, *, body: Jaxpr, trust: _Trust) -> tuple[list[Any], Axes]:
    mapped = [dim is not None for dim in dims]
    if not any(mapped):
        return _each_lane_p.bind(*args, body=body, trust=trust), [None] * len(body.out_avals)
    args = [jnp.moveaxis(x, dim, 0) if dim else x for x, dim in zip(args, dims)]
    if batched := _by_its_rule(axis, body, mapped, trust):
        return _each_lane_p.bind(*args, body=batched[0], trust=trust), [0 if flag else None for flag in batched[1]]
    one_lane = lambda _, own: (None, _each_lane_p.bind(*arrays.place(own, mapped, args), body=body, trust=trust))
    _, results = jax_core.scan(one_lane, None, arrays.pick(args, mapped))
    return results, [0] * len(results)


def _by_its_rule(axis: Any, body: Jaxpr, mapped: Sequence[bool], trust: _Trust) -> tuple[Jaxpr, list[bool]] | None:
    """The batched body and which of its results have lanes, unless its rule cannot be trusted."""

    def shares(avals: Sequence[Any], own: Sequence[bool]) -> bool:
        return any(arrays.is_inexact(aval) and arrays.size(aval) and not flag for aval, flag in zip(avals, own))

    if trust is _Trust.NEVER or (trust is _Trust.IF_NOTHING_IS_SHARED and shares(body.in_avals, mapped)):
        return None
    try:
        batched, has_lanes = jax_core.batch(body, axis, [0 if flag else None for flag in mapped])
    except Exception:  # Rules raise all kinds of errors for the cases that they lack.
        return None
    return None if shares(body.out_avals, has_lanes) else (batched, has_lanes)


_each_lane_p = Primitive("statefx_each_lane")
_each_lane_p.multiple_results = True
_each_lane_p.def_impl(lambda *args, body, trust: jaxprs.run(body, *args))
_each_lane_p.def_effectful_abstract_eval(lambda *_, body, trust: (body.out_avals, body.effects))
mlir.register_lowering(
    _each_lane_p, lambda ctx, *args, body, trust: jax_lowering.lower_jaxpr(ctx, *args, body=body), cacheable=False
)
batching.fancy_primitive_batchers[_each_lane_p] = _batch
