"""Traces and lowers a user's step, recording the choice made for each conditional and loop."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from statefx._compat.jax_core import Jaxpr
from statefx._cost.call_sites import AnyPlan
from statefx._cost.overrides import Recorder, overrides
from statefx._lanes.lowering_rule import Decision
from statefx._state import purity


class Staged(NamedTuple):
    jaxpr: Jaxpr
    lowered: jax.stages.Lowered
    decisions: list[Decision]  # One for each key, in the order of the program.


def as_jitted(fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A function that is not jitted gets the `jit` of its framework, and donates what the calls inside it donate."""
    if not callable(fun):
        raise TypeError(f"Expected a jitted function and then its arguments, but got {type(fun).__name__} first.")
    if hasattr(fun, "trace") and hasattr(fun, "lower"):
        return fun
    if (objects := purity.modules_in(None, (args, kwargs))) is not None:
        return objects.jit(lambda *args, **kwargs: fun(*args, **kwargs))
    jitted = jax.jit(fun)
    jaxpr = jitted.trace(*args, **kwargs).jaxpr
    flags = (zip(eqn.invars, eqn.params.get("donated_invars", ())) for eqn in jaxpr.eqns)
    donated = {id(atom) for pairs in flags for atom, flag in pairs if flag}
    inputs = iter(jaxpr.jaxpr.invars)
    leaves = [[id(next(inputs)) in donated for _ in jax.tree.leaves(arg)] for arg in args]
    return jax.jit(fun, donate_argnums=[i for i, own in enumerate(leaves) if any(own)]) if donated else jitted


def stage(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, plan: AnyPlan | None) -> Staged:
    recorder = Recorder()
    with overrides(dataclasses.replace(overrides.value, recorder=recorder, plan=plan)):
        traced = jitted.trace(*args, **kwargs)
        traced = getattr(traced, "traced", traced)  # NNX wraps JAX's.
        lowered = traced.lower()
    by_key: dict[str, Decision] = {}
    for decision in recorder.decisions:
        by_key.setdefault(decision.occurrence.key, decision)
    return Staged(traced.jaxpr, lowered, list(by_key.values()))
