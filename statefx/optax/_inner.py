"""Calling the optimizer that a wrapper holds."""

import inspect
from collections.abc import Callable

import optax


def checked(inner: optax.GradientTransformation, wrapper: str) -> optax.GradientTransformationExtraArgs:
    """`inner`, with an `update` that takes `params` by position, and any extra keywords."""
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(
            f"{wrapper} wraps an Optax optimizer, such as optax.adam(1e-3), but got a {type(inner).__name__}."
        )
    inner = optax.with_extra_args_support(inner)
    if not _takes_params_by_keyword(inner.update):
        return inner

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None, **extra_args: object
    ) -> tuple[optax.Updates, optax.OptState]:
        return inner.update(updates, state, params=params, **extra_args)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _takes_params_by_keyword(update: Callable[..., object]) -> bool:
    """`optax.MultiSteps` passes `params` by keyword and `optax.chain` by position, so optimizers exist for each."""
    parameters = inspect.signature(update).parameters
    if "params" in parameters:
        return parameters["params"].kind is not inspect.Parameter.POSITIONAL_ONLY
    positional = [each for each in parameters.values() if each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
    has_args = any(each.kind is inspect.Parameter.VAR_POSITIONAL for each in parameters.values())
    return len(positional) < 3 and not has_args
