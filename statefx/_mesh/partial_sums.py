"""Puts off a backward pass's sums over devices until the branch, which only some devices take, has ended.

The gradient of a replicated weight is a sum over the devices. In the branch each device has only its own term, a
*partial sum*, and the terms are added afterwards. That is right as long as the branch is linear in them, as all of
JAX's own backward rules are. A `custom_vjp` rule need not be:

    return psum(x.T @ g), g @ w.T        the sum can wait
    return g / sqrt(psum(g * g))         it cannot, so the rule is refused
"""

import enum
from collections.abc import Hashable, Sequence

from jax.extend.core import Var

from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import analysis, arrays, dataflow, jaxprs, source, table
from statefx._jaxpr.table import Kind, Linear
from statefx._mesh import casts, collectives

# Of these the table says exactly where they are linear. Of other kinds, such as a gather, it may only not say.
_ELEMENTWISE = table.ARITHMETIC | table.PRODUCTS | {Kind.POINTWISE, Kind.REDUCE, Kind.CONVERT}


class _Role(enum.IntEnum):
    """What a value of the backward pass is. A result has the greatest role among its operands."""

    PRIMAL = 0
    COTANGENT = 1
    PARTIAL_SUM = 2


def deferred(backward: Jaxpr, cotangents: int, axes: frozenset[Hashable], what: str) -> Jaxpr:
    """A transposed branch, whose last inputs are `cotangents`, with no sum over `axes`. `what` names it in errors."""
    inputs = [_Role.PRIMAL] * (len(backward.in_avals) - cotangents) + [_Role.COTANGENT] * cotangents
    for axis in axes:
        flow = _Flow(axis)
        flow.facts(backward, inputs)
        if flow.misuses:
            eqn = flow.misuses[0]
            raise ValueError(
                f"{what} has a backward rule that needs a finished sum over the devices of mesh axis {axis!r}, for "
                f"{eqn.primitive.name} at {source.of(eqn, 'a line of the rule')}. But they may differ in whether they "
                "run it, so that collective would wait for devices that never come. Call the function that has this "
                f"rule outside, or make the predicate the same on those devices with jax.lax.pmax(..., {axis!r})."
            )
    return casts.keep_local(casts.keep_local(backward, axes), axes, Kind.SUM_DEVICES)


class _Flow(dataflow.Analysis[_Role]):
    """Follows the partial sums over one axis through a jaxpr."""

    nothing = _Role.PRIMAL

    def __init__(self, axis: Hashable) -> None:
        self.axis = axis
        self.misuses: list[Eqn] = []
        self._zeros: set[Var] = set()

    def facts(self, jaxpr: Jaxpr, inputs: Sequence[_Role]) -> dict[Var, _Role]:
        self._zeros |= analysis.zero_values(jaxpr)
        return super().facts(jaxpr, inputs)

    def on_any_trip(self, eqn: Eqn, operands: Sequence[_Role]) -> list[_Role]:
        known, inputs = len(self.misuses), super().on_any_trip(eqn, operands)
        del self.misuses[known:]  # Only the walk that follows knows all that is partial.
        return inputs

    def transfer(self, eqn: Eqn, operands: list[_Role]) -> list[_Role]:
        kind, bodies, role = table.kind(eqn), jaxprs.children(eqn), max(operands, default=_Role.PRIMAL)
        if kind is Kind.RETYPE and role is not _Role.PRIMAL:
            if self.axis in eqn.params["drop"]:
                return [_Role.PARTIAL_SUM]
            return [_Role.COTANGENT if self.axis in eqn.params["add"] else role]
        if kind is Kind.SUM_DEVICES and self.axis in eqn.params["axes"]:
            if role is _Role.PRIMAL or eqn.params.get("axis_index_groups") is not None:
                self.misuses.append(eqn)
            return [_Role.PARTIAL_SUM] * len(eqn.outvars)
        if kind is not Kind.SHARD_MAP and (results := self.through_bodies(eqn, operands)) is not None:
            return results
        partial = [each is _Role.PARTIAL_SUM for each in operands]
        hides_sum = any(any(collectives.between_devices(body, [self.axis])) for body in bodies)
        if hides_sum or (any(partial) and not self._is_linear(eqn, partial)):
            self.misuses.append(eqn)
        return [role] * len(eqn.outvars)

    def _is_linear(self, eqn: Eqn, partial: list[bool]) -> bool:
        kind, linear = table.kind(eqn), table.of(eqn).linear
        if kind is Kind.VARY:  # Each device would go on with its own term as if it were the sum.
            return self.axis not in eqn.params["axes"]
        if kind not in _ELEMENTWISE:
            return True
        if linear is Linear.ALL and eqn.primitive.name != table.ADD_COTANGENTS:
            # Any other term would be counted once for each device.
            return all(flag or analysis.is_zero(atom, self._zeros) for atom, flag in zip(eqn.invars, partial))
        if linear is Linear.FIRST:
            return not any(partial[1:]) and arrays.is_inexact(eqn.outvars[0].aval)
        return linear is Linear.ALL or (linear is Linear.EACH and sum(partial) == 1)
