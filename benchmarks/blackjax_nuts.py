"""BlackJAX's NUTS, 64 chains on a logistic regression with 1,000 points and 25 weights. Needs `pip install blackjax`.

statefx is `statefx.rewrite` around the sampler's step. A run is five steps from adapted chains, in double precision
so that rounding does not change where a trajectory turns.
"""

from collections.abc import Iterator
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import packages
from common import Row

TITLE = "BlackJAX"
CHAINS, POINTS, WEIGHTS, STEPS = 64, 1000, 25, 5


def log_density() -> Any:
    rng = np.random.default_rng(0)
    features = rng.standard_normal((POINTS, WEIGHTS)) + rng.standard_normal(
        (POINTS, 1)
    )  # Correlated, as real ones are.
    signs = np.sign(features @ rng.standard_normal(WEIGHTS) + rng.logistic(size=POINTS))
    signed = jnp.asarray(features * signs[:, None])
    return lambda weights: jax.nn.log_sigmoid(signed @ weights).sum() - weights @ weights / 2


def rows(_: Any) -> Iterator[Row]:
    with jax.enable_x64():
        density = log_density()
        (state, tuned), _ = blackjax.window_adaptation(blackjax.nuts, density).run(
            jax.random.key(0), jnp.zeros(WEIGHTS), 300
        )
        sampler = blackjax.nuts(density, **tuned)

        def chain(key: jax.Array, state: Any) -> Any:
            def step(state: Any, key: jax.Array) -> Any:
                state, info = sampler.step(key, state)
                return state, info.num_integration_steps

            return jax.lax.scan(step, state, jax.random.split(key, STEPS))

        first, second = jax.random.split(jax.random.key(1), (2, CHAINS))
        states, _ = jax.jit(jax.vmap(chain, (0, None)))(first, state)
        measured = packages.measure(chain, (second, states), packages.one_by_one(chain))
        packages.assert_same(measured)
        steps = np.asarray(measured.results["statefx"][1])
        yield measured.row("NUTS", needed=float(steps.mean() / steps.max(0).mean()))
