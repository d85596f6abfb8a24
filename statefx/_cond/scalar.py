"""Lowerings for one index."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from statefx._cond.conditional import Conditional
from statefx._cost.work import IN_PLACE
from statefx._jaxpr import analysis, arrays, compat, jaxprs


def when(pred: jax.Array, update: Callable[[list[Any]], list[Any]], values: list[Any]) -> list[Any]:
    """Updates `values` in place if `pred`. The no-op comes first, which every XLA keeps free."""
    return lax.switch(pred.astype(jnp.int32), [lambda xs: xs, update], values)


def read_from(carry: Sequence[Any], aliases: Sequence[int | None], operands: Sequence[Any]) -> list[Any]:
    """The operands, with those that live on as outputs taken from `carry`, so that there is one buffer."""
    current = list(operands)
    for value, alias in zip(carry, aliases):
        if alias is not None:
            current[alias] = value
    return current


def starting_values(cond: Conditional, aliases: Sequence[int | None], operands: Sequence[Any]) -> list[Any]:
    avals = cond.result_avals()
    return [arrays.zeros(a) if i is None else arrays.conform(operands[i], a) for a, i in zip(avals, aliases)]


def switch(cond: Conditional, index: jax.Array, operands: Sequence[Any]) -> list[Any]:
    """Runs the one branch that is taken."""
    index = index.astype(jnp.int32)
    funs = [functools.partial(_run, cond, b) for b in range(len(cond.branches))]
    aliases = [i if arrays.nbytes(aval) >= IN_PLACE else None for i, aval in zip(cond.aliases(), cond.out_avals)]
    if not compat.CONDITIONALS_COPY or all(alias is None for alias in aliases):
        return lax.switch(index, funs, *operands)
    kept = [analysis.sources(branch) for branch in cond.branches]
    idle = [all(alias in (None, i) for alias, i in zip(aliases, sources)) for sources in kept]
    if len(funs) == 2 and any(idle):
        return lax.switch(index, funs, *operands) if idle[0] else lax.switch(1 - index, funs[::-1], *operands)
    outs = starting_values(cond, aliases, operands)
    for b, fun in enumerate(funs):
        outs = when(index == b, lambda carry, fun=fun: fun(*read_from(carry, aliases, operands)), outs)  # type: ignore[misc]
    return outs


def select(cond: Conditional, index: jax.Array, operands: Sequence[Any]) -> list[Any]:
    """Runs every branch and picks."""
    outs = _run(cond, 0, *operands)
    for b in range(1, len(cond.branches)):
        taken = takes(index, b)
        outs = [arrays.where(taken, new, old) for new, old in zip(_run(cond, b, *operands), outs)]
    return outs


def takes(index: jax.Array, b: int) -> jax.Array:
    if index.dtype == jnp.bool_:
        return index if b else ~index
    return index == b


def _run(cond: Conditional, b: int, *operands: Any) -> list[Any]:
    return arrays.conform_all(jaxprs.run(cond.branches[b], *operands), cond.out_avals)
