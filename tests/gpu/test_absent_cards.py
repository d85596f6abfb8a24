"""The cards that can be compiled for, and what calibration would run on one."""

import jax
from cards import count, needs_compiler, spec

import statefx.testing
from statefx._cost import calibration

pytestmark = needs_compiler


def test_devices_from_two_calls_can_be_mixed():
    meshes = (jax.sharding.Mesh(statefx.testing.absent_devices("H100", size)[:2], "x") for size in (2, 8))
    assert " add(" in count(lambda a, b: a + b, *(spec((8,), "float32", "x", on=mesh) for mesh in meshes)).text


def test_the_probe_of_a_wait_is_a_loop_that_the_host_must_steer():
    assert count(calibration._WAIT.fun, spec((512,))).loops == 1
