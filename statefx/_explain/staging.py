"""Traces and lowers a user's step, recording the choice made for each conditional."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from statefx._cost.choice import Choice, Target
from statefx._cost.steering import Occurrence, Recorder, steering
from statefx._jaxpr.compat import Jaxpr


class Staged(NamedTuple):
    jaxpr: Jaxpr
    lowered: Any
    choices: list[tuple[Occurrence, Choice, Target]]  # One for each key.


def as_jitted(fun: Callable[..., Any]) -> Any:
    if not callable(fun):
        raise TypeError(f"Expected a jitted function and then its arguments, but got {type(fun).__name__} first.")
    return fun if hasattr(fun, "trace") and hasattr(fun, "lower") else jax.jit(fun)


def stage(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any], **overrides: Any) -> Staged:
    recorder = Recorder()
    with steering(dataclasses.replace(steering.value, recorder=recorder, **overrides)):
        traced = jitted.trace(*args, **kwargs)
        traced = getattr(traced, "traced", traced)  # NNX wraps JAX's.
        lowered = traced.lower()
    by_key: dict[str, tuple[Occurrence, Choice, Target]] = {}
    for choice in recorder.choices:
        by_key.setdefault(choice[0].key, choice)
    return Staged(traced.jaxpr, lowered, list(by_key.values()))
