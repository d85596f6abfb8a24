"""Finds copies in a compiled program. The only reader of HLO text, which is not a stable format."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.\-]+) (?:\(.*\) -> .* )?\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"(pred|[a-z]+(\d+)\w*)\[([\d,]*)\](?:\{([\d,]*))?")
_CALLEES = re.compile(r"(?:calls|to_apply|body|condition|true_computation|false_computation)=%?([\w.\-]+)")
_PLUMBING = ("parameter", "get-tuple-element", "copy", "tuple")


class Copy(NamedTuple):
    argument: str | None  # JAX's name for the argument that the buffer comes from, if that can be told.
    shape: str
    bytes: int
    every_step: bool  # Outside any branch, or in one that only hands the buffer on.


@dataclasses.dataclass
class _Instruction:
    computation: str
    type: str
    opcode: str
    inside: str  # What stands between the brackets.
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.\-]+)", self.inside)

    @property
    def callees(self) -> list[str]:
        listed = re.search(r"branch_computations=\{([^}]*)\}", self.attributes)
        return re.findall(r"[\w.\-]+", listed[1]) if listed else _CALLEES.findall(self.attributes)


class _Program:
    def __init__(self, text: str) -> None:
        self.entry: str | None = None
        self.bodies: dict[str, dict[str, _Instruction]] = {}
        self.roots: dict[str, _Instruction] = {}
        self.callers: dict[str, tuple[_Instruction, int]] = {}
        current = ""
        for line in text.splitlines():
            if match := _COMPUTATION.match(line):
                current = match[2]
                self.bodies[current] = {}
                self.entry = current if match[1] else self.entry
            elif current and (match := _INSTRUCTION.match(line)):
                self.bodies[current][match[2]] = instruction = _Instruction(current, *match.groups()[2:])
                self.callers |= {callee: (instruction, i) for i, callee in enumerate(instruction.callees)}
                if match[1]:
                    self.roots[current] = instruction

    def inputs(self, instruction: _Instruction) -> list[_Instruction]:
        return [self.bodies[instruction.computation][name] for name in instruction.operands]

    def is_copy(self, instruction: _Instruction) -> bool:
        if instruction.opcode == "fusion":
            return [i.opcode for i in self.bodies[instruction.callees[0]].values()] == ["parameter", "copy"]
        return instruction.opcode == "copy"

    def copies(self, computation: str, every_step: bool) -> Iterator[tuple[_Instruction, bool]]:
        for instruction in self.bodies[computation].values():
            if self.is_copy(instruction):
                yield instruction, every_step
            elif instruction.opcode in ("while", "call"):
                for callee in instruction.callees:
                    yield from self.copies(callee, every_step)
            elif instruction.opcode == "conditional":
                found = [list(self.copies(callee, every_step)) for callee in instruction.callees]
                in_all = set.intersection(*({copy.type for copy, always in branch if always} for branch in found))
                for callee, branch in zip(instruction.callees, found):
                    idle = self.handed_on(callee)
                    yield from ((copy, always and copy.type in in_all | idle) for copy, always in branch)

    def handed_on(self, computation: str) -> set[str]:
        """The types of the results that a branch copies from its operand, unchanged."""

        def unchanged(instruction: _Instruction) -> bool:
            plain = instruction.opcode in _PLUMBING or self.is_copy(instruction)
            return plain and all(map(unchanged, self.inputs(instruction)))

        root = self.roots[computation]
        results = self.inputs(root) if root.opcode == "tuple" else [root]
        return {result.type for result in results if self.is_copy(result) and unchanged(result)}

    def argument(self, start: _Instruction, shape: str) -> str | None:
        """Follows a buffer back, through tuples, calls and updates of one shape, to the entry's parameter."""
        stack: list[tuple[_Instruction, tuple[int, ...]]] = [(start, ())]
        seen = set()
        while stack:
            at, path = stack.pop()
            if (id(at), path) in seen or shape not in at.type:
                continue
            seen.add((id(at), path))
            inputs = self.inputs(at)
            if at.opcode == "parameter" and at.computation == self.entry:
                name = re.search(r'op_name="((?:[^"\\]|\\.)*)"', at.attributes)
                return name and name[1].encode("latin-1", "backslashreplace").decode("unicode_escape")
            if at.opcode == "parameter":
                caller, branch = self.callers[at.computation]
                position = 1 + branch if caller.opcode == "conditional" else int(at.inside)
                stack.append((self.inputs(caller)[position], path))
            elif at.opcode == "get-tuple-element":
                stack.append((inputs[0], (int(re.findall(r"index=(\d+)", at.attributes)[0]), *path)))
            elif at.opcode == "tuple" and path:
                stack.append((inputs[path[0]], path[1:]))
            elif at.opcode in ("conditional", "call"):
                stack += [(self.roots[callee], path) for callee in at.callees]
            else:
                stack += [(x, path if at.opcode in ("while", "opt-barrier") else ()) for x in inputs[::-1]]
        return None


def copies(text: str | None, least_bytes: int) -> list[Copy] | None:
    """The copies of at least that size that keep their layout; None if the text cannot be read."""
    try:
        program = _Program(text or "")
        if program.entry not in program.roots:
            return None
        found = []
        for copy, every_step in program.copies(program.entry, True):
            array, source = _ARRAY.match(copy.type), _ARRAY.match(program.inputs(copy)[0].type)
            if array is None or source is None or array[4] != source[4]:
                continue
            count = math.prod(map(int, re.findall(r"\d+", array[3]))) * int(array[2] or 8) // 8
            shape = f"{array[1]}[{array[3]}]"
            if count >= least_bytes:
                found.append(Copy(program.argument(copy, shape), shape, count, every_step))
        return found
    except (KeyError, IndexError, ValueError):
        return None
