"""The optimizer that a wrapper holds."""

import optax


def checked(inner: optax.GradientTransformation, wrapper: str) -> optax.GradientTransformationExtraArgs:
    """`inner`, with an `update` that takes any extra keywords."""
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(
            f"{wrapper} wraps an Optax optimizer, such as optax.adam(1e-3), but got a {type(inner).__name__}."
        )
    return optax.with_extra_args_support(inner)
