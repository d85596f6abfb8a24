"""Measures the constants of a device.

Other work on the machine can only make a probe slower. So the probes are short, take many turns, and each
counts with its best time: even on a busy machine, some turn has the device to itself.
"""

import concurrent.futures
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from statefx._compat import jax_devices, jax_settings
from statefx._cost import chips, platforms
from statefx._cost.platforms import Constants

_TURNS = 20
_CALLS = 4  # In a turn. The first finds the caches cold.
_TRIPS = 256
_LEAST_LAUNCHES = 10  # A probe that takes less than this many empty calls would mostly time the launch.
_SPIN_SECONDS = 0.04  # Several of the scheduler's time slices.

FAILURES = jax.errors.JaxRuntimeError, ValueError, MemoryError  # JAX reports a full device as any of these.


class Probe(NamedTuple):
    """A function that is timed on its own result, again and again."""

    fun: Callable[[jax.Array], jax.Array]
    argument: Callable[[int], np.ndarray]
    sizes: Sequence[int]  # A CPU uses the first. The last needs 512 MiB at most.


def _branches(x: jax.Array) -> jax.Array:
    return lax.fori_loop(0, _TRIPS, lambda _, y: lax.cond(y[0] > 0, jnp.negative, jnp.cos, y), x)


def _waits(x: jax.Array) -> jax.Array:
    """A GPU's compiler turns small branches into a select. It cannot know this loop's length, so the host must ask."""
    return lax.while_loop(lambda y: y[0] < _TRIPS, lambda y: y + 1, jnp.minimum(x, 0))


def _kernels(x: jax.Array) -> jax.Array:
    for _ in range(_TRIPS):
        x = lax.optimization_barrier(-x)  # Or they would be fused.
    return x


def _lanes(x: jax.Array) -> jax.Array:
    order = jnp.argsort((x > 0).astype(jnp.int32))
    return x.at[order].set(-x[order])


def _ones(size: int) -> np.ndarray:
    return np.ones(size, np.float32)


_LAUNCH = Probe(jnp.negative, _ones, [1])
# Large enough that the CPU backend does not fold the whole loop into one kernel.
_BRANCH = Probe(_branches, _ones, [512])
_WAIT = Probe(_waits, _ones, [512])
_LANE = Probe(_lanes, lambda size: np.sin(np.arange(size, dtype=np.float32)), [1 << 12, 1 << 17, 1 << 22])
_STREAM = Probe(jnp.negative, _ones, [1 << 21, 1 << 24, 1 << 27])
_PRODUCT = Probe(lambda x: x @ x, lambda side: np.eye(side, dtype=np.float32), [512, 2048, 4096, 8192])
_HALF_PRODUCT = _PRODUCT._replace(argument=lambda side: np.eye(side, dtype=jnp.bfloat16))
_KERNELS = Probe(_kernels, _ones, [1])


class Timer:
    """One probe at one size, with its best time so far."""

    def __init__(self, probe: Probe, size: int, device: jax.Device) -> None:
        self.size = size
        self.seconds = math.inf
        self._value = jax.device_put(probe.argument(size), device)
        self._compiled = jax.jit(probe.fun, donate_argnums=0).lower(self._value).compile()
        self.take_turn()

    def take_turn(self) -> None:
        for _ in range(_CALLS):
            start = time.perf_counter()
            self._value = self._compiled(self._value).block_until_ready()
            self.seconds = min(self.seconds, time.perf_counter() - start)


def measure(device: jax.Device) -> Constants:
    """Measures in a fresh thread, which has none of the caller's traces, meshes or settings."""
    result: concurrent.futures.Future[Constants] = concurrent.futures.Future()

    def run() -> None:
        try:
            result.set_result(_measure(device))
        except BaseException as error:  # The caller waits, and raises it.
            result.set_exception(error)

    try:
        # Not an executor, which takes no work once the main thread has ended.
        threading.Thread(target=run, name="statefx calibration").start()
    except RuntimeError:  # Python is shutting down, or the process may have no more threads.
        with jax.core.eval_context(), jax_settings.without_mesh():
            return _measure(device)
    return result.result()


def _measure(device: jax.Device) -> Constants:
    is_gpu = device.platform == "gpu"
    with jax.disable_jit(False), jax.transfer_guard("allow"):
        # A CPU has no launch to hide, and larger probes would seldom get a turn without interruption.
        least_seconds = 0.0 if device.platform == "cpu" else _LEAST_LAUNCHES * Timer(_LAUNCH, 1, device).seconds
        branch_probe = _BRANCH if device.platform == "cpu" else _WAIT
        probes = [branch_probe, _LANE, _STREAM, _PRODUCT, _HALF_PRODUCT, *([_KERNELS] if is_gpu else [])]
        timers = [_large_enough(probe, least_seconds, device) for probe in probes]
        for _ in range(_TURNS):
            for timer in timers:
                timer.take_turn()
    branch, lane, stream, product, half_product, *kernels = timers
    measured = Constants(
        branch_seconds=branch.seconds / _TRIPS,
        lane_seconds=lane.seconds / lane.size,
        bytes_per_second=8 * stream.size / stream.seconds,  # Each float32 is read and written.
        flops_per_second=2 * product.size**3 / product.seconds,
        half_flops_per_second=2 * half_product.size**3 / half_product.seconds,
        launch_seconds=kernels[0].seconds / _TRIPS if is_gpu else None,
    )
    is_known = chips.named(device.device_kind) is not chips.UNKNOWN
    expected = platforms.public(jax_devices.of_device(device).backend, device.device_kind)
    return platforms.rounded(measured, expected if is_known else None)


def _large_enough(probe: Probe, least_seconds: float, device: jax.Device) -> Timer:
    timer = Timer(probe, probe.sizes[0], device)
    for size in probe.sizes[1:]:
        if timer.seconds >= least_seconds:
            break
        try:
            timer = Timer(probe, size, device)
        except FAILURES:  # The model has taken the memory.
            break
    return timer


def is_machine_busy() -> bool:
    """Whether a thread that wants a core has to share one."""
    wall, cpu = time.perf_counter(), time.thread_time()
    while time.perf_counter() - wall < _SPIN_SECONDS:
        pass
    return time.thread_time() - cpu < 0.75 * (time.perf_counter() - wall)
