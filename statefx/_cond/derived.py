"""Gives the derivatives of branches, each traced alone, the same outputs."""

from collections.abc import Sequence

from statefx._jaxpr import arrays, compat, jaxprs
from statefx._jaxpr.compat import Aval, Jaxpr


def nonzero(zeros: Sequence[Sequence[bool]]) -> list[bool]:
    """Which outputs are not zero in every branch."""
    return [not all(flags) for flags in zip(*zeros)]


def keep(jaxpr: Jaxpr, wanted: Sequence[bool], avals: Sequence[Aval]) -> Jaxpr:
    """The wanted outputs, in types that all branches share."""
    part = compat.dce(jaxpr, wanted, keep=True)[0]
    if part.out_avals == list(avals):
        return part
    return compat.trace(lambda *xs: arrays.conform_all(jaxprs.run(part, *xs), avals), part.in_avals)
