import contextlib
import dataclasses
import os
import re
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import statefx
from statefx._cost import platforms
from statefx._cost.overrides import Overrides, Recorder, overrides
from statefx._cost.platforms import Constants
from statefx._jaxpr import jaxprs
from statefx._lanes.lowering import Target

CPU = Constants(branch_seconds=3e-7, lane_seconds=1e-7, bytes_per_second=5e10, flops_per_second=1.5e11)
GPU = Constants(branch_seconds=2e-5, lane_seconds=2e-9, bytes_per_second=2e12, flops_per_second=5e13)

# Compiling is most of the suite's time. These flags only spare the making of machine code: XLA's own passes,
# which place the copies that tests count, run as usual.
QUICK_COMPILES = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}
if jax.__version_info__ < (0, 11):
    QUICK_COMPILES["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"


def needs_a_cpu():
    """Under `--accelerator`, ends a test that is about to check the choices, copies or memory that a CPU gets."""
    if jax.default_backend() != "cpu":
        pytest.skip("checks what a CPU gets")


def needs_devices(count):
    if jax.default_backend() != "cpu" and jax.device_count() < count:
        pytest.skip(f"needs {count} devices")


def plain(x):
    is_key = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)


def dtypes_of(x):
    """The dtypes that a value can stand for. JAX may take NumPy's float64 for a float32."""
    return {x.dtype} if isinstance(x, jax.Array) else {x.dtype, jax.dtypes.canonicalize_dtype(x.dtype)}


def assert_close(got, want, tol=1e-5):
    """Compares structure, shapes, dtypes and values. A Python number goes with any dtype."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want)):
        if hasattr(a, "dtype") and hasattr(b, "dtype"):
            assert dtypes_of(a) & dtypes_of(b), f"got{jax.tree_util.keystr(path)} is {a.dtype}, and not {b.dtype}"
        a, b = plain(a), plain(b)
        assert a.shape == b.shape
        np.testing.assert_allclose(a.astype(np.float64), b.astype(np.float64), rtol=tol, atol=tol, equal_nan=False)


def python_if(pred, true_fun, false_fun, *operands, **_):
    return true_fun(*operands) if pred else false_fun(*operands)


def python_switch(index, branches, *operands, **_):
    return branches[min(max(int(index), 0), len(branches) - 1)](*operands)


def loop_map(fun, in_axes=0):
    """`jax.vmap` as a Python loop, so that each lane's predicate is concrete."""

    def mapped(*args):
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(args)
        (size,) = {x.shape[a] for arg, a in zip(args, axes) if a is not None for x in jax.tree.leaves(arg)}

        def lane(i):
            take = lambda arg, a: jax.tree.map(lambda x: x[(slice(None),) * (a % x.ndim) + (i,)], arg)
            return fun(*(arg if a is None else take(arg, a) for arg, a in zip(args, axes)))

        return jax.tree.map(lambda *xs: jnp.stack(xs), *map(lane, range(size)))

    return mapped


def conditionals(fun, *args):
    eqns = jaxprs.walk(jax.make_jaxpr(fun)(*args))
    return [eqn for eqn in eqns if eqn.primitive.name in ("statefx_branch", "statefx_dispatch")]


def lowerings(fun, *args):
    needs_a_cpu()
    return [site.lowering for site in statefx.explain(fun, *args).sites]


def copies_of(shape, jitted, *args):
    """Counts copies straight from the compiled text, apart from `explain`."""
    needs_a_cpu()
    text = jitted.lower(*args).compile().as_text()
    return len(re.findall(rf"\[{','.join(map(str, shape))}\]\S* copy\(", text))


def temp_bytes(fun, *args):
    needs_a_cpu()
    return jax.jit(fun).lower(*args).compile().memory_analysis().temp_size_in_bytes


def spec(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), jnp.float32)


@contextlib.contextmanager
def forced(lowering):
    """Makes every automatic conditional or loop over lanes use this lowering, and fails if one cannot."""

    class Forcing:
        def lowering_for(self, occurrence, candidates):
            assert lowering in candidates or not occurrence.op.lanes, f"{occurrence.key} can only be {candidates}"
            return lowering if lowering in candidates else None

    with overrides(Overrides(Forcing())):
        yield


@contextlib.contextmanager
def counting_compiles():
    compiles = []

    def listener(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            compiles.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def python(*args, env=None, check=True, **options):
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=400,
        **options,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


@contextlib.contextmanager
def lowered_as_for_a_gpu(slowdown=1, backend="cuda"):
    """Makes the CPU get the code that an H100 would. With a large `slowdown`, a tiny program counts as a large one."""
    card = platforms.of(backend, "H100", platforms.public(backend, "H100"))
    rates = ("bytes_per_second", "flops_per_second", "half_flops_per_second")
    card = dataclasses.replace(card, **{name: getattr(card, name) / slowdown for name in rates})
    afresh = overrides(dataclasses.replace(overrides.value, recorder=Recorder()))
    with mock.patch.object(Target, "platform", card), mock.patch.object(Target, "is_gpu", True), afresh:
        yield
