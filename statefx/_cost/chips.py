"""The makers' public figures for accelerators. They price a device that cannot be measured."""

import re
from typing import NamedTuple


class Chip(NamedTuple):
    """Peak rates. The FLOPs are those of dense products, at JAX's default precision."""

    bytes_per_second: float
    flops_per_second: float  # For float32, which recent GPUs multiply as TF32, and TPUs as bfloat16.
    half_flops_per_second: float
    double_flops_per_second: float


# Each key is a pattern for whole words of a `device_kind`. The first that matches counts.
_CHIPS = {
    "T4": Chip(0.32e12, 8.1e12, 65e12, 0.25e12),
    "L4": Chip(0.3e12, 60e12, 121e12, 0.47e12),
    "L40S": Chip(0.864e12, 183e12, 362e12, 1.4e12),
    "RTX 4090": Chip(1.01e12, 83e12, 165e12, 1.3e12),
    "A100": Chip(2.04e12, 156e12, 312e12, 19.5e12),
    "H100": Chip(3.35e12, 494e12, 989e12, 67e12),
    "G?H200": Chip(4.8e12, 494e12, 989e12, 67e12),
    "G?B200": Chip(7.7e12, 1100e12, 2250e12, 37e12),
    "G?B300": Chip(7.7e12, 1100e12, 2250e12, 1.2e12),
    "MI300X": Chip(5.3e12, 654e12, 1307e12, 163e12),
    # A TPU has no units for float64. Those rates are guesses.
    "TPU (v5e|v5 lite)": Chip(0.82e12, 197e12, 197e12, 2e12),
    "TPU v5p?": Chip(2.46e12, 459e12, 459e12, 5e12),
    "TPU (v6e|v6 lite)": Chip(1.64e12, 920e12, 920e12, 9e12),
}

# Any other chip is taken to be as fast as the fastest. Then work is skipped only where that would pay on any of them.
UNKNOWN = Chip(*map(max, zip(*_CHIPS.values())))


def named(device_kind: str) -> Chip:
    """The chip of that family, as for any model of the H100."""
    return next((chip for name, chip in _CHIPS.items() if re.search(rf"\b{name}\b", device_kind)), UNKNOWN)
