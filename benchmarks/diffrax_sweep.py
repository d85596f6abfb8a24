"""Adaptive Diffrax solves of 256 Van der Pol oscillators, from mild to stiff. Needs `pip install diffrax`.

statefx is `statefx.rewrite` around `diffeqsolve`. The stiffness is spread evenly in its logarithm from 0.1 to 100.
"""

import functools
from collections.abc import Iterator
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import packages
from common import Row

TITLE = "Diffrax"
SOLVES = 256


def van_der_pol(t: jax.Array, y: jax.Array, stiffness: jax.Array) -> jax.Array:
    position, speed = y
    return jnp.stack([speed, stiffness * (1 - position**2) * speed - position])


def solve(solver: Any, oscillators: int, stiffness: jax.Array) -> tuple[jax.Array, jax.Array]:
    start = jnp.stack([jnp.linspace(2, 1, oscillators), jnp.zeros(oscillators)])
    controller = diffrax.PIDController(rtol=1e-6, atol=1e-6)
    term = diffrax.ODETerm(van_der_pol)
    solution = diffrax.diffeqsolve(term, solver, 0, 20, 0.01, start, stiffness, stepsize_controller=controller)
    return solution.ys, solution.stats["num_steps"]


def rows(_: Any) -> Iterator[Row]:
    cases = {
        "Tsit5, one oscillator a solve": (diffrax.Tsit5(), 1),
        "Tsit5, 64 oscillators a solve": (diffrax.Tsit5(), 64),
        "Kvaerno5, one oscillator a solve": (diffrax.Kvaerno5(), 1),
    }
    with jax.enable_x64():
        for case, options in cases.items():
            fun = functools.partial(solve, *options)
            measured = packages.measure(fun, [jnp.logspace(-1, 2, SOLVES)], packages.one_by_one(fun))
            (got, _), (want, steps) = measured.results["statefx"], measured.results[packages.BASE]
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
            yield measured.row(case, needed=float(steps.mean() / steps.max()))
