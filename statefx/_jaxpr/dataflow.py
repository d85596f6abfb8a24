"""The one forward dataflow walk: from a fact about each input of a jaxpr to a fact about each of its values.

An analysis says what one equation makes of the facts about its operands. This one finds what some inputs can reach,
also through calls, branches and loops:

    class Reached(Analysis[bool]):
        nothing = False

        def transfer(self, eqn, operands):
            return self.through_bodies(eqn, operands) or [any(operands)] * len(eqn.outvars)

    Reached().outputs(jaxpr, [True, False])
"""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from jax.extend.core import Literal, Var

from statefx._compat import jax_core
from statefx._compat.jax_core import Atom, Eqn, Jaxpr
from statefx._jaxpr import jaxprs, table
from statefx._jaxpr.table import Kind

Fact = TypeVar("Fact")


class Analysis(Generic[Fact]):
    nothing: Fact  # The fact about a literal or a constant.

    def transfer(self, eqn: Eqn, operands: list[Fact]) -> Sequence[Fact]:
        """The facts about `jaxprs.changed_by(eqn)`: its results, and then its Refs. The list may stop short."""
        raise NotImplementedError

    def join(self, facts: Sequence[Fact]) -> Fact:
        """The fact about a value that may be any of several. It must only ever rise, so that a loop's facts settle."""
        ordered: Sequence[Any] = facts
        return max(ordered)

    def facts(self, jaxpr: Jaxpr, inputs: Sequence[Fact]) -> dict[Var, Fact]:
        """The fact about each value. That about a value which is left out is `nothing`."""
        known = dict(zip(jaxpr.jaxpr.invars, inputs))
        for eqn in jaxpr.eqns:
            if results := self.transfer(eqn, self._read(known, eqn.invars)):
                known.update(zip(jaxprs.changed_by(eqn), results))
        return known

    def outputs(self, jaxpr: Jaxpr, inputs: Sequence[Fact]) -> list[Fact]:
        return self._read(self.facts(jaxpr, inputs), jaxpr.jaxpr.outvars)

    def through_bodies(self, eqn: Eqn, operands: Sequence[Fact]) -> list[Fact] | None:
        """The facts about the results of a call, a conditional, a scan or statefx's loop. None for any other equation.

        The fact about an index, or about whether a loop goes on, plays no part.
        """
        kind, bodies = table.kind(eqn), jaxprs.children(eqn)
        if kind in table.CALLS | table.CUSTOM_RULES | {Kind.SHARD_MAP}:
            return self.outputs(bodies[0], operands)
        if kind in table.CONDITIONALS:
            return list(map(self.join, zip(*(self.outputs(branch, operands[1:]) for branch in bodies))))
        if kind not in (Kind.SCAN, Kind.LOOP):
            return None
        inputs, (carry_in, carry_out) = self.on_any_trip(eqn, operands), _carry(eqn)
        return [*inputs[carry_in], *self.outputs(bodies[0], inputs)[carry_out.stop :]]

    def on_any_trip(self, eqn: Eqn, operands: Sequence[Fact]) -> list[Fact]:
        """The facts about the inputs of the body of a scan, or of statefx's loop, after any number of trips."""
        (body,), (carry_in, carry_out) = jaxprs.children(eqn), _carry(eqn)
        inputs = list(operands[len(operands) - len(body.in_avals) :])
        while True:
            carry = list(map(self.join, zip(inputs[carry_in], self.outputs(body, inputs)[carry_out])))
            if carry == inputs[carry_in]:
                return inputs
            inputs[carry_in] = carry

    def _read(self, known: dict[Var, Fact], atoms: Sequence[Atom]) -> list[Fact]:
        return [self.nothing if isinstance(atom, Literal) else known.get(atom, self.nothing) for atom in atoms]


def _carry(eqn: Eqn) -> tuple[slice, slice]:
    """Where the carry lies among the inputs of a body, and among its outputs."""
    if table.kind(eqn) is Kind.SCAN:
        fixed, carried = jax_core.scan_counts(eqn)
        return slice(fixed, fixed + carried), slice(0, carried)
    # The operands of statefx's loop, and the outputs of its body, begin with whether to go on.
    carried = len(eqn.outvars)
    return slice(len(eqn.invars) - 1 - carried, None), slice(1, 1 + carried)
