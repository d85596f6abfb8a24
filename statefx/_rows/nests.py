"""How values pass between an equation and the jaxprs that it holds.

A port is one such way. A scan's carry is one port: it is an operand, an input and an output of the body, and a result.
All the values at a port must have their lanes in the same place.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from statefx._compat import jax_core, jax_hijax
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import jaxprs, table
from statefx._jaxpr.table import Kind
from statefx._rows import layouts
from statefx._rows.layouts import Need

Port = Hashable
STEERING = "steering"  # The port of a conditional's index, or of a loop's flag.


class Body(NamedTuple):
    jaxpr: Jaxpr
    ins: Sequence[Port]
    outs: Sequence[Port]


class End(NamedTuple):
    """An operand or a result."""

    port: Port
    outer_dims: Sequence[int] = ()  # Those that the bodies do not see, such as the one that a scan goes along.


class Nest(NamedTuple):
    bodies: Sequence[Body]
    operands: Sequence[End]
    results: Sequence[End]

    def settled(
        self, needs: dict[Port, Need], inputs_for: Callable[[Jaxpr, list[Need]], Sequence[Need]]
    ) -> dict[Port, Need]:
        """What is needed at every port, from what is needed at some. A carry can take several rounds."""
        needs, before = dict(needs), None
        while needs != before:
            before = dict(needs)
            for body in self.bodies:
                for port, need in zip(body.ins, inputs_for(body.jaxpr, list(map(needs.get, body.outs)))):
                    needs[port] = layouts.joined(needs.get(port), need)
        return needs


def of(eqn: Eqn) -> Nest | None:
    """None for an equation that holds no jaxpr, or one that statefx cannot follow values through."""
    kind, bodies = table.kind(eqn), jaxprs.children(eqn)
    operands, results = list(range(len(eqn.invars))), [("result", j) for j in range(len(eqn.outvars))]
    ends = lambda ports: list(map(End, ports))
    if kind in table.CALLS | table.CUSTOM_RULES | {Kind.SHARD_MAP} or jax_hijax.is_numpy_function(eqn):
        return Nest([Body(bodies[0], operands, results)], ends(operands), ends(results))
    if kind is Kind.SCAN:
        fixed, carried = jax_core.scan_counts(eqn)
        outs = [*operands[fixed : fixed + carried], *results[carried:]]
        scanned = lambda ports, start: [End(port, (0,) * (i >= start)) for i, port in enumerate(ports)]
        return Nest([Body(bodies[0], operands, outs)], scanned(operands, fixed + carried), scanned(outs, carried))
    if kind is Kind.WHILE:
        tested, carry = eqn.params["cond_nconsts"], operands[len(operands) - len(results) :]
        test = Body(eqn.params["cond_jaxpr"], [*operands[:tested], *carry], [STEERING])
        return Nest([test, Body(eqn.params["body_jaxpr"], operands[tested:], carry)], ends(operands), ends(carry))
    if kind in table.CONDITIONALS | {Kind.LOOP}:
        return _steered(eqn, bodies, operands[1:], results)
    if eqn.primitive.name == table.LINEAR_SOLVE:
        return _linear_solve(eqn, operands, results)
    return None


def _steered(eqn: Eqn, bodies: Sequence[Jaxpr], operands: Sequence[Port], results: Sequence[Port]) -> Nest | None:
    """A conditional, or statefx's loop. statefx's own have levels of lanes, and bodies that are for one of those."""
    levels = eqn.params.get("lanes", ())
    if eqn.params.get("expert_axes") or eqn.params.get("manual_axes") or any(None in each.out_axes for each in levels):
        return None  # Its lanes travel between devices, or are summed.
    outs = results
    if table.kind(eqn) is Kind.LOOP:
        results = operands[len(operands) - len(results) :]
        outs = [STEERING, *results]

    def ends(ports: Sequence[Port], axes: Sequence[Sequence[int | None]]) -> list[End]:
        found = [level_dims([each[i] for each in axes]) for i in range(len(ports))]
        return [End(port, [dim for dim in dims if dim is not None]) for port, dims in zip(ports, found)]

    return Nest(
        [Body(body, operands, outs) for body in bodies],
        [End(STEERING, range(len(levels))), *ends(operands, [level.in_axes for level in levels])],
        ends(results, [level.out_axes for level in levels]),
    )


def level_dims(axes: Sequence[int | None]) -> list[int | None]:
    """The dimensions that nested `vmap`s map, from their `in_axes`, outermost first."""
    dims: list[int | None] = []
    for axis in axes:
        dims.append(None if axis is None else [d for d in range(axis + len(axes) + 1) if d not in dims][axis])
    return dims


def _linear_solve(eqn: Eqn, operands: list[int], results: Sequence[Port]) -> Nest | None:
    """Each of its jaxprs takes constants of its own and then a vector, and gives a vector."""
    counts = list(eqn.params["const_lengths"])
    vector = operands[sum(counts) :]
    if len(results) != len(vector):
        return None
    consts = [operands[sum(counts[:i]) : sum(counts[: i + 1])] for i in range(len(counts))]
    pairs = zip(eqn.params["jaxprs"], consts)
    bodies = [Body(jax_core.closed(jaxpr), [*own, *vector], vector) for jaxpr, own in pairs if jaxpr is not None]
    return Nest(bodies, list(map(End, operands)), list(map(End, vector)))
