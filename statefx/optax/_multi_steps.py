"""Gradient accumulation that runs the inner optimizer once a window."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from statefx._api import arguments, resettable
from statefx._api.arguments import Strategy
from statefx.optax import _inner, _rare_update, _state_types
from statefx.optax._state_types import is_float0

_SCHEDULED_RATE = 0.25  # A guess at the share of steps that end a window, when a function gives its length.

ShouldSkip = Callable[..., tuple[jax.Array, Any]]


class Accumulating(optax.GradientTransformationExtraArgs):
    """An optimizer with the other members of `optax.MultiSteps`."""

    inner_opt: optax.GradientTransformationExtraArgs

    def has_updated(self, state: optax.MultiStepsState) -> jax.Array:
        """Whether the last step ended a window."""
        return jnp.logical_and(state.mini_step == 0, jnp.greater(state.gradient_step, 0))

    def gradient_transformation(self) -> optax.GradientTransformation:
        """The same `init` and `update`, as a plain pair."""
        return optax.GradientTransformation(self.init, self.update)


def multi_steps(
    opt: optax.GradientTransformation,
    every_k_schedule: int | Callable[[ArrayLike], ArrayLike],
    use_grad_mean: bool = True,
    should_skip_update_fn: ShouldSkip | None = None,
    accumulator_dtype: DTypeLike = jnp.float32,
    *,
    strategy: Strategy = "auto",
) -> Accumulating:
    """The updates and the state of `optax.MultiSteps`, with `opt` run only on every k-th step.

    >>> import jax.numpy as jnp, optax, statefx.optax
    >>> optimizer = statefx.optax.multi_steps(optax.sgd(1.0), 2)
    >>> state = optimizer.init(jnp.zeros(()))
    >>> for gradient in 1.0, 3.0:
    ...     update, state = optimizer.update(jnp.float32(gradient), state)
    ...     print(update)
    0.0
    -2.0

    The accumulator is replaced at the end of each window, so a NaN in it goes no further than `opt`. To keep it out
    of the inner state too, wrap `opt` in `skip_spikes`. If `update` and `optax.apply_updates` are in one `jit`, no tree
    of zero updates is made, unless the updates have another shape or a wider dtype than the accumulator.

    Under `vmap`, each lane has its own window. Under `grad`, `opt` counts only on the steps that ran it.

    The inner state has the dtypes that `opt` gives it, where `optax.MultiSteps` casts it back to those of `init`.
    `opt` may hold a collective, such as a `pmean`. Then a step that one device skips is skipped by all.

    Args:
        opt: The inner optimizer, which gets the accumulated gradient.
        every_k_schedule: The steps in a window, or a function of the number of windows so far.
        use_grad_mean: Whether `opt` gets the mean of the gradients, or their sum.
        should_skip_update_fn: As for `optax.MultiSteps`: a step that it skips is not counted.
        accumulator_dtype: The dtype in which the total is kept between steps. For a complex parameter, it is
            that of the real and the imaginary part, float32 at least.
        strategy: As for `statefx.cond`.

    Returns:
        An optimizer whose state is an `optax.MultiStepsState`. Like `optax.MultiSteps`, it also has
        `inner_opt`, `has_updated(state)` and `gradient_transformation()`.

    Raises:
        TypeError: If `opt` is not an optimizer, or a complex gradient meets a real accumulator.
        ValueError: If `every_k_schedule` is less than 1, or `should_skip_update_fn` gives no boolean scalar.
    """
    arguments.check_options(strategy, None)
    wrapped = _inner.checked(opt, "multi_steps")
    window_length, rate = _schedule(every_k_schedule)
    original = optax.MultiSteps(opt, window_length, use_grad_mean, should_skip_update_fn, accumulator_dtype)

    def init(params: optax.Params) -> optax.MultiStepsState:
        state = original.init(params)
        return state._replace(acc_grads=jax.tree.map(_complex_if_needed, state.acc_grads, params))

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, optax.MultiStepsState]:
        length = window_length(state.gradient_step)
        is_last = state.mini_step == length - 1
        mini_step = (optax.safe_increment(state.mini_step) % length).astype(jnp.int32)
        count = state.mini_step + 1 if use_grad_mean else None
        total = jax.tree.map(lambda gradient, total: _added(total, gradient, count), updates, state.acc_grads)

        def run_inner(total: optax.Updates, inner_state: optax.OptState) -> tuple[optax.Updates, optax.OptState]:
            # By keyword, as `optax.MultiSteps` passes them.
            return wrapped.update(jax.tree.map(_as_gradient, total, updates), inner_state, params=params, **extra_args)

        skip_state = state.skip_state
        if should_skip_update_fn is not None:
            skipped, skip_state = should_skip_update_fn(updates, state.gradient_step, params)
            _check_skipped(skipped)
            # Devices whose optimizers communicate must end their windows together.
            peers = _rare_update.peers_of(skipped, lambda: run_inner(total, state.inner_opt_state))
            skipped = _rare_update.anywhere(skipped, peers)
            is_last = is_last & jnp.logical_not(skipped)
            mini_step = jnp.where(skipped, state.mini_step, mini_step)
            total = optax.tree.where(skipped, optax.tree.cast_like(state.acc_grads, total), total)

        result = _rare_update.update_when(
            is_last, run_inner, total, state.inner_opt_state, strategy=strategy, rate=rate, name="multi_steps"
        )
        return result.updates, state._replace(
            mini_step=mini_step,
            gradient_step=jnp.where(is_last, optax.safe_increment(state.gradient_step), state.gradient_step),
            inner_opt_state=result.state,
            acc_grads=optax.tree.cast_like(result.unused, state.acc_grads),
            skip_state=skip_state,
        )

    optimizer = Accumulating(init, update)
    optimizer.inner_opt = original.inner_opt
    return optimizer


def _schedule(every_k_schedule: Any) -> tuple[Callable[[ArrayLike], Any], float]:
    """The length of each window, and the share of steps that end one."""
    if callable(every_k_schedule):
        return every_k_schedule, _SCHEDULED_RATE
    period = resettable.checked_period(every_k_schedule)
    if period is None:
        raise TypeError("every_k_schedule must be a whole number of steps or a function, but is None.")
    return lambda _: period, 1 / period


def _complex_if_needed(total: ArrayLike, param: ArrayLike) -> ArrayLike:
    if not jnp.iscomplexobj(param):
        return total
    return jnp.asarray(
        total, jnp.complex128 if jnp.result_type(total) in (jnp.float64, jnp.complex128) else jnp.complex64
    )


def _as_gradient(total: jax.Array, gradient: ArrayLike) -> ArrayLike:
    """The total, in the type in which the inner optimizer would get a gradient with no wrapper."""
    if is_float0(gradient):
        return gradient
    total = total.real if jnp.iscomplexobj(total) and not jnp.iscomplexobj(gradient) else total
    return _state_types.converted(
        total, jax.typeof(gradient).update(shape=total.shape, sharding=jax.typeof(total).sharding)
    )


def _added(total: jax.Array, gradient: ArrayLike, count: jax.Array | None) -> jax.Array:
    """The new sum, or the mean of `count` gradients. As in Optax, it is in the wider of the two dtypes."""
    if is_float0(gradient):
        return total
    if jnp.result_type(gradient).itemsize == 1:  # JAX promotes no float8.
        gradient = jnp.asarray(gradient, total.dtype)
    if jnp.iscomplexobj(gradient) and not jnp.iscomplexobj(total):
        raise TypeError("A real parameter has a complex gradient. Pass accumulator_dtype=jnp.complex64 to multi_steps.")
    with jax.numpy_dtype_promotion("standard"):
        return jnp.add(total, gradient if count is None else jnp.subtract(gradient, total) / count)


def _check_skipped(skipped: ArrayLike) -> None:
    if jnp.shape(skipped) or jnp.result_type(skipped) != jnp.bool_:
        raise ValueError(f"should_skip_update_fn must return a boolean scalar first, not {jax.typeof(skipped)}.")
