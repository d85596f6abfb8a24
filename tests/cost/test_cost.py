"""How `auto` chooses, and the device constants behind it."""

import concurrent.futures
import json
import logging

import jax
import jax.numpy as jnp
import pytest
from helpers import CPU, GPU, lowerings, python, spec

import statefx
from statefx._cost import cache, calibration


def reset(every):
    return lambda step, memory: statefx.periodic_reset(step, memory, every=every)


def test_a_dear_branch_flips_the_choice(monkeypatch):
    sizes = spec(1 << 16), spec(1 << 26)
    assert [lowerings(reset(100), 0, size) for size in sizes] == [["cond"], ["cond"]]
    monkeypatch.setattr(cache, "constants_for", lambda device: GPU)
    assert [lowerings(reset(100), 0, size) for size in sizes] == [["select"], ["cond"]]


def test_the_rate_counts(monkeypatch):
    monkeypatch.setattr(cache, "constants_for", lambda device: GPU)
    step = lambda rate: lambda p, x: statefx.cond(p, lambda: (x @ x).sum(), lambda: 0.0, rate=rate)
    assert [lowerings(step(rate), True, spec(1024, 1024)) for rate in (0.01, 1.0)] == [["cond"], ["select"]]


def test_a_near_tie_goes_to_cond(monkeypatch):
    from statefx._cond import pricing

    for select, want in (0.9, "cond"), (0.5, "select"):
        monkeypatch.setattr(pricing, "scalar_prices", lambda *_, select=select: {"cond": 1.0, "select": select})
        assert lowerings(reset(2), 0, spec(4)) == [want]


def test_the_compiled_program_follows_the_strategy():
    def has_conditional(strategy):
        f = jax.jit(lambda p, x: statefx.cond(p, jnp.sin, jnp.cos, x, strategy=strategy))
        return "stablehlo.case" in f.lower(True, 1.0).as_text()

    assert has_conditional("cond") and not has_conditional("select")


def test_each_choice_is_logged_with_its_reason(caplog):
    with caplog.at_level(logging.INFO, "statefx"):
        jax.jit(lambda p, x: statefx.reset_if(p, x, name="memory")).lower(True, spec(1 << 20))
    assert "memory at" in caplog.text and "cond, because estimated cond" in caplog.text


def test_the_environment_replaces_auto(monkeypatch):
    monkeypatch.setenv("STATEFX_STRATEGY", "select")
    assert lowerings(reset(100), 0, spec(1 << 20)) == ["select"]
    assert lowerings(lambda p, x: statefx.reset_if(p, x, strategy="cond"), True, spec(4)) == ["cond"]
    assert lowerings(lambda p: statefx.cond(p, lambda: jax.debug.print(""), lambda: None), True) == ["cond"]
    monkeypatch.setenv("STATEFX_STRATEGY", "fast")
    with pytest.raises(ValueError, match="STATEFX_STRATEGY is 'fast'"):
        statefx.reset_if(True, 1.0)


@pytest.mark.parametrize("platforms", [["cpu"], ["tpu"], ["cpu", "cuda"]])
def test_export_uses_cond_and_measures_nothing(platforms, monkeypatch):
    monkeypatch.setattr(cache, "constants_for", lambda device: pytest.fail("measured"))
    assert "stablehlo.case" in jax.export.export(jax.jit(reset(2)), platforms=platforms)(0, spec(2)).mlir_module()


def test_lowering_for_another_platform_uses_cond(monkeypatch):
    monkeypatch.setattr(cache, "constants_for", lambda device: pytest.fail("measured"))
    assert "stablehlo.case" in jax.jit(reset(2)).trace(0, spec(2)).lower(lowering_platforms=("tpu",)).as_text()


@pytest.fixture
def measurements(tmp_path, monkeypatch):
    made = []
    monkeypatch.setenv("STATEFX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calibration, "measure", lambda device: made.append(device) or CPU)
    return made


def in_a_new_process():
    cache._known.clear()
    return cache.constants_for(jax.devices()[0])


@pytest.mark.measured
def test_constants_are_measured_once(measurements, tmp_path):
    assert in_a_new_process() == in_a_new_process() == CPU
    (file,) = tmp_path.iterdir()
    assert len(measurements) == 1 and json.loads(file.read_text())["format"] == 1


@pytest.mark.measured
@pytest.mark.parametrize(
    "damage",
    [
        *(b"", b"\xff\x00{", b"[]", b"null", b"[" * 100_000),
        *({"device": "gpu/other"}, {"jax": "0.1"}, {"format": 2}),
        *({"branch_seconds": value} for value in (-1, float("nan"), "x", None)),
    ],
    ids=lambda damage: str(damage)[:30],
)
def test_a_bad_cache_is_measured_again(damage, measurements, tmp_path):
    in_a_new_process()
    (file,) = tmp_path.iterdir()
    file.write_bytes(
        damage if isinstance(damage, bytes) else json.dumps(json.loads(file.read_text()) | damage).encode()
    )
    assert in_a_new_process() == in_a_new_process() == CPU
    assert len(measurements) == 2


@pytest.mark.measured
def test_an_unwritable_cache_is_no_error(measurements, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STATEFX_CACHE_DIR", str(tmp_path / "file" / "folder"))
    assert in_a_new_process() == cache.constants_for(jax.devices()[0]) == CPU
    assert len(measurements) == 1


def test_concurrent_writers_cannot_tear_a_file(tmp_path):
    path = tmp_path / "constants.json"

    def write_and_read(i):
        cache.write_atomically(path, json.dumps([i] * 50_000))
        return len(set(json.loads(path.read_text())))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(40))) == {1}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.measured
def test_calibration_works_under_a_mesh_and_ignores_the_size_of_the_state(tmp_path, monkeypatch):
    monkeypatch.setenv("STATEFX_CACHE_DIR", str(tmp_path))
    terabyte = spec(1 << 19, 1 << 19)
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        assert "stablehlo.case" in jax.jit(reset(100)).lower(0, terabyte).as_text()
    stored = json.loads(next(tmp_path.iterdir()).read_text())
    assert stored["branch_seconds"] < 1e-2 and stored["bytes_per_second"] > 1e7 and stored["flops_per_second"] > 1e7


def test_a_second_process_hits_the_compilation_cache(tmp_path):
    script = """
import jax, jax.numpy as jnp, statefx
def step(w, xs, memory):
    each = lambda x: statefx.cond(x[0] > 0, lambda: jnp.tanh(x @ w), lambda: x)
    return jax.vmap(each)(xs).sum() + memory[0], statefx.reset_if(xs[0, 0] > 0, memory)
shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(64, 64), (64, 64), (1 << 16,)]]
lowered = jax.jit(jax.grad(step, has_aux=True)).lower(*shapes)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
lowered.compile()
"""
    env = {
        "STATEFX_CACHE_DIR": str(tmp_path / "statefx"),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert ["cache_hits" in python("-c", script, env=env).stdout for _ in range(2)] == [False, True]
