"""`select`: run every expert on every lane. Where an expert is small beside a lane, each lane looks up its own."""

from collections.abc import Sequence

import jax

from statefx._compat import jax_core
from statefx._cond import unit_axes
from statefx._cond.lowerings import select
from statefx._cost.choice import Price
from statefx._experts import groups
from statefx._experts.dispatch import Dispatch
from statefx._jaxpr import arrays
from statefx._lanes.lowering import Lowering, Target
from statefx._lanes.running import control, levels, profiles


def price(op: Dispatch, target: Target) -> Price:
    if not op.lanes:
        return select.price(op, target)
    level = levels.flattened(op, lanes := target.lanes(op))
    if op.has_tiny_experts:
        seconds = profiles.of(op.branches[0], level, [None] * len(op.out_avals), target.platform).over_all(lanes)
    else:
        cost = groups.profile(op, level, target.platform)
        seconds = op.experts * (cost.over_all(lanes) + lanes * cost.merging)
    return Price(seconds, seconds, select.drawback(op, target))


def emit(op: Dispatch, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
    if op.has_tiny_experts:
        return select.emit(op.with_bodies(unit_axes.not_summed), index, operands)
    task, outs = groups.start(op, operands)

    def one_expert(expert: jax.Array, outs: list[jax.Array]) -> list[jax.Array]:
        expert = arrays.vary(expert, jax_core.varying(jax.typeof(index)))
        return task.on_all(index == expert, groups.operands_for(op, operands, expert), outs)

    return arrays.conform_all(control.repeat(op.experts, one_expert, outs), op.result_avals())


LOWERING = Lowering[Dispatch](
    name="select",
    applies=lambda _: True,
    obstacle=select.obstacle,
    price=price,
    emitter=lambda op, target: select.emitter(op, target, emit),
    skips=False,
)
