"""Lowerings for one index."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from statefx._compat import jax_core
from statefx._cond.conditional import Conditional
from statefx._cost.work import IN_PLACE
from statefx._jaxpr import analysis, arrays, jaxprs
from statefx._lanes import buffers, masks, passes, runner


def as_written(cond: Conditional, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """`lax.switch` over the branches as they are."""
    funs = [functools.partial(_run, cond, b) for b in range(len(cond.branches))]
    return lax.switch(cond.branch_of(index).astype(jnp.int32), funs, *operands)


def switch(cond: Conditional, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Runs the one branch that is taken."""
    index = cond.branch_of(index).astype(jnp.int32)
    funs = [functools.partial(_run, cond, b) for b in range(len(cond.branches))]
    aliases = [i if arrays.nbytes(aval) >= IN_PLACE else None for i, aval in zip(cond.aliases(), cond.out_avals)]
    if len(funs) == 1 or not jax_core.CONDITIONALS_COPY or all(alias is None for alias in aliases):
        return lax.switch(index, funs, *operands)
    idle = [all(alias in (None, i) for alias, i in zip(aliases, analysis.sources(b))) for b in cond.branches]
    if len(funs) == 2 and any(idle):
        return lax.switch(index, funs, *operands) if idle[0] else lax.switch(1 - index, funs[::-1], *operands)

    def in_place(b: int, outs: list[jax.Array]) -> list[jax.Array]:
        return funs[b](*passes.current(operands, aliases, outs))

    outs = passes.starting_outputs(cond.out_avals, [False] * len(aliases), aliases, operands)
    for b in range(len(funs)):
        outs = runner.when(index == b, functools.partial(in_place, b), outs)
    return outs


def select(cond: Conditional, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Runs every branch and picks."""
    aliases = written_aliases(cond)
    outs: list[Any] = [None if i is None else operands[i] for i in aliases]
    for b, branch in enumerate(cond.branches):
        taken = takes(cond.branch_of(index), b)
        new = masks.if_live(branch, taken, passes.current(operands, aliases, outs), aliases)
        new = arrays.conform_all(new, cond.out_avals)
        outs = [
            x if old is None or i is not None else arrays.where(taken, x, old) for x, old, i in zip(new, outs, aliases)
        ]
    return outs


def written_aliases(cond: Conditional) -> list[int | None]:
    """The aliases that some branch writes a part of. For the others, a plain select fuses best."""
    aliases = cond.aliases()
    written = zip(*(buffers.written(branch, aliases) for branch in cond.branches))
    return [i if any(flags) else None for i, flags in zip(aliases, written)]


def takes(index: jax.Array, b: int) -> jax.Array:
    if index.dtype == jnp.bool_:
        return index if b else ~index
    return index == b


def _run(cond: Conditional, b: int, *operands: jax.Array) -> list[jax.Array]:
    return arrays.conform_all(jaxprs.run(cond.branches[b], *operands), cond.out_avals)
