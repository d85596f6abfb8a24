"""What tuning cannot time, since it gives zeros for the result of an `io_callback` and may have no other effect."""

from collections.abc import Sequence

from statefx._compat import jax_callbacks, jax_core
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._cost.call_sites import CallSite, site_of
from statefx._jaxpr import dataflow, effects, jaxprs, source, table
from statefx._jaxpr.table import Kind


def needs_real_inputs(eqn: Eqn) -> bool:
    """Whether the equation itself might hang or fail on values that the real step never gives it."""
    return table.of(eqn).hazard is not None and not jax_callbacks.has_stand_in(eqn)


def check(jaxpr: Jaxpr) -> None:
    """Raises if the step cannot be run without its effects."""
    for eqn in jaxprs.distinct_eqns(jaxpr):
        has_effect = any(effects.is_outward(each) and not jax_core.is_check_effect(each) for each in eqn.effects)
        if has_effect and not jaxprs.children(eqn) and not jax_callbacks.has_stand_in(eqn):
            raise ValueError(
                f"tune runs the step many times, and cannot switch off the effect of {eqn.primitive.name} at "
                f"{source.of(eqn)}. Move that call out of the step, or choose with strategy= or rate=."
            )
    for eqn, callback, _ in _made_up_uses(jaxpr):
        if needs_real_inputs(eqn):
            raise ValueError(
                f"tune fires no callbacks, but the result of the io_callback at {source.of(callback)} reaches "
                f"{eqn.primitive.name} at {source.of(eqn)}, which might hang or fail on a made-up value. Pass that "
                "result to the step as an argument, or choose with strategy= or rate=."
            )


def steered_sites(jaxpr: Jaxpr) -> set[CallSite]:
    """The conditionals whose predicates depend on the result of a callback."""
    return {site for eqn, _, is_first in _made_up_uses(jaxpr) if is_first and (site := site_of(eqn))}


class _Origins(dataflow.Analysis[Eqn | None]):
    """The callback on whose made-up result each value depends, if any."""

    nothing = None

    def __init__(self) -> None:
        self.found: list[tuple[Eqn, Eqn, bool]] = []

    def join(self, facts: Sequence[Eqn | None]) -> Eqn | None:
        return next(filter(None, facts), None)

    def transfer(self, eqn: Eqn, operands: list[Eqn | None]) -> Sequence[Eqn | None]:
        if not any(operands) and not any(map(_makes_up_a_result, jaxprs.with_inner(eqn))):
            return []
        kind, changed = table.kind(eqn), len(jaxprs.changed_by(eqn))
        origin = eqn if _makes_up_a_result(eqn) else self.join(operands)
        # A branch that a made-up index picks runs on operands that it may not be meant for.
        index = operands[0] if kind in table.CONDITIONALS else None
        is_plain = changed == len(eqn.outvars) and kind is not Kind.LOOP
        results = self.through_bodies(eqn, [each or index for each in operands]) if is_plain else None
        if results is None:
            # With Refs, or with a number of trips that can change, anything in the equation may reach anything else.
            bodies = jaxprs.children(eqn)
            origin = origin or self.join([x for body in bodies for x in self._leaving(body)])
            for body in bodies:
                self.facts(body, [origin] * len(body.in_avals))
            results = [origin] * changed
        if origin:
            self.found.append((eqn, origin, any(operands[:1])))
        return [index or each for each in results]

    def _leaving(self, body: Jaxpr) -> list[Eqn | None]:
        """The callbacks in a body that reach its outputs, or its inputs, which may be Refs."""
        known = self.facts(body, [None] * len(body.in_avals))
        return list(map(known.get, jaxprs.variables([*body.jaxpr.outvars, *body.jaxpr.invars])))


def _made_up_uses(jaxpr: Jaxpr) -> list[tuple[Eqn, Eqn, bool]]:
    """Each equation that takes a made-up value, the callback behind it, and whether it is the first operand."""
    origins = _Origins()
    origins.facts(jaxpr, [None] * len(jaxpr.in_avals))
    return origins.found


def _makes_up_a_result(eqn: Eqn) -> bool:
    return jax_callbacks.has_stand_in(eqn) and bool(eqn.outvars)
