"""Counts from XLA's compiler for an H100. **Nothing ran**, and the choices rest on the card's public figures.

The steps are those of `benchmarks/run.py accelerator`, in bfloat16 and with no hints. By hand, a reset is `lax.cond`, a
mask is `jnp.where`, and each expert has room for twice its share. Each cell has statefx's figure, then that by
hand, and then that of the expert's form if there is one: a barrier, a gather, tiles or a capacity of 1.25.
A wait in a loop counts once. Needs the extra `cuda-compiler`.
"""

import re
import time
from collections.abc import Iterator
from typing import Any

import forms
import jax
import numpy as np
from accelerator_cases import Case, cases
from common import MIB, Row

import statefx
import statefx.testing
from statefx._hlo.program import Program

TITLE = "Counted for an H100"


def counted(case: Case, cards: int = 1) -> Row:
    mesh = jax.sharding.Mesh(np.array(statefx.testing.absent_devices("H100", cards)), ("d",))
    where = lambda x: jax.NamedSharding(mesh, jax.P("d") if x.ndim and cards > 1 else jax.P())
    args = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where(x)), jax.eval_shape(case.inputs)
    )
    figures, seconds = [], []
    for form in case.forms.values():
        step = jax.jit(form, donate_argnums=(0,) * case.has_state)
        report = statefx.explain(step, *args)
        jax.clear_caches()
        start = time.perf_counter()
        program = Program(step.lower(*args).compile().as_text())
        seconds.append(time.perf_counter() - start)
        everything = (each for name in program.bodies for each in program.instructions(name))
        exchanges = (each for each in everything if re.match("all-|reduce-scatter|collective-", each.opcode))
        sent = sum(array.bytes for each in exchanges for array in each.arrays)
        copied = sum(copy.bytes for copy in report.copies if copy.is_waste and case.has_state)
        figures.append([report.temp_bytes // MIB, copied // MIB, len(report.waits), sent // MIB])
    names = "Temporary MiB", "MiB of state copied", "Waits", "MiB exchanged"
    cells = {name: " / ".join(f"{count:,}" for count in counts) for name, *counts in zip(names, *figures)}
    return Row(case.label, seconds[0] / seconds[1], others=cells, heading="Time to compile, over the hand form")


def rows(_: Any) -> Iterator[Row]:
    known = {case.label: case for case in cases()}
    yield from (counted(case) for label, case in known.items() if label != "The same, all tokens")
    yield counted(known["The same, all tokens"]._replace(label="Tokens' gradient, 8 cards, weights sharded"), 8)
    sharded = known["Experts' gradient, 8 of 64"]._replace(forms=forms.gradients(forms.experts("d")))
    yield from (
        counted(sharded._replace(label=f"Sharded experts' gradient, {cards} cards"), cards) for cards in (8, 64)
    )
