"""Finds the dtypes in which weights and their gradients can travel.

Under mixed precision the compiler casts a sharded weight before it gathers it, and sums its gradient over the devices
before it casts that back. It cannot move a cast across a site's `shard_map`, so statefx does.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, Var
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir

from statefx._compat import jax_core, jax_lowering
from statefx._compat.jax_core import Atom, Eqn, Jaxpr, aval_of
from statefx._jaxpr import analysis, interpreter, jaxprs, table
from statefx._jaxpr.table import Kind

_KEEPS_VALUES = frozenset({Kind.REARRANGE, Kind.RETYPE, Kind.VARY, Kind.BROADCAST})


def of_operands(bodies: Sequence[Jaxpr], index: int | None) -> list[np.dtype]:
    """For each operand, the narrower float that all code casts it to before any other use, or else its own dtype.

    Operand `index` picks an expert. Any other slice may need little of an operand, which then is not worth a cast.
    """

    @functools.cache
    def uses(body: Jaxpr) -> dict[Any, list[tuple[Eqn | None, int]]]:
        found = collections.defaultdict(list)
        for eqn, atoms in [*((eqn, eqn.invars) for eqn in body.eqns), (None, body.jaxpr.outvars)]:
            for position, atom in enumerate(atoms):
                if isinstance(atom, Var):
                    found[atom].append((eqn, position))
        return found

    def casts(body: Jaxpr, var: Var) -> set[np.dtype]:
        found = set()
        for eqn, position in uses(body)[var]:
            kind = eqn and table.kind(eqn)
            if eqn is None:
                found.add(aval_of(var).dtype)
            elif kind is Kind.CONVERT:
                found.add(aval_of(eqn.outvars[0]).dtype)
            elif kind in _KEEPS_VALUES or (kind is Kind.DYNAMIC_SLICE and position == 0 and index is not None):
                found |= casts(body, eqn.outvars[0])
            elif kind in table.CALLS or (kind is Kind.SCAN and position not in _carries(eqn)):
                (inner,) = jaxprs.children(eqn)
                found |= casts(inner, inner.jaxpr.invars[position])
            else:
                found.add(aval_of(var).dtype)
        return found

    def narrowest(i: int, own: np.dtype) -> np.dtype:
        found = set().union(*(casts(body, body.jaxpr.invars[i]) for body in bodies)) if is_float(own) else set()
        return min(own, *found, key=lambda d: d.itemsize) if len(found) == 1 and all(map(is_float, found)) else own

    return [narrowest(i, aval.dtype) for i, aval in enumerate(bodies[0].in_avals)]


def taking(body: Jaxpr, dtypes: Sequence[np.dtype]) -> Jaxpr:
    """The body, for operands that are cast already."""

    def rule(eqn: Eqn, values: list[Any]) -> list[Any] | None:
        is_same = all(getattr(x, "dtype", None) in (None, aval_of(atom).dtype) for x, atom in zip(values, eqn.invars))
        if is_same or not interpreter.can_open(eqn):
            return None
        return interpreter.reopen(eqn, values, lambda inner: lambda *args: interpreter.run(inner, args, rule))

    avals = [aval.update(dtype=dtype) for aval, dtype in zip(body.in_avals, dtypes)]
    return jax_core.trace(lambda *args: interpreter.run(body, args, rule), avals)


def of_results(bodies: Sequence[Jaxpr]) -> list[np.dtype]:
    """For each result, the float of 16 bits in which all code computes it, or else its own dtype."""
    producers, zeros = functools.cache(jaxprs.producers), functools.cache(analysis.zero_values)

    def made_in(body: Jaxpr, atom: Atom) -> set[np.dtype]:
        if analysis.is_zero(atom, zeros(body)):
            return set()
        return of_var(body, atom) if isinstance(atom, Var) else {aval_of(atom).dtype}

    @functools.cache
    def of_var(body: Jaxpr, var: Var) -> set[np.dtype]:
        if (eqn := producers(body).get(var)) is None:
            return {aval_of(var).dtype}
        kind, j = table.kind(eqn), eqn.outvars.index(var)
        if kind in table.CALLS | table.CONDITIONALS or (kind is Kind.SCAN and j >= len(_carries(eqn))):
            return set().union(*(made_in(inner, inner.jaxpr.outvars[j]) for inner in jaxprs.children(eqn)))
        if kind in _KEEPS_VALUES | {Kind.CONVERT, Kind.ADD, Kind.PAD, Kind.UPDATE_SLICE}:
            return set().union(*(made_in(body, x) for x in eqn.invars[:2]))
        return {aval_of(var).dtype}

    def narrowest(j: int, own: np.dtype) -> np.dtype:
        found = set().union(*(made_in(body, body.jaxpr.outvars[j]) for body in bodies)) if is_float(own) else set()
        return found.pop() if found in ({np.dtype(jnp.bfloat16)}, {np.dtype(jnp.float16)}) else own

    return [narrowest(j, aval.dtype) for j, aval in enumerate(bodies[0].out_avals)]


def _carries(scan: Eqn) -> range:
    fixed, carried = jax_core.scan_counts(scan)
    return range(fixed, fixed + carried)


def is_float(dtype: np.dtype) -> bool:
    return isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating)


def cast_where_it_lies(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """A weight in `dtype`, on the devices that have it now.

    A `shard_map` needs the weight whole, and the compiler would spread that need back over this cast and the user's.
    """
    return _cast_p.bind(x, dtype=dtype)


class _Casts(dict[tuple[ir.Value, np.dtype], ir.Value]):
    """Those of one module. The compiler gathers a weight once for both passes only if they take the same value."""


def _lower_cast(ctx: mlir.LoweringRuleContext, x: ir.Value, *, dtype: np.dtype) -> list[ir.Value]:
    casts = jax_lowering.of_module(ctx, _Casts)
    if (x, dtype) not in casts:
        # Right after the weight is made, so that any later site can use it.
        is_argument = isinstance(x.owner, ir.Block)
        with ir.InsertionPoint.at_block_begin(x.owner) if is_argument else ir.InsertionPoint.after(x.owner):
            cast = stablehlo.convert(ir.RankedTensorType.get(x.type.shape, mlir.dtype_to_ir_type(dtype)), x)
            if jax.config.jax_use_shardy_partitioner:
                only_forward = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 1)
                cast = sdy.propagation_barrier(cast, only_forward)
        casts[x, dtype] = cast
    return [casts[x, dtype]]


_cast_p = Primitive("statefx_cast_where_it_lies")
_cast_p.def_abstract_eval(lambda aval, *, dtype: aval.update(dtype=dtype))
mlir.register_lowering(_cast_p, _lower_cast, cacheable=False)
