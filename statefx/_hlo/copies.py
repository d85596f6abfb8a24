"""Finds what a compiled program copies, in whatever form, and whether it does so on every step."""

import collections
import functools
import logging
from collections.abc import Iterator
from typing import NamedTuple

from statefx._hlo import trails
from statefx._hlo.program import UNREADABLE, ArrayType, Instruction, Path, Program

_log = logging.getLogger("statefx")
_LEAST_FETCH = 1 << 16  # Bytes in one pass, of which a step makes many.


class CompiledCopy(NamedTuple):
    argument: str | None  # JAX's name for the argument that the data comes from, if that can be told.
    shape: str
    bytes: int
    # "copy", or the operation that acts as one; "round trip" for lanes that are fetched, written to in part and put
    # back; "fetch" for lanes that statefx gathers for a branch or a loop to work on.
    how: str
    every_step: bool  # Outside any branch, or in one that only hands the buffer on.


class _Found(NamedTuple):
    array: ArrayType
    argument: Instruction | None
    how: str


def copies(program: Program | None, least_bytes: int, *, is_cpu: bool = False) -> list[CompiledCopy] | None:
    """The copies of at least that size, and the round trips and fetches of lanes; None if that cannot be told."""
    if program is None:
        return None
    try:
        found = list(_Finder(program, least_bytes, is_cpu).within(program.entry, True))
    except UNREADABLE as error:
        _log.info("could not follow the compiled program: %r", error)
        return None
    return [
        CompiledCopy(argument.origin if argument else None, array.shape, array.bytes, how, always and how != "fetch")
        for (array, argument, how), always in found
    ]


class _Finder:
    def __init__(self, program: Program, least_bytes: int, is_cpu: bool) -> None:
        self.program, self.least_bytes = program, least_bytes
        self.disguised: dict[Instruction, list[_Found]] = collections.defaultdict(list)
        followed = trails.Trails(program, is_cpu=is_cpu)
        for move in followed.put_back:
            self._add(move, move.how)
        # Weights that are transposed for a product are only read. State that comes back through a transpose is copied.
        returning = {move for trail in followed.outputs for move in trail.moves}
        for move in followed.moves:
            if self._plain_copies(move.instruction):
                continue
            is_whole = any(2 * move.result.elements >= argument.elements for argument in move.arguments)
            if move in returning and is_whole and self._is_large(move.result.array):
                self._add(move, "transpose" if move.how == "copy" else move.how)
            elif _is_fetch(move):
                self._add(move, "fetch")

    def _add(self, move: trails.Move, how: str) -> None:
        # A select mixes two arguments. It rewrites the one that was donated.
        donated = set(self.program.donors.values())
        argument = min(move.arguments, key=lambda each: (each not in donated, -each.elements, each.number))
        if move.result.array:
            self.disguised[move.instruction].append(_Found(move.result.array, argument, how))

    def _is_large(self, array: ArrayType | None) -> bool:
        return array is not None and array.bytes >= self.least_bytes

    def _plain_copies(self, instruction: Instruction) -> list[tuple[ArrayType, Instruction]]:
        """The large arrays that an instruction duplicates in their own layout. A GPU fuses several such copies."""
        if instruction.opcode == "copy":
            array, source = instruction.array, instruction.inputs[0]
            is_plain = array is not None and source.array is not None and array.layout == source.array.layout
            return [(array, source)] if array and is_plain and self._is_large(array) else []
        if instruction.opcode != "fusion":
            return []
        found = []
        for result in self.program.results(instruction.callees[0]):
            for array, source in self._plain_copies(_behind_bitcasts(result)):
                if (number := _behind_bitcasts(source).number) is not None:
                    found.append((array, instruction.inputs[number]))
        return found

    def _copied_by(self, instruction: Instruction) -> list[_Found]:
        plain = [
            _Found(array, self.program.argument_behind(source, (), (source.array or array).shape), "copy")
            for array, source in self._plain_copies(instruction)
        ]
        return plain + self.disguised.get(instruction, [])

    def within(self, computation: str, every_step: bool) -> Iterator[tuple[_Found, bool]]:
        for instruction in self.program.instructions(computation):
            yield from ((found, every_step) for found in self._copied_by(instruction))
            if instruction.opcode in ("while", "call"):
                yield from self.within(instruction.callees[0], every_step)
            elif instruction.opcode == "conditional":
                yield from self._in_branches(instruction, every_step)

    def _in_branches(self, conditional: Instruction, every_step: bool) -> Iterator[tuple[_Found, bool]]:
        branches = [list(self.within(callee, every_step)) for callee in conditional.callees]
        in_all = set.intersection(*({found.array.shape for found, always in branch if always} for branch in branches))
        for callee, branch in zip(conditional.callees, branches):
            idle = list(self._handed_on(conditional, callee)) if branch else []
            yield from ((found, always and (found.array.shape in in_all or found in idle)) for found, always in branch)

    def _handed_on(self, conditional: Instruction, branch: str) -> Iterator[_Found]:
        """The copies by which a branch leaves state as it is. One that replaces other state is the branch's work."""
        is_tuple = self.program.roots[branch].opcode == "tuple"
        for position, result in enumerate(self.program.results(branch)):
            if self._is_unchanged(result):
                replaced = self._replaced.get((conditional, (position,) if is_tuple else ()))
                yield from (found for found in self._copied_by(result) if not replaced or found.argument in replaced)

    def _is_unchanged(self, instruction: Instruction) -> bool:
        is_plumbing = instruction.opcode in ("parameter", "get-tuple-element", "tuple", "bitcast")
        is_plain = is_plumbing or bool(self._plain_copies(instruction))
        return is_plain and all(map(self._is_unchanged, instruction.inputs))

    @functools.cached_property
    def _replaced(self) -> dict[tuple[Instruction, Path], set[Instruction]]:
        """For each result of a conditional, the donated arguments whose next value it leads to."""
        replaced = collections.defaultdict(set)
        for path, donor in self.program.donors.items():
            if donor.array and self._is_large(donor.array):
                for step in self.program.ancestors(self.program.roots[self.program.entry], path, donor.array.shape):
                    replaced[step].add(donor)
        return replaced


def _is_fetch(move: trails.Move) -> bool:
    is_large = move.result.array is not None and move.result.array.bytes >= _LEAST_FETCH
    # Conditionals and loops are lowered in a name scope that begins so.
    return is_large and move.how in ("gather", "slice") and "statefx." in (move.instruction.origin or "")


def _behind_bitcasts(instruction: Instruction) -> Instruction:
    while instruction.opcode == "bitcast":
        instruction = instruction.inputs[0]
    return instruction
