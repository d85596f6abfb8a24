"""Haiku's frame. Its public hooks cannot roll state back, and are stale inside `hk.scan` and `hk.remat`."""

import collections
from collections.abc import Callable
from typing import Any

import haiku as hk
from haiku._src import base, config
from haiku._src.lift import LiftingModule

from statefx._objects import containers

Name = tuple[str, str]  # A module's name, and one of its own.

inside_transform = base.inside_transform
enter_trace = base.push_jax_trace_level
current_context = base.current_context


def param_dicts() -> Any:
    """The live `{module: {name: value}}`."""
    return base.current_frame().params


def state_dicts() -> Any:
    """The live `{module: {name: pair}}`, where a pair has the `initial` and the `current` value."""
    return base.current_frame().state


class Names:
    """The module names that are taken in one scope; `depth` 1 is the running module's."""

    def __init__(self, depth: int = 1) -> None:
        frame = base.current_frame()
        self.counts = collections.Counter(frame.counter_stack.peek(-depth))
        self.used = set(frame.used_names_stack.peek(-depth))

    def restore(self, depth: int = 1) -> None:
        frame = base.current_frame()
        containers.refill(frame.counter_stack.peek(-depth), self.counts)
        containers.refill(frame.used_names_stack.peek(-depth), self.used)


def module_stack() -> list[Any]:
    return [entry.module for entry in base.current_frame().module_stack]


def is_named_by_haiku(module: Any, name: str) -> bool:
    """Whether a name is the default of `hk.lift` or `hk.layer_stack`."""
    return isinstance(module, LiftingModule) and (name == "lifted" or name.startswith("__layer_stack"))


def lift_prefix(module: Any) -> list[str]:
    """What a lift puts before the names of its modules; nothing if this is no lift."""
    return [f"{module.prefix_name}/".lstrip("/")] if isinstance(module, LiftingModule) else []


def get_state(name: Name, default: Any = None) -> Any:
    pair = base.current_frame().state.get(name[0], {}).get(name[1])
    return default if pair is None else pair.current


def set_state(name: Name, value: Any) -> None:
    """Writes past the user's setters, which have seen the value already."""
    bundle = base.current_frame().state.setdefault(name[0], {})
    bundle[name[1]] = base.StatePair(bundle[name[1]].initial if name[1] in bundle else value, value)


def set_param(name: Name, value: Any) -> None:
    base.current_frame().params.setdefault(name[0], {})[name[1]] = value


def set_rng(state: Any) -> None:
    base.current_frame().rng_stack.peek().replace_internal_state(state)


def with_reserve(state: Any, count: int) -> Any:
    """The same stream, with `count` keys drawn ahead in Haiku's own blocks."""
    sequence = hk.PRNGSequence(state)
    while len(sequence.internal_state[1]) < count:
        sequence.reserve(config.get_config().rng_reserve_size)
    key, reserved = sequence.internal_state
    return key, reserved[:count]


def state_initialiser(context: Any) -> Callable[[], Any]:
    """What `hk.get_state` would run to create the state of a getter's context."""
    args = context.original_shape, context.original_dtype, context.original_init
    if base.state_creator_stack:
        return lambda: base.run_creators(base.state_creator_stack, context, *args)
    return lambda: args[2](*args[:2])
