"""The steps that lowering a conditional and lowering a loop share."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.interpreters import mlir

from statefx._compat import jax_lowering
from statefx._compat.jax_core import Jaxpr
from statefx._cost import cache, schedule
from statefx._cost.calibration import Constants
from statefx._cost.choice import Choice, Planned, Target
from statefx._cost.steering import Occurrence, call_key, inside_lanes, numbered, steering
from statefx._lanes import shards

_log = logging.getLogger("statefx")


class Decision(NamedTuple):
    occurrence: Occurrence
    choice: Choice
    target: Target

    def constants(self) -> Constants:
        return self.target.constants() if self.target.constants else schedule.NOMINAL

    @contextlib.contextmanager
    def emitting(self) -> Iterator[None]:
        """Tells what is lowered meanwhile whether it lies in a pass over lanes."""
        token = inside_lanes.set(self.occurrence.nested or bool(self.occurrence.op.lanes))
        try:
            yield
        finally:
            inside_lanes.reset(token)


def decide(
    ctx: mlir.LoweringRuleContext,
    op: Any,
    bodies: Sequence[Jaxpr],
    choose: Callable[[Occurrence, Target, Planned], Choice],
    *,
    fuses: bool = False,
) -> Decision:
    """Has `choose` pick a lowering for `op`, a `Batched` with a `site`, and tells the log and any report."""
    steer = steering.value
    device = None if jax_lowering.is_export(ctx) else jax_lowering.local_device(ctx)
    key = call_key(ctx, op.site, bodies)
    occurrence = numbered(ctx, Occurrence(key, op, device and cache.device_kind(device), inside_lanes.get()))
    target = Target(
        constants=device and functools.partial(cache.constants_for, device),
        hides_shardings=jax_lowering.hides_shardings(ctx),
        shards=shards.count(op, jax_lowering.operand_avals(ctx)[0]) if op.lanes else 1,
        fuses=fuses,
    )
    plan = (steer.plan or op.site.plan) if device else None
    chosen = choose(occurrence, target, lambda options: plan.lowering_for(occurrence, options) if plan else None)
    _log.info("%s at %s: %s, because %s", occurrence.key, op.site.source, chosen.lowering, chosen.reason)
    if steer.recorder:
        steer.recorder.choices.append((occurrence, chosen, target))
    return Decision(occurrence, chosen, target)
