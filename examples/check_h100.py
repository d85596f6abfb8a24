"""Checks, from a machine with no GPU, what 8 H100s would make of the step of train_moe.py. Needs the extras `examples`
and `cuda-compiler`. Nothing runs, so the model can be far larger than this machine.

Further flags go to train_moe.py, as in `--mesh 8x8 --batch 256`.
"""

import math
import sys

import jax
import numpy as np
import train_moe

import statefx
import statefx.testing

SIZES = "--mesh=2x4 --layers=8 --experts=32 --width=1024 --batch=64 --length=1024"


def main(argv: list[str]) -> statefx.Report:
    jax.config.update("jax_platforms", "cpu")  # Or JAX looks for a GPU to run on, and complains.
    flags = train_moe.parse_flags([*SIZES.split(), *argv])
    try:
        cards = statefx.testing.absent_devices("H100", math.prod(flags.mesh))
    except ImportError as error:
        sys.exit(f"error: {error}")
    mesh = jax.sharding.Mesh(np.reshape(cards, flags.mesh), ("data", "expert"))
    training = train_moe.training(flags, mesh, dense=False)
    print(report := statefx.explain(training.step, *training.shapes))
    statefx.testing.assert_in_place(training.step, *training.shapes)
    print("The state is updated in place.")
    return report


if __name__ == "__main__":
    main(sys.argv[1:])
