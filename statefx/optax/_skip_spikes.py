"""An optimizer that sits out a step whose gradient, or whose loss, is far larger than the recent ones."""

import math
import numbers
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from statefx._api import arguments
from statefx._api.arguments import Strategy
from statefx.optax import _inner, _norm, _rare_update

_FEWEST_NORMS = 8  # A deviation estimated from fewer would often make an ordinary step look like a spike.
# Among steady numbers, a rise that harms nothing is many deviations. So a spike must also exceed the mean by this share
# of its size. A loss varies far less than a norm does.
_LEAST_RISE = {"norm": 0.25, "value": 0.05}
_UNFILLED = -1.0  # Not NaN, which would stop a run under `jax.debug_nans` and trip checks on a checkpoint.
_LEAST_SPIKE_AFTER_ZEROS = 0.1  # Norms of zero give no scale to judge by.
_ACCEPTED_RATE = 0.99


class SkipSpikesState(NamedTuple):
    """The state of `skip_spikes`.

    Attributes:
        skipped: The steps skipped so far.
        last_skipped: Whether the last step was skipped.
        last_norm: The gradient norm of the last step. A finite one is at most the largest float32.
        norms: The norms that a step is judged by, newest first. A place not yet filled holds -1. With
            `on="value"` these are losses.
        spikes: Likewise, the norms of the finite spikes since the last accepted norm that was not zero.
        inner_state: The state of the wrapped optimizer.
    """

    skipped: jax.Array
    last_skipped: jax.Array
    last_norm: jax.Array
    norms: jax.Array
    spikes: jax.Array
    inner_state: optax.OptState


def skip_spikes(
    inner: optax.GradientTransformation,
    *,
    on: Literal["norm", "value"] = "norm",
    window: int = 128,
    sigmas: float = 6.0,
    patience: int = 8,
    axis_name: Hashable | None = None,
    strategy: Strategy = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Skips a step whose gradient is not finite, or whose gradient norm or loss is far above the recent ones.

    >>> import jax.numpy as jnp, optax, statefx.optax
    >>> optimizer = statefx.optax.skip_spikes(optax.sgd(1.0), window=3)
    >>> state = optimizer.init(jnp.zeros(()))
    >>> for gradient in 1.0, 2.0, 3.0, 100.0, jnp.nan, 2.0:
    ...     update, state = optimizer.update(jnp.float32(gradient), state)
    ...     print(update, state.skipped)
    -1.0 0
    -2.0 0
    -3.0 0
    0.0 1
    0.0 2
    -2.0 2

    On a skipped step `inner` does not run: the updates are zeros and its state stays as it was. Until eight steps
    are accepted (or `window`, if that is fewer), only a norm that is not finite is skipped. With a `patience`
    under eight, that holds again after a shift until the window has eight norms.

    A norm within a quarter of the mean is never a spike. Norms of zero are left out of the mean, and while they leave
    fewer than eight others, a norm up to 0.1 is none either.

    With `on="value"`, the loss takes the norm's place in these rules, and `update` needs it as `value=`. It may be
    negative, and is never a spike within a twentieth of the mean. A step is still skipped if its gradient is not
    finite, and also if its loss is not. Devices or named lanes that have losses of their own judge the mean.

    A checkpoint loads under either setting of `on`, but its window holds the kind of number that it was saved with. So
    to change `on` in the middle of a run, start from `optimizer.init(params)._replace(inner_state=state.inner_state)`.

    The norm is over all devices, so they decide alike, under `pmap` and any `shard_map` too. Under `vmap`, each lane
    decides for itself, unless `axis_name` names that axis. Under `grad`, the decision is a constant and a skipped step
    adds nothing.

    Args:
        inner: The optimizer to guard.
        on: What to judge: the gradient's "norm", or the "value" of the loss.
        window: How many of the last accepted norms give the mean and the standard deviation.
        sigmas: How many deviations above the mean a norm may be. With `math.inf`, any finite norm passes.
        patience: After this many finite spikes in a row the shift counts as lasting: their norms replace
            the window, and training goes on.
        axis_name: The axis of a `vmap`, or a tuple of them, whose lanes are to decide alike by adding up their
            norms. Naming an axis of devices changes nothing.
        strategy: As for `statefx.cond`.

    Returns:
        An optimizer whose state is a `SkipSpikesState`.

    Raises:
        TypeError: If `inner` is not an optimizer, or a setting is not a number of the right kind. With `on="value"`,
            `update` raises it unless `value` is a real scalar.
        ValueError: If `on` is unknown, `window` is less than 2, `patience` is less than 1, or `sigmas` is not above 0.
    """
    arguments.check_options(strategy, None)
    wrapped = _inner.checked(inner, "skip_spikes")
    if not isinstance(on, str) or on not in _LEAST_RISE:
        raise ValueError(f"on must be 'norm' or 'value', but is {on!r}.")
    _check_count("window", window, least=2)
    _check_count("patience", patience, least=1)
    _check_sigmas(sigmas)

    def init(params: optax.Params) -> SkipSpikesState:
        return SkipSpikesState(
            skipped=jnp.zeros((), jnp.int32),
            last_skipped=jnp.zeros((), bool),
            last_norm=jnp.zeros((), jnp.float32),
            norms=_unfilled(window),
            spikes=_unfilled(patience),
            inner_state=wrapped.init(params),
        )

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, SkipSpikesState]:
        norm = _norm.global_norm(updates, axis_name)
        size = norm if on == "norm" else _norm.global_mean(_checked_value(extra_args.get("value")), axis_name)
        judged = _judge(state, norm, size, float(sigmas), _LEAST_RISE[on])

        result = _rare_update.update_when(
            ~judged.last_skipped,
            lambda gradients, inner_state: wrapped.update(gradients, inner_state, params, **extra_args),
            # A value of its own to overwrite: the caller's gradients may be an argument, or be read later.
            _rare_update.zeros_if(judged.last_skipped, updates),
            state.inner_state,
            strategy=strategy,
            rate=_ACCEPTED_RATE,
            name="skip_spikes",
        )
        return result.updates, judged._replace(inner_state=result.state)

    return optax.GradientTransformationExtraArgs(init, update)


def _judge(state: SkipSpikesState, norm: jax.Array, size: jax.Array, sigmas: float, least: float) -> SkipSpikesState:
    """Decides on a step by its `size`, which is its norm or its loss, and notes it. The inner state is left alone."""
    is_finite = jnp.isfinite(norm) & jnp.isfinite(size)
    is_spike = is_finite & _is_far_above(size, state.norms, sigmas, least)
    is_accepted = is_finite & ~is_spike

    norms = jnp.where(is_accepted, _pushed(state.norms, size), state.norms)
    spikes = jnp.where(is_spike, _pushed(state.spikes, size), state.spikes)
    has_shifted = spikes[-1] != _UNFILLED
    spikes_as_window = jnp.concatenate([spikes, _unfilled(len(norms))])[: len(norms)]
    return state._replace(
        skipped=jnp.where(is_accepted, state.skipped, optax.safe_increment(state.skipped)),
        last_skipped=~is_accepted,
        last_norm=norm,
        norms=jnp.where(has_shifted, spikes_as_window, norms),
        # A zero does not break a row of spikes, or gradients that come only now and then would all be skipped.
        spikes=jnp.where((is_accepted & (size != 0)) | has_shifted, _unfilled(len(spikes)), spikes),
    )


def _is_far_above(size: jax.Array, sizes: jax.Array, sigmas: float, least: float) -> jax.Array:
    """False while too few sizes are known. Those that are zero count as known, but not in the mean."""
    if math.isinf(sigmas):
        return jnp.zeros((), bool)
    enough, is_known = min(len(sizes), _FEWEST_NORMS), sizes != _UNFILLED
    counted = is_known & (sizes != 0)
    count = jnp.sum(counted, dtype=jnp.float32)
    # Measuring in this unit keeps the squares within the range of float32.
    unit = jnp.clip(jnp.max(jnp.abs(sizes), where=counted, initial=0), 2.0**-120, 2.0**120)
    mean = jnp.sum(sizes / unit, where=counted) / jnp.maximum(count, 1)
    deviations = jnp.where(counted, sizes / unit - mean, 0)
    deviation = jnp.sqrt(jnp.sum(jnp.square(deviations)) / jnp.maximum(count, 1))
    can_judge = (jnp.sum(is_known) >= enough) & ((count >= enough) | (size > _LEAST_SPIKE_AFTER_ZEROS))
    return can_judge & (size != 0) & (size / unit > mean + jnp.maximum(sigmas * deviation, least * jnp.abs(mean)))


def _unfilled(length: int) -> jax.Array:
    return jnp.full(length, _UNFILLED, jnp.float32)


def _pushed(sizes: jax.Array, size: jax.Array) -> jax.Array:
    """A loss of exactly -1 is stored as the float beside it, since -1 marks an empty place."""
    return jnp.concatenate([jnp.where(size == _UNFILLED, _UNFILLED + 2.0**-24, size)[None], sizes[:-1]])


def _checked_value(value: Any) -> jax.Array:
    remedy = "Call update(gradients, state, params, value=loss)."
    if not isinstance(value, jax.Array | np.ndarray | np.generic | numbers.Real):
        raise TypeError(f"skip_spikes(on='value') judges the loss, but value is {value!r}. {remedy}")
    loss = jnp.asarray(value)
    if loss.shape or not jnp.isdtype(loss.dtype, ("real floating", "integral")):
        raise TypeError(f"skip_spikes(on='value') needs a real scalar, but value is {jax.typeof(loss)}. {remedy}")
    return loss


def _check_count(name: str, value: object, least: int) -> None:
    message = f"{name} must be a whole number of steps, {least} or more, but is {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(message)
    if int(value) < least:
        raise ValueError(message)


def _check_sigmas(sigmas: object) -> None:
    message = f"sigmas must be a number above 0, but is {sigmas!r}."
    if isinstance(sigmas, bool) or not isinstance(sigmas, numbers.Real):
        raise TypeError(message)
    if not float(sigmas) > 0:
        raise ValueError(message)
