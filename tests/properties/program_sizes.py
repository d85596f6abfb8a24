"""Makes statefx treat a tiny program, which is quick to compile, as it would a large one."""

import contextlib
import sys
from unittest import mock

from helpers import CPU, GPU

from statefx._cost import cache
from statefx._cost.calibration import Constants
from statefx._cost.steering import Steering, steering

# On the slow devices a tiny program gets the schedules that a large one gets on a real device.
DEVICES = {
    "slow arithmetic": Constants(branch_seconds=3e-7, lane_seconds=1e-7, bytes_per_second=5e10, flops_per_second=1e5),
    "slow memory": Constants(branch_seconds=3e-7, lane_seconds=1e-7, bytes_per_second=1e5, flops_per_second=1e7),
    "cpu": CPU,
    "gpu": GPU,
}

# Sizes below which statefx takes a simpler path, by module and name, each with a value that a tiny program reaches.
THRESHOLDS = {
    ("statefx", "IN_PLACE"): 1 << 10,
    ("statefx", "LARGE"): 1 << 10,
    ("statefx", "SPREADABLE"): 1 << 5,
    ("statefx._cond.forward_reuse", "_LEAST_FLOPS"): 1,
    ("statefx._cost.schedule", "NOMINAL"): DEVICES["slow arithmetic"],
    ("statefx._loop.sum_rule", "_LEAST_BYTES"): 1,
    ("statefx._hlo.deferred_slices", "_LEAST_ELEMENTS"): 1,
}


def preferring(lowering):
    """Makes each automatic conditional or loop use this lowering if it can."""

    class Plan:
        def lowering_for(self, occurrence, candidates):
            return lowering if lowering in candidates else None

    return steering(Steering(Plan()))


def on_device(name):
    return mock.patch.object(cache, "constants_for", lambda _: DEVICES[name])


@contextlib.contextmanager
def taken_for_large(is_large):
    """`rewrite` always takes the program for large, or it would leave the branches alone."""
    values = {("statefx._rewrite.survey", "_WORTH"): 1} | (THRESHOLDS if is_large else {})
    with contextlib.ExitStack() as stack:
        for (package, name), value in values.items():
            # A module that imports the name has a copy of its own.
            holders = [
                module for key, module in sys.modules.items() if key.startswith(package) and name in vars(module)
            ]
            assert holders, f"{package} no longer has {name}."
            for module in holders:
                stack.enter_context(mock.patch.object(module, name, value))
        yield
