"""Optimizer wrappers that do their rare work only on the steps that need it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from statefx._state import arguments, conditionals, resets, resettable
from statefx._state.extras import require

require("optax", extra="optax", adapter="optax")

import optax  # noqa: E402

__all__ = ["PeriodicResetState", "multi_steps", "periodic_reset"]


class _Accumulating(optax.GradientTransformationExtraArgs):
    def has_updated(self, state: optax.MultiStepsState) -> jax.Array:
        """Whether the last step ended a window."""
        return jnp.logical_and(state.mini_step == 0, state.gradient_step > 0)


def multi_steps(
    inner: optax.GradientTransformation,
    every_k_schedule: int | Callable[[jax.Array], Any],
    use_grad_mean: bool = True,
    should_skip_update_fn: Callable[..., tuple[jax.Array, Any]] | None = None,
    *,
    accumulator_dtype: jax.typing.DTypeLike = jnp.float32,
    strategy: str = "auto",
) -> _Accumulating:
    """The updates and the state of `optax.MultiSteps`, with `inner` run only on every k-th step.

    >>> import jax.numpy as jnp, optax, statefx.optax
    >>> optimizer = statefx.optax.multi_steps(optax.sgd(1.0), 2)
    >>> state = optimizer.init(jnp.zeros(()))
    >>> for gradient in 1.0, 3.0:
    ...     update, state = optimizer.update(jnp.float32(gradient), state)
    ...     print(update)
    0.0
    -2.0

    The accumulator is replaced at the end of each window, so a NaN in it goes no further than `inner`.

    Args:
        inner: The optimizer that gets the accumulated gradient.
        every_k_schedule: The steps in a window, or a function of the number of windows so far.
        use_grad_mean: Whether `inner` gets the mean of the gradients, or their sum.
        should_skip_update_fn: As for `optax.MultiSteps`: a step that it skips is not counted.
        accumulator_dtype: The dtype in which gradients are added up.
        strategy: As for `statefx.cond`.
    """
    arguments.check_options(strategy, None)
    period = None if callable(every_k_schedule) else resettable.checked_period(every_k_schedule)
    if period is None and not callable(every_k_schedule):
        raise TypeError("every_k_schedule must be a whole number of steps or a function, but is None.")
    schedule: Any = period or every_k_schedule
    reference = optax.MultiSteps(inner, schedule, use_grad_mean, should_skip_update_fn, accumulator_dtype)
    rate = 1 / period if period else 0.25

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        k = period or schedule(state.gradient_step)

        def add(gradient: Any, total: Any) -> Any:
            if jnp.iscomplexobj(gradient) and not jnp.iscomplexobj(total):
                raise TypeError("Gradients are complex. Pass accumulator_dtype=jnp.complex64 to multi_steps.")
            gradient = jnp.asarray(gradient).astype(total.dtype)
            if use_grad_mean:
                gradient = (gradient - total) / (state.mini_step + 1).astype(total.dtype)
            return total + gradient

        def step(total: Any) -> tuple[Any, Any]:
            gradients = optax.tree.cast_like(total, updates)
            return reference.inner_opt.update(gradients, state.inner_opt_state, params, **extra_args)

        counted = state._replace(
            mini_step=(optax.safe_increment(state.mini_step) % k).astype(jnp.int32),
            acc_grads=jax.tree.map(add, updates, state.acc_grads),
        )
        is_last = state.mini_step == k - 1
        if should_skip_update_fn is not None:
            skipped, skip_state = should_skip_update_fn(updates, state.gradient_step, params)
            if jnp.shape(skipped) or jnp.result_type(skipped) != jnp.bool_:
                raise ValueError(
                    f"should_skip_update_fn must return a boolean scalar first, not {jax.typeof(skipped)}."
                )
            counted = jax.tree.map(lambda old, new: old if old is new else jnp.where(skipped, old, new), state, counted)
            counted, is_last = counted._replace(skip_state=skip_state), is_last & ~skipped

        def emit() -> tuple[Any, Any]:
            final, inner_state = step(counted.acc_grads)
            return final, counted._replace(
                gradient_step=optax.safe_increment(state.gradient_step),
                inner_opt_state=optax.tree.cast_like(inner_state, state.inner_opt_state),
            )

        def wait() -> tuple[Any, Any]:
            return optax.tree.zeros_like(jax.eval_shape(lambda: step(state.acc_grads)[0])), counted

        options: dict[str, Any] = {"strategy": strategy, "rate": rate}
        final, new = conditionals.cond(is_last, emit, wait, name="multi_steps", **options)
        # Apart, since XLA copies a buffer that one branch both reads and clears.
        return final, new._replace(acc_grads=resets.reset_if(is_last, new.acc_grads, name="accumulator", **options))

    return _Accumulating(reference.init, update)


class PeriodicResetState(NamedTuple):
    calls: jax.Array  # Updates since the last restart.
    inner_state: Any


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
    For a schedule that runs on, chain it after the wrapper. `update` needs `params`.
    """
    arguments.check_options(strategy, None)
    period = resettable.checked_period(every)
    if period is None:
        raise TypeError("every must be a whole number of steps, but is None.")
    inner = optax.with_extra_args_support(inner)

    def init(params: Any) -> PeriodicResetState:
        return PeriodicResetState(resettable.new_counter(), inner.init(params))

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, PeriodicResetState]:
        if params is None:
            raise ValueError("periodic_reset restarts from inner.init(params). Pass params to update.")
        due, count = resettable.tick(state.calls, period)
        inner_state = resets.reset_if(
            due,
            state.inner_state,
            lambda: inner.init(params),
            strategy=strategy,
            rate=1 / period,
            name="optimizer_reset",
        )
        updates, inner_state = inner.update(updates, inner_state, params, **extra_args)
        return updates, PeriodicResetState(count, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
