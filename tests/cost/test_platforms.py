"""What each kind of device gets. No TPU or AMD card runs here, so their choices are read from the lowered code."""

import logging
import re
import types

import jax
import jax.numpy as jnp
import pytest
from helpers import CPU, assert_close, normal, spec

import statefx
from statefx._compat import jax_devices
from statefx._cost import cache, calibration, chips, platforms

TPUS = "TPU v5 lite", "TPU v5", "TPU v6 lite"


@pytest.fixture
def chosen(caplog, monkeypatch):
    monkeypatch.setattr(cache, "constants_for", lambda device: pytest.fail("measured"))

    def lower(backend, kind, fun, *args):
        """The lowerings of the step's sites, and its code."""
        device = jax.sharding.AbstractDevice(kind, 1, backend) if kind else None
        mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
        caplog.clear()
        with caplog.at_level(logging.INFO, "statefx"), jax.sharding.use_abstract_mesh(mesh):
            text = jax.jit(lambda *args: fun(*args)).trace(*args).lower(lowering_platforms=(backend,)).as_text()
        return re.findall(r": (\w+), because", caplog.text), text

    return lower


def masked(layer):
    return jax.vmap(lambda w, live, x: statefx.when(live, lambda x: layer(w, x), x), (None, 0, 0))


def flags(count):
    return jax.ShapeDtypeStruct((count,), bool)


POINTWISE = masked(lambda w, x: w * jnp.tanh(x)), spec(), flags(1 << 20), spec(1 << 20)
MLP = masked(lambda w, x: jnp.tanh(x @ w) @ w.T), spec(4096, 16384), flags(1 << 16), spec(1 << 16, 4096)


@pytest.mark.parametrize(("backend", "kind"), [*(("tpu", kind) for kind in (*TPUS, "")), ("rocm", ""), ("cuda", "")])
def test_an_accelerator_selects_cheap_lanes_and_gathers_costly_ones(chosen, backend, kind):
    assert [chosen(backend, kind, *step)[0] for step in (POINTWISE, MLP)] == [["select"], ["gather"]]


@pytest.mark.parametrize("kind", TPUS)
def test_a_tpu_resets_large_state_in_a_branch_and_small_state_in_a_select(chosen, kind):
    reset = lambda i, state: statefx.periodic_reset(i, state, every=100)
    assert [chosen("tpu", kind, reset, 0, spec(size))[0] for size in (64, 1 << 26)] == [["select"], ["cond"]]


@pytest.mark.parametrize("targets", [["cpu"], ["cuda"], ["rocm"], ["tpu"], ["cpu", "tpu"]], ids=str)
def test_an_export_is_priced_too(targets):
    exported = lambda fun, *args: jax.export.export(jax.jit(fun), platforms=targets)(*args).mlir_module()
    assert "scatter" not in exported(*POINTWISE) and "scatter" in exported(*MLP)


def test_rocm_gets_no_conditional_for_each_pass_or_expert(chosen):
    """Each would make the host wait."""
    experts = lambda w, route, x: statefx.dispatch(route, lambda w, x: jnp.tanh(x @ w), w, x)
    routed = experts, spec(64, 2048, 2048), jax.ShapeDtypeStruct((1 << 17,), jnp.int32), spec(1 << 17, 2048)
    for step in MLP, routed:
        names, text = chosen("rocm", "AMD Instinct MI300X", *step)
        loop_bodies = re.findall(r"^( +)\} do \{\n((?:\1 .*\n)*)", text, re.MULTILINE)
        assert names == ["gather"] and loop_bodies and not any("stablehlo.case" in body for _, body in loop_bodies)


def test_each_chip_has_its_own_figures():
    kinds = [*TPUS, "Tesla T4", "NVIDIA L4", "NVIDIA L40S", "NVIDIA GeForce RTX 4090", "NVIDIA A100-SXM4-40GB"]
    kinds += ["NVIDIA H100 PCIe", "NVIDIA GH200 480GB", "NVIDIA B200", "NVIDIA B300 SXM6 AC", "AMD Instinct MI300X"]
    assert len({*map(chips.named, kinds), chips.UNKNOWN}) == len(kinds) + 1
    assert chips.named("NVIDIA RTX A1000") is chips.named("TPU v9") is chips.UNKNOWN


@pytest.mark.parametrize(
    ("platform", "version", "kind", "waits"),
    [("gpu", "cuda 13000", "cuda", True), ("gpu", "rocm 70000", "rocm", True), ("tpu", "libtpu", "tpu", False)],
)
def test_a_platform_says_what_kind_of_device_it_is(platform, version, kind, waits):
    client = types.SimpleNamespace(platform_version=version)
    found = cache.platform_of(
        jax_devices.of_device(types.SimpleNamespace(platform=platform, device_kind="", client=client))
    )
    assert (found.kind, found.is_gpu, found.wait_seconds > 0) == (kind, waits, waits)


def branching(x):
    return statefx.cond(x[0] > 0, jnp.sin, jnp.cos, x)


@pytest.mark.cpu
@pytest.mark.measured
@pytest.mark.parametrize("named_by", ["default_device", "set_mesh", "memory in use"])
def test_the_device_of_the_step_is_the_one_that_is_measured(named_by, tmp_path, monkeypatch):
    measured, device = [], jax.devices()[2]
    monkeypatch.setenv("STATEFX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calibration, "measure", lambda device: measured.append(device) or CPU)
    lower = lambda: jax.jit(lambda x: branching(x)).lower(spec(4))
    if named_by == "memory in use":  # A CPU keeps no such count.
        monkeypatch.setattr(jax.Device, "memory_stats", lambda self: {"bytes_in_use": int(self == device)})
        lower()
    else:
        with (
            jax.default_device(device)
            if named_by == "default_device"
            else jax.set_mesh(jax.sharding.Mesh([device], "x"))
        ):
            lower()
    assert measured == [device]


@pytest.mark.measured
def test_a_device_too_full_to_measure_gets_its_public_figures(tmp_path, monkeypatch):
    def full(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setenv("STATEFX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calibration, "Timer", full)
    x = jnp.abs(normal(0, 4))
    assert_close(jax.jit(lambda x: branching(x))(x), jnp.sin(x))
    backend, kind, device, _ = jax_devices.of_device(jax.devices()[0])
    assert cache.constants_for(device) == platforms.public(backend, kind) and not list(tmp_path.iterdir())
