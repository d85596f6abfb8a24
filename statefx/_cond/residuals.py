"""Splits a conditional in two, the first handing the second what the taken branch has computed."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import DropVar

from statefx._cost import work
from statefx._jaxpr import analysis, arrays, compat, devices, jaxprs
from statefx._jaxpr.compat import Aval, Eqn, Jaxpr

_FEW = 64  # Rows are few if their array is this many times larger.


class Halves(NamedTuple):
    early: tuple[Jaxpr, ...]  # operands -> outputs, saved
    late: tuple[Jaxpr, ...]  # operands, late operands, saved -> late outputs
    saved: list[Aval]


def pass_on(pairs: Sequence[tuple[Jaxpr, Jaxpr]], outputs: int, axes: frozenset[Any]) -> Halves:
    """Each pair is `operands -> outputs, residuals` and `residuals, late operands -> late outputs`.

    A residual that is an operand is read again. The others are saved, as zeros by a branch that does
    not make them. `axes` are those of a `shard_map` over which the index varies.
    """
    origins = [analysis.sources(early)[outputs:] for early, _ in pairs]
    slots = [(b, r) for b, own in enumerate(origins) for r, i in enumerate(own) if i is None]
    avals = [pairs[b][0].out_avals[outputs + r] for b, r in slots]
    saved = [compat.with_varying(aval, compat.varying(aval) | axes) for aval in avals]
    operands, late_operands = pairs[0][0].in_avals, pairs[0][1].in_avals[len(origins[0]) :]
    given = len(operands) + len(late_operands)

    def early(b: int, *xs: Any) -> list[Any]:
        outs = jaxprs.run(pairs[b][0], *xs)
        own = [outs[outputs + r] if c == b else arrays.zeros(aval) for (c, r), aval in zip(slots, avals)]
        return [*outs[:outputs], *arrays.conform_all(own, saved)]

    def late(b: int, *xs: Any) -> list[Any]:
        kept, jaxpr = dict(zip(slots, xs[given:])), pairs[b][1]
        residuals = [kept[b, r] if i is None else xs[i] for r, i in enumerate(origins[b])]
        return jaxprs.run(jaxpr, *map(devices.retype, residuals, jaxpr.in_avals), *xs[len(operands) : given])

    return Halves(
        tuple(compat.trace(functools.partial(early, b), operands) for b in range(len(pairs))),
        tuple(compat.trace(functools.partial(late, b), [*operands, *late_operands, *saved]) for b in range(len(pairs))),
        saved,
    )


def save_reads(branches: Sequence[Jaxpr], moving: Sequence[bool], axes: frozenset[Any]) -> Halves | None:
    """Saves a few rows that are looked up in a large operand without a tangent; `late` reads them instead.

    Looking them up again would keep the whole operand: a copy if it is written later, and in a scan
    one for each step.
    """
    found = [_lookups(branch, moving) for branch in branches]
    tables = [size for lookups in found for _, size in lookups]
    rows = sum(arrays.nbytes(var.aval) for lookups in found for eqn, _ in lookups for var in eqn.outvars)
    if not tables or rows * _FEW > min(tables):
        return None
    pairs = []
    for branch, lookups in zip(branches, found):
        inputs = [*(var for eqn, _ in lookups for var in eqn.outvars), *branch.jaxpr.invars]
        rest = [eqn for eqn in branch.eqns if not any(eqn is lookup for lookup, _ in lookups)]
        early = compat.with_body(branch, outvars=[*branch.jaxpr.outvars, *inputs])
        pairs.append((early, compat.with_body(branch, invars=inputs, eqns=rest)))
    return pass_on(pairs, len(branches[0].out_avals), axes)


def _lookups(branch: Jaxpr, moving: Sequence[bool]) -> list[tuple[Eqn, int]]:
    """The equations that take a little from a large operand at a computed place, and that operand's bytes."""
    sizes = {var: size for var in branch.jaxpr.invars if (size := arrays.nbytes(var.aval)) >= work.LARGE}
    if not sizes:
        return []
    moved, computed = set(arrays.pick(branch.jaxpr.invars, moving)), set(branch.jaxpr.invars)
    lookups = []
    for eqn in branch.eqns:
        inputs = jaxprs.variables(eqn.invars)
        size = max((sizes.get(var, 0) for var in inputs), default=0)
        is_small = all(0 < arrays.nbytes(v.aval) * _FEW <= size and not isinstance(v, DropVar) for v in eqn.outvars)
        if not moved.isdisjoint(inputs):
            moved.update(eqn.outvars)
        elif size and is_small and any(var in computed and var not in sizes for var in inputs):
            lookups.append((eqn, size))
        if not computed.isdisjoint(inputs):
            computed.update(eqn.outvars)
    return lookups
