"""An optimizer that starts afresh on a schedule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from statefx._api import arguments, conditionals, resets, resettable
from statefx._api.arguments import Strategy
from statefx._jaxpr import analysis
from statefx._mesh import collectives
from statefx.optax import _inner, _rare_update, _state_types


class PeriodicResetState(NamedTuple):
    """The state of `periodic_reset`.

    Attributes:
        calls: Updates since the last restart.
        inner_state: The state of the wrapped optimizer.
    """

    calls: jax.Array
    inner_state: optax.OptState


def periodic_reset(
    inner: optax.GradientTransformation, *, every: int, strategy: Strategy = "auto"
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
        options: dict[str, Any] = {"strategy": strategy, "rate": 1 / period, "name": "optimizer_reset"}

        def step(inner_state: optax.OptState) -> tuple[optax.Updates, optax.OptState]:
            return wrapped.update(updates, inner_state, params, **extra_args)

        def restart() -> optax.OptState:
            return wrapped.init(params)

        if _can_overwrite(state.inner_state, restart):
            updates, inner_state = step(resets.reset_if(is_due, state.inner_state, restart, **options))
        else:
            updates, inner_state = _either(is_due, lambda: step(restart()), lambda: step(state.inner_state), options)
        return updates, PeriodicResetState(calls, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _can_overwrite(state: optax.OptState, restart: Callable[[], optax.OptState]) -> bool:
    """Whether the initial state, in the dtypes that updates have given `state` since, leads to the same update."""
    jaxpr, initial = _state_types.traced(restart)
    return jax.tree.structure(initial) == jax.tree.structure(state) and all(
        is_zero or first.dtype == jax.typeof(leaf).dtype
        for first, leaf, is_zero in zip(jaxpr.out_avals, jax.tree.leaves(state), analysis.zero_outputs(jaxpr))
    )


def _either(pred: jax.Array, first: Callable[[], Any], second: Callable[[], Any], options: dict[str, Any]) -> Any:
    """Runs one of two updates, whose results may differ in their dtypes."""
    (jaxpr, first_types), (_, second_types) = _state_types.traced(first), _state_types.traced(second)
    types = jax.tree.map(_state_types.common, second_types, first_types)
    branches = [lambda fun=fun: _state_types.converted(fun(), types) for fun in (first, second)]
    if collectives.axes_of(jaxpr):  # Every device must reach a collective, so both run.
        return _rare_update.where(pred, *(branch() for branch in branches))
    return conditionals.cond(pred, *branches, **options)
