"""Follows a step's arguments to its outputs, to tell state from what is only read."""

from collections.abc import Collection, Iterable, Sequence

import jax

from statefx._compat.jax_core import Atom, Eqn, Jaxpr, aval_of
from statefx._jaxpr import arrays, dataflow, jaxprs, table
from statefx._jaxpr.table import Kind

# For one value: the positions of arguments, each with the share of the value that is that argument's own elements.
# A share of 0 stands for a value that is computed from the argument, element by element.
Shares = dict[int, float]

_MOST = 0.5


def of_outputs(jaxpr: Jaxpr, positions: Collection[int]) -> list[dict[int, bool]]:
    """For each output, those of these arguments that it descends from, each with whether most of it is kept."""
    outputs = _Lineage().outputs(jaxpr, [{i: 1.0} if i in positions else {} for i in range(len(jaxpr.in_avals))])
    return [{i: shares[i] >= _MOST for i in _ancestors(shares)} for shares in outputs]


def _ancestors(shares: Shares) -> list[int]:
    """An argument that gave only a few rows was merely read."""
    return [i for i, share in shares.items() if share == 0 or share >= _MOST]


class _Lineage(dataflow.Analysis[Shares]):
    def __init__(self) -> None:
        self.nothing = {}

    def transfer(self, eqn: Eqn, operands: list[Shares]) -> list[Shares]:
        if not any(operands):
            return []
        if bodies := _bodies(eqn):
            # A body takes the last operands and gives the last results: an index or a loop's test comes first.
            outputs = [self.outputs(body, operands[len(operands) - len(body.in_avals) :]) for body in bodies]
            return [_largest(each[j] for each in outputs) for j in range(-len(eqn.outvars), 0)]
        if table.of(eqn).effort == 0 and len(eqn.outvars) == len(operands) > 1:  # It is a barrier or the like.
            return operands
        return [_result(eqn, operands, _size(var)) for var in eqn.outvars]


def _bodies(eqn: Eqn) -> list[Jaxpr]:
    """The jaxprs that give an equation's results. That of a scatter or a reduction only combines two elements."""
    if table.kind(eqn) in table.WRITES | {Kind.REDUCE}:
        return []
    dtypes = [getattr(var.aval, "dtype", None) for var in eqn.outvars]
    return [
        body
        for body in jaxprs.children(eqn)
        if len(body.in_avals) <= len(eqn.invars)
        and [getattr(aval, "dtype", None) for aval in body.out_avals[-len(dtypes) :]] == dtypes
    ]


def _result(eqn: Eqn, operands: Sequence[Shares], size: int) -> Shares:
    row = table.of(eqn)
    if row.kind in table.PRODUCTS or not size:
        return {}
    sized = list(zip(operands, map(_size, eqn.invars)))
    computed = {i: 0.0 for shares, own in sized if own == size for i in _ancestors(shares)}
    has_ref = any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in (*eqn.invars, *eqn.outvars))
    kept: Shares = {}
    if row.kind is Kind.SELECT:
        kept = _largest(operands[1:])
    elif row.kind in table.WRITES | {Kind.SLICE, Kind.DYNAMIC_SLICE} or has_ref:
        kept = operands[0]
    elif row.effort == 0:  # It only moves elements, so each operand counts for the part of the result that it fills.
        for shares, own in sized:
            kept.update({i: kept.get(i, 0) + share * min(1, own / size) for i, share in shares.items()})
    return computed | {i: share for i, share in kept.items() if share}


def _largest(options: Iterable[Shares]) -> Shares:
    largest: Shares = {}
    for shares in options:
        largest.update({i: max(share, largest.get(i, 0)) for i, share in shares.items()})
    return largest


def _size(atom: Atom) -> int:
    return arrays.size(aval_of(atom)) if hasattr(atom.aval, "shape") else 0
