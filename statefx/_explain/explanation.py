"""Says what the compiler made of a step."""

from collections.abc import Callable
from typing import Any

from statefx._compat import jax_lowering
from statefx._cost import work
from statefx._cost.overrides import overrides
from statefx._explain import arguments, device_costs, findings, lane_copies, report, sites, skippable, staged_step
from statefx._hlo import gpu_dump, program


def explain(jitted: Callable[..., Any], /, *args: Any, **kwargs: Any) -> report.Report:
    """Compiles `jitted(*args, **kwargs)` without running it, and reports what it will cost and why.

    >>> import jax, jax.numpy as jnp, statefx
    >>> step = jax.jit(lambda i, memory: statefx.periodic_reset(i, memory, every=1000))
    >>> report = statefx.explain(step, 0, jax.ShapeDtypeStruct((4096, 4096), jnp.float32))
    >>> report.sites[0].lowering, report.undonated[0].path
    ('cond', 'memory')

    The step need not use statefx. Arrays count as large from 1 MiB. To ask about a GPU that is not at hand, give the
    arguments shardings over `statefx.testing.absent_devices`.

    Put `vmap` and `grad` inside the step. A batched conditional is reported with its lanes, and each derivative of a
    conditional or a loop is a site of its own. On a mesh, the figures are those of one device.

    Copies are read from XLA's text for the step's devices, which is not a stable format. The reader is tested on the
    text for CPUs and GPUs, and `copies` is None if it fails. Masks are found only if the step makes them from booleans
    or integers, so `rewrite` may also gain on a mean with float weights that is not reported here.

    Args:
        jitted: The result of `jax.jit` or `nnx.jit`. Any other function is jitted, and donates only what a
            jitted function or a `pmap` inside it does.
        *args: The step's arguments, which are left as they are. Arrays may be `jax.ShapeDtypeStruct`s.
        **kwargs: The step's keyword arguments.

    Returns:
        A `Report`, to print or to read.

    Raises:
        TypeError: If `jitted` is not callable.
    """
    jitted = staged_step.as_jitted(jitted, args, kwargs)
    staged = staged_step.stage(jitted, args, kwargs, plan=overrides.value.plan)
    devices = jax_lowering.devices_of(staged.lowered)
    is_gpu = devices[0].platform == "gpu"
    compiled, dump = gpu_dump.compiled_with_dump(staged.lowered) if is_gpu else (staged.lowered.compile(), None)
    code = program.parsed(compiled.as_text())
    memory = compiled.memory_analysis()
    large = arguments.large_arguments(staged, jitted, args, kwargs)
    with_lanes = [decision for decision in staged.decisions if decision.op.lanes]
    vectorised = {decision.op.site for decision in with_lanes if decision.choice.lowering.vectorises}
    skipping = {decision.op.site for decision in staged.decisions if decision.choice.lowering.skips}
    copies = arguments.copies(code, large, devices, staged)
    if copies is not None:
        known = {copy.path for copy in copies if copy.is_waste}
        copies = [*(copy for copy in lane_copies.of(staged, large) if copy.path not in known), *copies]
    flops = work.of_jaxpr(staged.jaxpr).flops
    return report.Report(
        sites=sites.describe(staged),
        selects=findings.selects(staged.jaxpr, vectorised),
        copies=copies,
        undonated=arguments.undonated(large),
        constants=findings.constants(staged.jaxpr),
        dense_gradients=sites.dense_gradients(staged),
        residuals=findings.residuals(staged.jaxpr),
        temp_bytes=None if memory is None else int(memory.temp_size_in_bytes),
        skippable=skippable.ranked(staged.jaxpr, flops),
        waits=device_costs.waits(code, dump),
        temporaries=device_costs.temporaries(code, dump),
        collectives=device_costs.collectives(code),
        sliced_weights=findings.sliced_weights(staged.jaxpr, skipping),
        flops=flops,
    )
