"""Steps at sizes that fill a large GPU, in bfloat16 and with no hints, timed on the device at hand. It needs only JAX
and Optax. By hand, a reset is `lax.cond`, a mask is `jnp.where`, and each expert has room for twice its share.

The expert's form puts `lax.optimization_barrier` before `lax.cond`, gathers the live tokens into room for 1.25 times
their expected number, tiles a head whose tokens are all live, and gives experts a capacity of 1.25. A gather or a
capacity drops the tokens that do not fit, which statefx never does. Each form's results are checked before it is timed.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from accelerator_cases import Case, cases
from common import MIB, Row, assert_agree, compile_all, queued, ratio_row
from compare import race

TITLE = "Timed on an accelerator"
CALLS = 4


def timed(case: Case, args: Any, steps: dict[str, Any]) -> Row:
    def stateful(step: Any) -> Any:
        state = jax.tree.map(jnp.copy, args[0])

        def run() -> Any:
            nonlocal state
            state, output = step(state, *args[1:])
            return state, output

        return run

    runs = {name: stateful(step) if case.has_state else lambda step=step: step(*args) for name, step in steps.items()}
    want = runs["by hand"]()
    for name in runs.keys() - {"by hand"}:
        assert_agree(f"{case.label}, {name}", case.checked(runs[name]()), case.checked(want))
    times = race({name: queued(run, calls=CALLS) for name, run in runs.items()}, 0.5, least=5)
    row = ratio_row(case.label, {name: time / CALLS for name, time in times.items()}, "by hand")
    memory = " / ".join(f"{step.memory_analysis().temp_size_in_bytes // MIB:,}" for step in steps.values())
    return row._replace(others={"expert": "", **row.others, "Temporary MiB: statefx / by hand / expert": memory})


def rows(_: Any) -> Iterator[Row]:
    device = jax.devices()[0]
    memory = (device.memory_stats() or {}).get("bytes_limit", 0)
    chosen = list(cases(16 if device.platform == "cpu" else 1 if memory > 24 << 30 else 2))
    lowered = {}
    for case in chosen:
        lowered[case.label, "inputs"] = jax.jit(case.inputs).lower()
        for name, form in case.forms.items():
            step = jax.jit(form, donate_argnums=(0,) * case.has_state)
            lowered[case.label, name] = step.lower(*jax.eval_shape(case.inputs))
    compiled = compile_all(lowered)
    for case in chosen:
        yield timed(case, compiled[case.label, "inputs"](), {name: compiled[case.label, name] for name in case.forms})
