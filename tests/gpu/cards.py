"""Compiles for an H100 that is not there, and counts what XLA made, apart from statefx's own reader."""

import functools
import importlib.util
import math
import pathlib
import re
import tempfile
from typing import NamedTuple

import jax
import numpy as np
import pytest

import statefx.testing

MIB = 1 << 20
BF16 = "bfloat16"

has_compiler = importlib.util.find_spec("jax_cuda12_plugin") is not None
needs_compiler = [pytest.mark.gpu, pytest.mark.skipif(not has_compiler, reason="needs the extra cuda-compiler")]
has_graphs = jax.__version_info__ >= (0, 12)  # An older compiler makes none for a device that it has not seen.


@functools.cache
def mesh(kind="H100", explicit=False, **axes):
    axes = axes or {"x": 1}
    cards = np.reshape(statefx.testing.absent_devices(kind, math.prod(axes.values())), list(axes.values()))
    types = (jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto,) * len(axes)
    return jax.sharding.Mesh(cards, tuple(axes), axis_types=types)


def spec(shape=(), dtype="float32", *split, on=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(on or mesh(), jax.P(*split)))


def like(tree):
    return jax.tree.map(lambda x: spec(x.shape, x.dtype), tree)


class Counts(NamedTuple):
    temp: float  # MiB.
    waits: int  # Conditionals outside a CUDA graph.
    loops: int  # Those of unknown length.
    sent: float  # MiB that collectives return.
    text: str


def count(step, *args, **options):
    step = step if hasattr(step, "lower") else jax.jit(step)
    with tempfile.TemporaryDirectory() as folder:
        built = step.lower(*args).compile(compiler_options={"xla_dump_to": folder, **options})
        thunks = max(pathlib.Path(folder).glob("*thunk_sequence*"), key=lambda path: len(path.name)).read_text()
    outside = re.sub(r"^( *)\d+: kCommandBuffer.*\n(\1 .*\n)*", "", thunks, flags=re.MULTILINE)
    text = built.as_text()
    loops = sum(" while(" in line and "known_trip_count" not in line for line in text.splitlines())
    temp = built.memory_analysis().temp_size_in_bytes / MIB
    return Counts(temp, outside.count("kConditional"), loops, _sent(text) / MIB, text)


def _sent(text):
    kinds = r"(?:all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-done)?"
    results = " ".join(re.findall(rf"= (\(.*?\)|\S+) {kinds}\(", text))
    arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*?)\[([\d,]*)\]", results)
    return sum(math.prod(map(int, re.findall(r"\d+", dims))) * int(bits or 8) // 8 for bits, dims in arrays)
