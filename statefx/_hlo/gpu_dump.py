"""Reads what only a dump of XLA's GPU compiler shows: which steps the host takes itself, and where buffers lie.

The dump's "thunks" are the launches of a program. Those under a command buffer form one CUDA graph:

    003: kConditional                the host reads the index, and waits for it
    000: kCommandBuffer
        011: kConditional            the device takes the branch by itself
"""

import pathlib
import re
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir

from statefx._compat import jax_settings
from statefx._hlo.program import Instruction, Program


class Dump(NamedTuple):
    """Each text is empty if XLA did not write it."""

    thunks: str
    thunk_names: str
    buffers: str


class Buffer(NamedTuple):
    maker: Instruction
    shape: str
    start: tuple[int, int]  # The allocation, and the offset in it.
    bytes: int


def compiled_with_dump(lowered: jax.stages.Lowered) -> tuple[jax.stages.Compiled, Dump]:
    # A hit in JAX's compilation cache would dump nothing. So the module gets a key of its own, which is never stored.
    module: Any = lowered.compiler_ir()
    module.operation.attributes["statefx.dumped"] = ir.BoolAttr.get(True, module.context)
    with tempfile.TemporaryDirectory() as folder, jax_settings.without_storing_programs():
        compiled = lowered.compile(compiler_options={"xla_dump_to": folder})

        def first(*endings: str) -> str:
            """The step's own module is the first. Autotuning may dump others."""
            paths = (path for ending in endings for path in sorted(pathlib.Path(folder).glob(f"*{ending}.txt")))
            return next((path.read_text(encoding="utf-8", errors="replace") for path in paths), "")

        thunks = first("thunk_sequence_after_thunk_passes", "thunk_sequence")
        return compiled, Dump(thunks, first("thunk_metadata"), first("buffer-assignment"))


def waits(program: Program, dump: Dump) -> Iterator[Instruction]:
    """The conditionals, loops of unknown length and callbacks at which the host waits for the device."""
    named = re.findall(r'profile_annotation: "(.*)"\s+thunk_id: (\d+)', dump.thunk_names)
    names, graph_indent = {int(number): name for name, number in named}, None
    for indent, number, kind in re.findall(r"^( *)(\d+): k(\w+)", dump.thunks, re.MULTILINE):
        if graph_indent is not None and len(indent) > graph_indent:
            continue
        graph_indent = len(indent) if kind == "CommandBuffer" else None
        if kind in ("Conditional", "While", "CustomCall"):
            instruction = program.by_name[names[int(number)]]
            is_callback = "python_gpu_callback" in instruction.attributes
            if is_callback or (kind != "CustomCall" and "known_trip_count" not in instruction.attributes):
                yield instruction


def temporaries(program: Program, dump: Dump) -> Iterator[Buffer]:
    """The values that lie in neither an argument nor a result. Several may take turns in one place."""
    for number, head, values in re.findall(r"^allocation (\d+): (.*)\n((?: value: .*\n)*)", dump.buffers, re.MULTILINE):
        found = re.findall(r"<\d+ ([\w.\-]+)\S* @\d+> \(size=(\d+),offset=(\d+)\): (\w+\[.*?\])", values)
        for name, size, offset, shape in found if "preallocated-temp" in head else ():
            yield Buffer(program.by_name[name], shape, (int(number), int(offset)), int(size))
