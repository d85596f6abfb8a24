"""Steps at sizes that fill a large GPU, in bfloat16 and with no hints, timed on the device at hand. It needs only JAX
and Optax. By hand, a reset is `lax.cond`, a mask is `jnp.where`, and each expert has room for twice its share."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from accelerator_cases import cases
from common import Row, ratio_row, stepper
from compare import race

TITLE = "Timed on an accelerator"


def rows(_: Any) -> Iterator[Row]:
    device = jax.devices()[0]
    memory = (device.memory_stats() or {}).get("bytes_limit", 0)
    for case in cases(16 if device.platform == "cpu" else 1 if memory > 24 << 30 else 2):
        args = jax.jit(case.inputs)()
        make = stepper if case.has_state else lambda form, *args: functools.partial(jax.jit(form), *args)
        yield ratio_row(case.label, race({name: make(form, *args) for name, form in case.forms.items()}), "by hand")
