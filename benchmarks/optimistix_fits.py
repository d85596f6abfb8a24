"""Optimistix fits of 128 logistic curves, from starts that are near or far. Needs `pip install optimistix`.

statefx is `statefx.rewrite` around the solve. The last case differentiates it, by Optimistix's implicit rule.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import packages
from common import Row

TITLE = "Optimistix"
FITS, POINTS = 128, 256


def curve(params: Any) -> jax.Array:
    height, slope, middle = params
    return height * jax.nn.sigmoid(slope * (jnp.linspace(-3, 3, POINTS) - middle))


def fit(solver: Any, start: jax.Array, data: jax.Array) -> jax.Array:
    """The fitted curve. Its parameters would not do for a comparison, since a fit can end on a plateau."""
    residuals = lambda params, data: curve(params) - data
    return curve(optimistix.least_squares(residuals, solver, start, data, max_steps=500, throw=False).value)


def rows(_: Any) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    marquardt = functools.partial(fit, optimistix.LevenbergMarquardt(1e-8, 1e-8))
    cases = {
        "Levenberg-Marquardt": marquardt,
        "BFGS": functools.partial(fit, optimistix.BFGS(1e-8, 1e-8)),
        "The gradient of Levenberg-Marquardt": jax.grad(lambda start, data: marquardt(start, data)[POINTS // 2], 1),
    }
    with jax.enable_x64():
        truth = jnp.asarray(rng.uniform([1, 0.5, -1], [3, 4, 1], (FITS, 3)))
        data = jax.vmap(curve)(truth) + rng.normal(0, 0.05, (FITS, POINTS))
        starts = truth * rng.lognormal(0, 0.5, (FITS, 3))
        for case, fun in cases.items():
            measured = packages.measure(fun, (starts, data), packages.one_by_one(fun), 1)
            packages.assert_same(measured, 1e-4)
            yield measured.row(case)
