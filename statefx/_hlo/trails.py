"""Follows the elements of each argument through a compiled program, to see where they are moved and not computed on.

Not every copy is called `copy`. Here the lanes of a cache are copied twice in order to write one row to each:

    lanes = gather(cache, which)        detached from the argument's buffer
    lanes = scatter(lanes, row)         patched
    cache = scatter(cache, lanes)       put back

A trail says that an array holds elements of arguments. Any arithmetic ends it. An operation inside a fusion only
moves data if the fusion's result is its result, so a move is pending until then.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from statefx._hlo.program import Instruction, Program

_WRITES = ("dynamic-update-slice", "scatter")
_RELABELS = ("bitcast", "opt-barrier", "add-dependency")
_MOVES = {
    "copy": "copy",
    "gather": "gather",
    "slice": "slice",
    "dynamic-slice": "slice",
    "transpose": "transpose",
    "reshape": "transpose",
    "reverse": "transpose",
    "convert": "conversion",
}
_LEAST_PUT_BACK = 1 << 12  # Bytes. Fetching less and putting it back costs no more than the write itself.


class Move(NamedTuple):
    instruction: Instruction  # A fusion, or an operation outside any.
    result: Instruction  # What it makes: the same, or one of the fusion's results.
    how: str
    arguments: frozenset[Instruction]


@dataclasses.dataclass(frozen=True)
class Trail:
    arguments: frozenset[Instruction] = frozenset()  # Empty for an array of constants.
    is_detached: bool = False  # No longer in the argument's own buffer.
    is_fetched: bool = False  # Detached by a gather or a slice.
    is_patched: bool = False  # Written to in part since it was detached.
    pending: str | None = None
    moves: frozenset[Move] = frozenset()  # Those that led here.


Value = Trail | tuple["Value", ...] | None  # None for what was computed.


class Trails:
    def __init__(self, program: Program, *, is_cpu: bool) -> None:
        self.program, self.is_cpu = program, is_cpu
        self.moves: list[Move] = []
        self.put_back: list[Move] = []
        self._fusion: Instruction | None = None
        arguments = {number: Trail(frozenset({each})) for number, each in program.arguments.items()}
        self.outputs = list(_leaves(self._run(program.entry, [arguments.get(n) for n in range(len(arguments))])))

    def _run(self, computation: str, arguments: Sequence[Value]) -> Value:
        values: dict[Instruction, Value] = {}
        for instruction in self.program.instructions(computation):
            if instruction.number is not None:
                values[instruction] = arguments[instruction.number]
                continue
            value = self._step(instruction, [values.get(each) for each in instruction.inputs])
            values[instruction] = value if self._fusion else self._stored(value, instruction, instruction)
        return values.get(self.program.roots[computation])

    def _step(self, instruction: Instruction, inputs: list[Value]) -> Value:
        opcode = instruction.opcode
        if opcode in ("constant", "iota", "broadcast"):
            return Trail()
        if opcode == "tuple":
            return tuple(inputs)
        if opcode == "get-tuple-element":
            return inputs[0][instruction.index] if isinstance(inputs[0], tuple) else None
        if opcode in _RELABELS:
            return inputs[0]
        if opcode == "fusion":
            return self._fused(instruction, inputs)
        if opcode in ("call", "while"):
            return self._run(instruction.callees[0], inputs)
        if opcode == "conditional":
            results = [self._run(branch, [operand]) for branch, operand in zip(instruction.callees, inputs[1:])]
            return functools.reduce(_either, results)
        if opcode in _WRITES:
            return self._write(instruction, inputs)
        if opcode == "select":
            return self._select(instruction, inputs[1], inputs[2])
        if opcode in ("concatenate", "pad"):
            bulk = (x for x, each in zip(inputs, instruction.inputs) if 2 * each.elements >= instruction.elements)
            return _moved(next(bulk, None), "concatenation")
        return _moved(inputs[0], _MOVES[opcode]) if opcode in _MOVES else None

    def _fused(self, fusion: Instruction, inputs: list[Value]) -> Value:
        outer, self._fusion = self._fusion, self._fusion or fusion
        value = self._run(fusion.callees[0], inputs)
        self._fusion = outer
        if outer is None and isinstance(value, tuple):
            return tuple(self._stored(x, fusion, at) for x, at in zip(value, self.program.results(fusion.callees[0])))
        return value

    def _stored(self, value: Value, instruction: Instruction, result: Instruction) -> Value:
        if not isinstance(value, Trail) or value.pending is None:
            return value
        self.moves.append(move := Move(instruction, result, value.pending, value.arguments))
        return dataclasses.replace(value, pending=None, moves=value.moves | {move})

    def _write(self, write: Instruction, inputs: list[Value]) -> Value:
        position = 1 if write.opcode == "dynamic-update-slice" else len(inputs) - 1
        buffer, update = inputs[0], inputs[position]
        if isinstance(update, Trail) and update.is_patched:
            self._note_put_back(write, write.inputs[position], update)
        if not isinstance(buffer, Trail) or write.array is None:
            return None
        is_partial = 2 * write.inputs[position].elements <= write.elements
        return dataclasses.replace(buffer, is_patched=buffer.is_detached and (is_partial or buffer.is_patched))

    def _select(self, select: Instruction, first: Value, second: Value) -> Value:
        if not isinstance(first, Trail) or not isinstance(second, Trail):
            return None
        both = Trail(first.arguments | second.arguments, moves=first.moves | second.moves)
        if not both.arguments:
            return both
        is_patched = first.is_patched or second.is_patched
        for patched, original in (first, second), (second, first):
            if patched.is_patched and patched.arguments == original.arguments and not original.is_detached:
                self._note_put_back(select, select, patched)
                return both
        # For a CPU, LLVM tests such a predicate once for each row, and drops the stores that would change nothing.
        keeps_buffer = any(trail.arguments and not trail.is_detached for trail in (first, second))
        if self.is_cpu and keeps_buffer and select.inputs[0].is_uniform_in_rows:
            return both
        return dataclasses.replace(both, is_detached=True, is_patched=is_patched, pending="select")

    def _note_put_back(self, instruction: Instruction, piece: Instruction, trail: Trail) -> None:
        if piece.array and piece.array.bytes >= _LEAST_PUT_BACK:
            self.put_back.append(Move(self._fusion or instruction, piece, "round trip", trail.arguments))


def _moved(value: Value, how: str) -> Value:
    if not isinstance(value, Trail):
        return None
    if not value.arguments:
        return value
    value = dataclasses.replace(value, is_detached=True, pending=value.pending or how)
    # A patch counts from the first fetch on. XLA may expand the scatter that puts lanes back into a loop of slices.
    if how in ("gather", "slice") and not value.is_fetched:
        return dataclasses.replace(value, is_fetched=True, is_patched=False)
    return value


def _either(first: Value, second: Value) -> Value:
    """What comes out of one of two branches."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return tuple(map(_either, first, second))
    if not isinstance(first, Trail) or not isinstance(second, Trail):
        return first or second
    held = [trail for trail in (first, second) if trail.arguments]
    return Trail(
        first.arguments | second.arguments,
        is_detached=bool(held) and all(trail.is_detached for trail in held),
        is_fetched=first.is_fetched or second.is_fetched,
        is_patched=first.is_patched or second.is_patched,
        moves=first.moves | second.moves,
    )


def _leaves(value: Value) -> Iterator[Trail]:
    if isinstance(value, Trail):
        yield value
    for part in value if isinstance(value, tuple) else ():
        yield from _leaves(part)
