"""`cond`: with one index, run the one branch that is taken."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from statefx._compat import jax_core
from statefx._compat.jax_core import Jaxpr
from statefx._cond import prices
from statefx._cond.conditional import Conditional
from statefx._cost import work
from statefx._jaxpr import analysis, arrays
from statefx._lanes import shards
from statefx._lanes.in_place import memory, write_order
from statefx._lanes.lowering import Lowering, Target
from statefx._lanes.operation import Emitter
from statefx._lanes.running import control, passes


def emit(
    cond: Conditional, index: jax.Array, operands: Sequence[jax.Array], *, pins_layout: bool = False
) -> list[jax.Array]:
    index = cond.branch_of(index).astype(jnp.int32)
    funs = [functools.partial(_run, cond, branch, pins_layout) for branch in cond.branches]
    aliases = [i if work.is_worth_keeping_in_place(aval) else None for i, aval in zip(cond.aliases(), cond.out_avals)]
    if len(funs) == 1 or not jax_core.CONDITIONALS_COPY or all(alias is None for alias in aliases):
        return control.switch(index, funs, *operands)

    # This XLA keeps state in place only through a conditional of two branches, whose first leaves it alone.
    idle = [all(alias in (None, i) for alias, i in zip(aliases, analysis.sources(b))) for b in cond.branches]
    if len(funs) == 2 and any(idle):
        return control.switch(index, funs, *operands) if idle[0] else control.switch(1 - index, funs[::-1], *operands)

    def in_place(b: int, outs: list[jax.Array]) -> list[jax.Array]:
        return funs[b](*passes.current(operands, aliases, outs))

    outs = cond.starting_outputs(aliases, operands)
    for b in range(len(funs)):
        outs = control.when(index == b, functools.partial(in_place, b), outs)
    return outs


def _run(cond: Conditional, branch: Jaxpr, pins_layout: bool, *operands: jax.Array) -> list[jax.Array]:
    aliases = cond.written_aliases()
    outs = write_order.run(write_order.with_reads_first(branch, aliases), operands, aliases)
    outs = arrays.conform_all(outs, cond.out_avals)
    if not pins_layout:
        return outs
    # New state would take the layout of what it is computed from, and XLA would then transpose it on every step,
    # whichever branch is taken. So it is pinned to row-major.
    results = zip(outs, cond.aliases(), analysis.sources(branch), cond.out_avals)
    return [
        memory.row_major(x) if i not in (None, source) and work.is_large(aval) else x for x, i, source, aval in results
    ]


def emitter(cond: Conditional, target: Target) -> Emitter:
    missing = prices.missing_kernels(cond, target) if target.is_gpu else 0

    def padded(cond: Conditional, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
        return emit(cond, control.after_kernels(index, missing), operands, pins_layout=target.is_gpu)

    return shards.each(padded, target.placement)


LOWERING = Lowering[Conditional](
    name="cond", applies=lambda cond: not cond.lanes, price=prices.of_one_branch, emitter=emitter
)
