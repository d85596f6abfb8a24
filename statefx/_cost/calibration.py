"""Measures the constants of a device."""

import concurrent.futures
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from statefx._cost.work import Work

_PROBE_SECONDS = 0.05
_BUFFER_BYTES = 8 << 20
_TRIPS = 256
_LANES = 4096
_SIDE = 512


@dataclasses.dataclass(frozen=True)
class Constants:
    branch_seconds: float  # To take one branch, or one trip of a loop, on a value from the device.
    lane_seconds: float  # To sort one lane by its branch, fetch it and put it back.
    bytes_per_second: float
    flops_per_second: float

    def seconds(self, work: Work) -> float:
        return work.effort / self.flops_per_second + work.bytes / self.bytes_per_second


def measure(device: Any) -> Constants:
    # A fresh thread has none of the caller's traces, meshes or plans.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(_measure, device).result()


def _measure(device: Any) -> Constants:
    def best(fun: Callable[[Any], Any], value: np.ndarray) -> float:
        x = jax.device_put(value, device)
        compiled = jax.jit(fun, donate_argnums=0).lower(x).compile()
        times: list[float] = []
        while len(times) < 2 or (sum(times) < _PROBE_SECONDS and len(times) < 30):
            start = time.perf_counter()
            x = compiled(x).block_until_ready()
            times.append(time.perf_counter() - start)
        return min(times)

    def branches(x: jax.Array) -> jax.Array:
        return lax.fori_loop(0, _TRIPS, lambda _, y: lax.cond(y[0] > 0, jnp.negative, jnp.cos, y), x)

    def lanes(x: jax.Array) -> jax.Array:
        order = jnp.argsort((x > 0).astype(jnp.int32))
        return x.at[order].set(-x[order])

    with jax.disable_jit(False), jax.transfer_guard("allow"):
        # Large enough that the CPU backend does not fold the whole loop into one kernel.
        branch = best(branches, np.ones(512, np.float32)) / _TRIPS
        lane = best(lanes, np.sin(np.arange(_LANES, dtype=np.float32))) / _LANES
        stream = best(jnp.negative, np.ones(_BUFFER_BYTES // 4, np.float32))
        product = best(lambda x: x @ x, np.eye(_SIDE, dtype=np.float32))
    return Constants(branch, lane, 2 * _BUFFER_BYTES / stream, 2 * _SIDE**3 / product)
