"""What tuning cannot time, since it gives zeros for the result of an `io_callback` and may have no other effect."""

from collections.abc import Iterator, Sequence

from statefx._compat import jax_callbacks, jax_core
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._cost.call_sites import CallSite, site_of
from statefx._jaxpr import effects, jaxprs, source, table
from statefx._jaxpr.table import Kind

# The bodies of these take the equation's last operands, and give its results.
_TRANSPARENT = table.CALLS | table.CONDITIONALS | table.CUSTOM_RULES | {Kind.SCAN, Kind.SHARD_MAP}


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
    for eqn, callback, _ in _Reach(jaxpr):
        if needs_real_inputs(eqn):
            raise ValueError(
                f"tune fires no callbacks, but the result of the io_callback at {source.of(callback)} reaches "
                f"{eqn.primitive.name} at {source.of(eqn)}, which might hang or fail on a made-up value. Pass that "
                "result to the step as an argument, or choose with strategy= or rate=."
            )


def steered_sites(jaxpr: Jaxpr) -> set[CallSite]:
    """The conditionals whose predicates depend on the result of a callback."""
    return {site for eqn, _, is_first in _Reach(jaxpr) if is_first and (site := site_of(eqn))}


class _Reach:
    """Lists each equation that takes a made-up value, the callback behind it, and whether it is the first operand."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._found: list[tuple[Eqn, Eqn, bool]] = []
        self._follow(jaxpr, [None] * len(jaxpr.in_avals))

    def __iter__(self) -> Iterator[tuple[Eqn, Eqn, bool]]:
        return iter(self._found)

    def _follow(self, jaxpr: Jaxpr, inputs: Sequence[Eqn | None]) -> list[Eqn | None]:
        """For each output and then each input, which may be a Ref, the callback on which it depends."""
        origins = {id(var): origin for var, origin in zip(jaxpr.jaxpr.invars, inputs)}
        for eqn in jaxpr.eqns:
            operands = [origins.get(id(atom)) for atom in eqn.invars]
            if any(operands) or any(map(_makes_up_a_result, jaxprs.with_inner(eqn))):
                origins.update(zip(map(id, jaxprs.changed_by(eqn)), self._through(eqn, operands)))
        return [origins.get(id(atom)) for atom in (*jaxpr.jaxpr.outvars, *jaxpr.jaxpr.invars)]

    def _through(self, eqn: Eqn, operands: list[Eqn | None]) -> list[Eqn | None]:
        """The callback behind each of the values that an equation changes."""
        kind, changed = table.kind(eqn), len(jaxprs.changed_by(eqn))
        origin = eqn if _makes_up_a_result(eqn) else _first(operands)
        if kind in _TRANSPARENT and changed == len(eqn.outvars):
            results = self._through_bodies(eqn, operands)
        else:
            bodies = jaxprs.children(eqn)
            origin = origin or _first([x for body in bodies for x in self._follow(body, [None] * len(body.in_avals))])
            for body in bodies:
                self._follow(body, [origin] * len(body.in_avals))
            results = [origin] * changed
        if origin:
            self._found.append((eqn, origin, any(operands[:1])))
        return results

    def _through_bodies(self, eqn: Eqn, operands: list[Eqn | None]) -> list[Eqn | None]:
        kind = table.kind(eqn)
        index = operands[0] if kind in table.CONDITIONALS else None
        # A branch that a made-up index picks runs on operands that it may not be meant for.
        given = [each or index for each in operands]
        outputs = [self._follow(body, given[len(given) - len(body.in_avals) :]) for body in jaxprs.children(eqn)]
        results = [_first([index, *(each[j] for each in outputs)]) for j in range(len(eqn.outvars))]
        if kind is Kind.SCAN:
            fixed, carried = jax_core.scan_counts(eqn)
            carry = [old or new for old, new in zip(operands[fixed : fixed + carried], results)]
            if any(new is not old for new, old in zip(carry, operands[fixed:])):
                return self._through_bodies(eqn, [*operands[:fixed], *carry, *operands[fixed + carried :]])
        return results


def _makes_up_a_result(eqn: Eqn) -> bool:
    return jax_callbacks.has_stand_in(eqn) and bool(eqn.outvars)


def _first(origins: Sequence[Eqn | None]) -> Eqn | None:
    return next(filter(None, origins), None)
