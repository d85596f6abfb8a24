"""Haiku's frame. Its public hooks cannot roll state back, and are stale inside `hk.scan` and `hk.remat`."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import haiku as hk
from haiku._src import base, config
from haiku._src.lift import LiftingModule

Name = tuple[str, str]  # A module's name, and one of its own.

inside_transform = base.inside_transform
enter_trace = base.push_jax_trace_level
current_context = base.current_context


def _copy(bundles: Any) -> dict[str, dict[str, Any]]:
    return {module: dict(bundle) for module, bundle in bundles.items()}


def _differences(now: Any, then: Any) -> Iterator[tuple[Name, Any]]:
    for module, bundle in now.items():
        old = then.get(module, {})
        for name, value in bundle.items():
            if old.get(name) is not value:
                yield (module, name), value


def _put_back(now: Any, then: Any) -> None:
    for (module, name), _ in list(_differences(now, then)):
        if name in then.get(module, ()):
            now[module][name] = then[module][name]
        else:
            del now[module][name]
    for module in now.keys() - then.keys():
        del now[module]


class Snapshot:
    """The parameters, state and random stream of the running transform."""

    def __init__(self) -> None:
        self.frame = base.current_frame()
        self.params = None if self.frame.params_frozen else _copy(self.frame.params)
        self.state = _copy(self.frame.state)
        self.rng: Any = hk.maybe_get_rng_sequence_state()

    @classmethod
    def if_active(cls) -> "Snapshot | None":
        return cls() if inside_transform() else None

    def new_params(self) -> dict[Name, Any]:
        if self.params is None:
            return {}
        changed = _differences(self.frame.params, self.params)
        return {(m, n): value for (m, n), value in changed if n not in self.params.get(m, ())}

    def changed_state(self) -> dict[Name, Any]:
        """Pairs of `initial` and `current`."""
        return dict(_differences(self.frame.state, self.state))

    def has_state(self, name: Name) -> bool:
        return name[1] in self.state.get(name[0], ())

    def drew_keys(self) -> bool:
        now = hk.maybe_get_rng_sequence_state()
        return now is not None and list(map(id, (now[0], *now[1]))) != list(map(id, (self.rng[0], *self.rng[1])))

    def first_change(self) -> str | None:
        changed = (
            name
            for name, pair in self.changed_state().items()
            if not self.has_state(name) or pair.current is not self.state[name[0]][name[1]].current
        )
        for module, name in (*self.new_params(), *changed):
            return f"Haiku's {module}/{name}"
        return "Haiku's random stream" if self.drew_keys() else None

    def restore(self) -> None:
        if self.params is not None:
            _put_back(self.frame.params, self.params)
        _put_back(self.frame.state, self.state)
        if self.drew_keys():
            set_rng(self.rng)


class Names:
    """The module names that are taken in one scope; `depth` 1 is the running module's."""

    def __init__(self, depth: int = 1) -> None:
        frame = base.current_frame()
        self.counts = collections.Counter(frame.counter_stack.peek(-depth))
        self.used = set(frame.used_names_stack.peek(-depth))

    def restore(self, depth: int = 1) -> None:
        frame = base.current_frame()
        for live, saved in (
            (frame.counter_stack.peek(-depth), self.counts),
            (frame.used_names_stack.peek(-depth), self.used),
        ):
            live.clear()
            live.update(saved)


def module_stack() -> list[Any]:
    return [entry.module for entry in base.current_frame().module_stack]


def is_named_by_haiku(module: Any, name: str) -> bool:
    """Whether a name is the default of `hk.lift` or `hk.layer_stack`."""
    return isinstance(module, LiftingModule) and (name == "lifted" or name.startswith("__layer_stack"))


def lift_prefix(module: Any) -> list[str]:
    """What a lift puts before the names of its modules; nothing if this is no lift."""
    return [f"{module.prefix_name}/".lstrip("/")] if isinstance(module, LiftingModule) else []


def all_params() -> Iterator[tuple[Name, Any]]:
    return _differences(base.current_frame().params, {})


def all_state() -> Iterator[tuple[Name, Any]]:
    """Pairs of `initial` and `current`."""
    return _differences(base.current_frame().state, {})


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
