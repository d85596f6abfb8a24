"""Parses the text of a compiled program. That is not a stable format, so what is not understood raises `Unreadable`.

The text is a list of computations, each a list of instructions in an order that could be run:

    ENTRY %main (m: f32[8,4]) -> f32[8,4] {
      %m = f32[8,4]{1,0} parameter(0), metadata={op_name="memory"}
      ROOT %c = f32[8,4]{1,0} copy(%m)
    }
"""

import codecs
import dataclasses
import functools
import logging
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from statefx._jaxpr import source

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.\-]+) (?:\(.*\) -> .* )?\{$")
# Operands may come with their types, and the layouts of a TPU have brackets: {1,0:T(8,128)}.
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(, [\w\-]+=.*)?$")
_ASSIGNMENT = re.compile(r"\s+(ROOT )?%[\w.\-]+ = ")
_ARRAY = re.compile(r"(pred|[a-z]+(\d+)\w*)\[((?:<=|[\d,])*)\](\{[^}]*\})?")
_CALLEE = re.compile(r"\b(?:calls|to_apply|body|true_computation|false_computation)=%?([\w.\-]+)")
_ALIAS = re.compile(r"\{([\d, ]*)\}: \((\d+), \{\}")

Path = tuple[int, ...]  # Leads through nested tuples to one array.


class Unreadable(Exception):
    pass


UNREADABLE = Unreadable, KeyError, IndexError, ValueError


class ArrayType(NamedTuple):
    shape: str  # Such as "f32[8,4]".
    elements: int
    bytes: int
    layout: str  # On a TPU, with the tiling and the kind of memory.


@dataclasses.dataclass(eq=False)
class Instruction:
    name: str
    computation: str
    type: str
    opcode: str
    inputs: list["Instruction"]
    attributes: str
    number: int | None = None  # Of a parameter.

    @property
    def callees(self) -> list[str]:
        """A conditional's branches in order, a loop's body, or what a call or a fusion runs."""
        listed = re.search(r"branch_computations=\{([^}]*)\}", self.attributes)
        return re.findall(r"[\w.\-]+", listed[1]) if listed else _CALLEE.findall(self.attributes)

    @property
    def array(self) -> ArrayType | None:
        """None for a tuple or a token."""
        return _array_type(match) if (match := _ARRAY.match(self.type)) else None

    @property
    def arrays(self) -> list[ArrayType]:
        """Those of a tuple too."""
        return list(map(_array_type, _ARRAY.finditer(self.type)))

    @property
    def elements(self) -> int:
        return array.elements if (array := self.array) else 0

    @property
    def index(self) -> int:
        """Which element a `get-tuple-element` takes."""
        return int(re.findall(r"\bindex=(\d+)", self.attributes)[0])

    @property
    def is_uniform_in_rows(self) -> bool:
        """Whether this is a broadcast along the last axis."""
        if self.opcode != "broadcast" or self.array is None:
            return False
        kept = re.findall(r"dimensions=\{([\d,]*)\}", self.attributes)[0].split(",")
        return str(self.array.shape.count(",")) not in kept

    @property
    def origin(self) -> str | None:
        """JAX's name for an argument, or the name scopes of an operation."""
        match = re.search(r'op_name="((?:[^"\\]|\\.)*)"', self.attributes)
        return _unescaped(match[1]) if match else None


def parsed(text: str | None) -> "Program | None":
    """None if the text cannot be read."""
    try:
        return Program(text or "")
    except UNREADABLE as error:
        logging.getLogger("statefx").info("could not read the compiled program: %r", error)
        return None


class Program:
    def __init__(self, text: str) -> None:
        self.text, self.entry = text, ""
        self.bodies: dict[str, dict[str, Instruction]] = {}
        self.roots: dict[str, Instruction] = {}
        computation = ""
        for line in text.splitlines():
            if match := _COMPUTATION.match(line):
                computation = match[2]
                self.bodies[computation] = {}
                self.entry = computation if match[1] else self.entry
            elif computation and (match := _INSTRUCTION.match(line)):
                self._add(computation, match)
            elif computation and _ASSIGNMENT.match(line):
                raise Unreadable(line)
        if self.entry not in self.roots:
            raise Unreadable("no entry computation")

        self.callers = {
            callee: (instruction, position)
            for computation in self.bodies
            for instruction in self.instructions(computation)
            for position, callee in enumerate(instruction.callees)
        }
        self.arguments = {each.number: each for each in self.instructions(self.entry) if each.number is not None}
        if self.arguments and not any(argument.origin for argument in self.arguments.values()):
            raise Unreadable("the arguments have no names")
        # For each output that takes over a donated buffer, the argument that gave it.
        self.donors: dict[Path, Instruction] = {
            tuple(map(int, re.findall(r"\d+", path))): self.arguments[int(number)]
            for path, number in _ALIAS.findall(text.partition("\n")[0])
        }

    def _add(self, computation: str, match: re.Match[str]) -> None:
        is_root, name, kind, opcode, inside, attributes = match.groups(default="")
        body = self.bodies[computation]
        inputs = [body[operand] for operand in re.findall(r"%([\w.\-]+)", inside)]
        instruction = Instruction(name, computation, kind, opcode, inputs, attributes)
        if opcode == "parameter":
            instruction.number = int(inside)
        elif opcode.endswith("-done") and inputs:
            instruction = _joined(instruction)
        body[name] = instruction
        if is_root:
            self.roots[computation] = instruction

    def instructions(self, computation: str) -> Iterator[Instruction]:
        return (each for each in self.bodies[computation].values() if not _is_under_way(each))

    @functools.cached_property
    def by_name(self) -> dict[str, Instruction]:
        return {name: each for body in self.bodies.values() for name, each in body.items()}

    def source(self, instruction: Instruction) -> str:
        """The user's file and line behind an instruction, or behind what holds it."""
        frame = re.search(r"\bstack_frame_id=(\d+)", instruction.attributes)
        if found := source.first_outside_libraries(self._stack(int(frame[1]) if frame else 0)):
            return found
        caller = self.callers.get(instruction.computation)
        return self.source(caller[0]) if caller else "unknown"

    def _stack(self, frame: int) -> Iterator[tuple[str, int]]:
        while frame in self._frames:
            file, line, parent = self._frames[frame]
            yield file, line
            frame = parent if parent < frame else 0

    @functools.cached_property
    def _frames(self) -> dict[int, tuple[str, int, int]]:
        """XLA lists files, places and frames ahead of the program. It prints a frame's parent one too high."""
        files = dict(re.findall(r'^(\d+) "(.*)"$', self.text.partition("FunctionNames")[0], re.MULTILINE))
        places = re.findall(r"^(\d+) \{file_name_id=(\d+) .*?\bline=(\d+)", self.text, re.MULTILINE)
        lines = {place: (_unescaped(files[file]), int(line)) for place, file, line in places}
        frames = re.findall(r"^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", self.text, re.MULTILINE)
        return {int(frame): (*lines[place], int(parent) - 1) for frame, place, parent in frames}

    def results(self, computation: str) -> list[Instruction]:
        root = self.roots[computation]
        return root.inputs if root.opcode == "tuple" else [root]

    def ancestors(self, start: Instruction, path: Path, shape: str) -> Iterator[tuple[Instruction, Path]]:
        """Follows a buffer back through tuples, calls and any operation on arrays of one shape, first operand first."""
        stack, seen = [(start, path)], set()
        while stack:
            at, path = step = stack.pop()
            if step in seen or shape not in at.type:
                continue
            seen.add(step)
            yield step
            if at.number is not None and at.computation != self.entry:
                caller, branch = self.callers[at.computation]
                stack.append((caller.inputs[1 + branch if caller.opcode == "conditional" else at.number], path))
            elif at.opcode == "get-tuple-element":
                stack.append((at.inputs[0], (at.index, *path)))
            elif at.opcode == "tuple" and path:
                stack.append((at.inputs[path[0]], path[1:]))
            elif at.opcode in ("conditional", "call") or (at.opcode == "fusion" and path):
                stack += [(self.roots[callee], path) for callee in reversed(at.callees)]
            elif at.opcode == "while":
                stack += [(self.roots[at.callees[0]], path), (at.inputs[0], path)]
            else:
                stack += [(each, path if at.opcode == "opt-barrier" else ()) for each in reversed(at.inputs)]

    def argument_behind(self, start: Instruction, path: Path, shape: str) -> Instruction | None:
        found = (at for at, _ in self.ancestors(start, path, shape))
        return next((at for at in found if at.number is not None and at.computation == self.entry), None)


def _unescaped(text: str) -> str:
    return codecs.escape_decode(text)[0].decode()


def _array_type(match: re.Match[str]) -> ArrayType:
    elements = math.prod(map(int, re.findall(r"\d+", match[3])))
    return ArrayType(f"{match[1]}[{match[3]}]", elements, elements * int(match[2] or 8) // 8, match[4] or "")


def _is_under_way(instruction: Instruction) -> bool:
    return instruction.opcode.endswith(("-start", "-update"))


def _joined(done: Instruction) -> Instruction:
    """GPUs and TPUs split an operation into a start and an end, as `copy-start` and `copy-done`. This is the whole."""
    start = done.inputs[0]
    while start.opcode.endswith("-update"):
        start = start.inputs[0]
    if not start.opcode.endswith("-start"):
        if done.opcode in ("send-done", "recv-done"):
            return done
        raise Unreadable(f"{done.opcode} does not follow its start")
    opcode = start.opcode.removesuffix("-start")
    return dataclasses.replace(start, type=done.type, opcode="call" if opcode == "async" else opcode)
