"""Measuring a device's constants, and keeping them."""

import concurrent.futures
import functools
import json
import os
import stat
import threading
import types

import jax
import jax.numpy as jnp
import pytest
from helpers import CPU, GPU, python, spec

import statefx
from statefx._cost import cache, calibration, files, platforms


@pytest.fixture
def measurements(tmp_path, monkeypatch):
    made = []
    monkeypatch.setenv("STATEFX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calibration, "measure", lambda device: made.append(device) or CPU)
    monkeypatch.setattr(calibration, "is_machine_busy", lambda: False)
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
        *({"branch_seconds": value} for value in (-1, float("nan"), "x", None, True)),
        *({field: value} for field in vars(CPU) for value in (1e-300, 1e30)),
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
        files.write_atomically(path, json.dumps([i] * 50_000))
        return len(set(json.loads(path.read_text())))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(40))) == {1}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.measured
def test_calibration_works_under_a_mesh_and_ignores_the_size_of_the_state(tmp_path, monkeypatch):
    monkeypatch.setenv("STATEFX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calibration, "is_machine_busy", lambda: False)
    terabyte = spec(1 << 19, 1 << 19)
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        assert (
            "stablehlo.case"
            in jax.jit(functools.partial(statefx.periodic_reset, every=100)).lower(0, terabyte).as_text()
        )
    stored = json.loads(next(tmp_path.iterdir()).read_text())
    assert stored["branch_seconds"] < 1e-2 and stored["bytes_per_second"] > 1e7 and stored["flops_per_second"] > 1e7


@pytest.mark.long
def test_a_second_process_hits_the_compilation_cache(tmp_path):
    script = """
import jax, jax.numpy as jnp, statefx
statefx._cost.calibration.is_machine_busy = lambda: False  # Other tests run beside this one.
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


@pytest.mark.measured
def test_calibrate_replaces_what_is_stored(measurements, monkeypatch):
    assert in_a_new_process() == CPU
    monkeypatch.setattr(calibration, "measure", lambda device: GPU)
    assert statefx.calibrate() == cache.constants_for(jax.devices()[0]) == GPU
    monkeypatch.setattr(calibration, "measure", lambda device: pytest.fail("measured again"))
    assert in_a_new_process() == GPU
    with pytest.raises(TypeError, match="local_devices"):
        statefx.calibrate(device="cpu")


@pytest.mark.measured
@pytest.mark.parametrize("busy", [[True], [False, True]], ids=["from the start", "by the end"])
def test_what_a_busy_machine_measures_is_used_but_not_stored(busy, measurements, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "is_machine_busy", iter(busy * 2).__next__)
    assert in_a_new_process() == cache.constants_for(jax.devices()[0]) == CPU
    with pytest.warns(UserWarning, match="busy"):
        assert statefx.calibrate() == CPU
    assert len(measurements) == 2 and not list(tmp_path.iterdir())


def test_a_thread_that_must_share_finds_the_machine_busy():
    done = threading.Event()

    def spin():
        while not done.is_set():
            pass

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            pool.submit(spin)
        is_busy = calibration.is_machine_busy()
        done.set()
    assert is_busy


def simulated_accelerator(monkeypatch, largest_array=float("inf")):
    """Has the constants of `GPU`, and each call waits 40 us for its launch."""
    seconds = {
        id(calibration._LAUNCH): lambda size: 0,
        id(calibration._WAIT): lambda size: calibration._TRIPS * GPU.branch_seconds,
        id(calibration._LANE): lambda size: size * GPU.lane_seconds,
        id(calibration._STREAM): lambda size: 8 * size / GPU.bytes_per_second,
        id(calibration._PRODUCT): lambda size: 2 * size**3 / GPU.flops_per_second,
        id(calibration._HALF_PRODUCT): lambda size: 2 * size**3 / (4 * GPU.flops_per_second),
        id(calibration._KERNELS): lambda size: calibration._TRIPS * 4e-6,
    }

    def timer(probe, size, device):
        if size > largest_array:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        return types.SimpleNamespace(size=size, seconds=4e-5 + seconds[id(probe)](size), take_turn=lambda: None)

    monkeypatch.setattr(calibration, "Timer", timer)
    monkeypatch.setattr(platforms, "rounded", lambda measured, _: measured)
    return types.SimpleNamespace(platform="gpu", device_kind="simulated")


def test_probes_grow_until_they_measure_throughput(monkeypatch):
    measured = calibration.measure(simulated_accelerator(monkeypatch))
    expected = vars(GPU) | {"half_flops_per_second": 4 * GPU.flops_per_second, "launch_seconds": 4e-6}
    assert vars(measured) == pytest.approx(expected, rel=0.11)


@pytest.mark.parametrize("noise", [0.8, 1.0, 1.3])
def test_noise_does_not_change_the_constants(noise):
    noisy = lambda constants: platforms.Constants(**{name: x and x * noise for name, x in vars(constants).items()})
    card, cpu = platforms.public("cuda", "H100"), platforms.Constants(2**-20, 2**-24, 2**35, 2**37)
    assert platforms.rounded(noisy(card), card) == card and platforms.rounded(noisy(cpu), None) == cpu


def test_probes_stop_growing_where_memory_ends(monkeypatch):
    measured = calibration.measure(simulated_accelerator(monkeypatch, largest_array=1 << 24))
    assert 0.5 < measured.bytes_per_second / GPU.bytes_per_second < 0.7


@pytest.mark.parametrize("start", ["threading.Thread(target=after_main).start()", "atexit.register(first_call)"])
@pytest.mark.long
def test_the_first_call_may_come_while_python_shuts_down(start, tmp_path):
    script = f"""
import atexit, threading, jax, jax.numpy as jnp, statefx
statefx._cost.calibration._TURNS = 0
jax.jit(jnp.sin)(1.0)
first_call = lambda: print(jax.jit(lambda p: statefx.cond(p, jnp.sin, jnp.cos, 0.0))(False))
after_main = lambda: threading.main_thread().join() or first_call()
{start}
"""
    assert python("-c", script, env={"STATEFX_CACHE_DIR": str(tmp_path)}).stdout == "1.0\n"


@pytest.mark.measured
def test_calibration_needs_no_thread_of_its_own(tmp_path, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setenv("STATEFX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calibration, "_TURNS", 0)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    device = lambda x: statefx.cond(x[0] > 0, jnp.negative, jnp.square, x)
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        step = jax.jit(jax.shard_map(device, in_specs=jax.P("x"), out_specs=jax.P("x")))
        assert step(jax.device_put(jnp.arange(4.0) - 2, jax.P("x"))).tolist() == [4, 1, 0, -1]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400, 0o666], ids=oct)
def test_a_file_keeps_its_permissions_and_no_draft_is_open_to_others(mode, tmp_path, monkeypatch):
    path, link, replace = tmp_path / "plan.json", tmp_path / "link", os.replace
    path.touch()
    path.chmod(mode)
    link.symlink_to(path)
    os.utime(path, (0, 0))

    def checked_replace(draft, target):
        assert not draft.parent.stat().st_mode & 0o077 and stat.S_IMODE(draft.stat().st_mode) == mode
        replace(draft, target)

    monkeypatch.setattr(os, "replace", checked_replace)
    statefx.Plan({}, "cpu/cpu").save(link)
    assert stat.S_IMODE(path.stat().st_mode) == mode and path.stat().st_mtime > 0
    assert link.is_symlink() and statefx.Plan.load(path).device == "cpu/cpu"


def test_a_file_keeps_its_group(tmp_path):
    (path := tmp_path / "plan.json").touch()
    groups = {12345} if os.geteuid() == 0 else set(os.getgroups()) - {path.stat().st_gid}
    if not groups:
        pytest.skip("This user is in one group only.")
    os.chown(path, -1, min(groups))
    statefx.Plan({}, "cpu/cpu").save(path)
    assert path.stat().st_gid == min(groups)
