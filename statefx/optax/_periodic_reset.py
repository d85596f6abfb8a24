"""An optimizer that starts afresh on a schedule."""

from typing import Any, NamedTuple

import jax
import optax

from statefx._state import arguments, resets, resettable
from statefx.optax import _inner


class PeriodicResetState(NamedTuple):
    """The state of `periodic_reset`.

    Attributes:
        calls: Updates since the last restart.
        inner_state: The state of the wrapped optimizer.
    """

    calls: jax.Array
    inner_state: optax.OptState


def periodic_reset(
    inner: optax.GradientTransformation, *, every: int, strategy: str = "auto"
) -> optax.GradientTransformationExtraArgs:
    """Returns the state of `inner` to `inner.init(params)` before updates `every + 1`, `2 * every + 1`, ...

    >>> import jax.numpy as jnp, optax, statefx.optax
    >>> optimizer = statefx.optax.periodic_reset(optax.trace(decay=1.0), every=2)
    >>> params = jnp.zeros(())
    >>> state = optimizer.init(params)
    >>> for _ in range(3):
    ...     update, state = optimizer.update(jnp.ones(()), state, params)
    ...     print(update)
    1.0
    2.0
    1.0

    Step counts are state too, so a schedule inside `inner`, and Adam's bias correction, start again.
    For a schedule that runs on, chain it after the wrapper. Under `vmap`, each lane has its own count.
    Under `grad`, nothing flows back through a restart into the old state.

    Args:
        inner: The optimizer to restart.
        every: The updates between restarts.
        strategy: As for `statefx.cond`.

    Returns:
        An optimizer whose state is a `PeriodicResetState`. Its `update` needs `params`.

    Raises:
        TypeError: If `inner` is not an optimizer, or `every` is not a number.
        ValueError: If `every` is not a whole number of 1 or more, or `update` gets no `params`.
    """
    arguments.check_options(strategy, None)
    wrapped = _inner.checked(inner, "periodic_reset")
    period = resettable.checked_period(every)
    if period is None:
        raise TypeError("every must be a whole number of steps, but is None.")

    def init(params: optax.Params) -> PeriodicResetState:
        return PeriodicResetState(resettable.new_counter(), wrapped.init(params))

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, PeriodicResetState]:
        if params is None:
            raise ValueError("periodic_reset restarts from inner.init(params). Pass params to update.")
        is_due, calls = resettable.tick(state.calls, period)
        inner_state = resets.reset_if(
            is_due,
            state.inner_state,
            lambda: wrapped.init(params),
            strategy=strategy,
            rate=1 / period,
            name="optimizer_reset",
        )
        updates, inner_state = wrapped.update(updates, inner_state, params, **extra_args)
        return updates, PeriodicResetState(calls, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
