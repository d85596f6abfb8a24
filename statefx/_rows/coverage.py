"""How much of a split jaxpr's work is skipped, and which equation keeps the most on the batch."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from statefx._compat.jax_core import Eqn
from statefx._cost import work
from statefx._jaxpr import jaxprs
from statefx._rows.layouts import WHOLE
from statefx._rows.split import Split


class Coverage(NamedTuple):
    """FLOPs for the whole batch."""

    skipped: float
    kept: dict[Eqn, float]  # By the equation that is not row-wise, and so needs that work on all lanes.

    @property
    def share(self) -> float:
        total = self.skipped + sum(self.kept.values())
        return self.skipped / total if total else 1.0


def of_all(splits: Sequence[Split]) -> Coverage:
    each = list(map(of, splits))
    return Coverage(sum(x.skipped for x in each), {eqn: flops for x in each for eqn, flops in x.kept.items()})


def of(split: Split) -> Coverage:
    skipped = sum(work.of_eqn(eqn).flops for eqn in split.steps)
    kept: dict[Eqn, float] = collections.defaultdict(float)
    for eqn, opened in split.opened.items():
        for inner in map(of, opened.bodies):
            skipped += inner.skipped * work.repeats(eqn)
            for cause, flops in inner.kept.items():
                kept[cause] += flops * work.repeats(eqn)
    causes: dict[object, Eqn] = {}
    for eqn in split.whole:  # From the last to the first, so the last cause wins: mending an earlier one gains nothing.
        needed = (causes[var] for var in eqn.outvars if var in causes and split.wanted.get(var) is WHOLE)
        cause = next(needed, eqn)
        kept[cause] += work.of_eqn(eqn).flops
        for var in jaxprs.variables(eqn.invars):
            causes.setdefault(var, cause)
    return Coverage(skipped, dict(kept))
