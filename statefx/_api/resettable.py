"""What the three `Resettable` wrappers share: the schedule, and the reset of a module's state."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from statefx._api import arguments, initial_values, resets
from statefx._api.arguments import Strategy
from statefx._compat import jax_core
from statefx._compat.jax_core import PyTree
from statefx._jaxpr import analysis, arrays
from statefx._state.store import Key
from statefx._state.traces import Flat

Path = tuple[Any, ...]
Constant = Callable[[], Sequence[Any]]  # Gives the scalar that fills each leaf of a value.

_LONGEST = 2**31 - 1
_FORCED_RATE = 0.1  # Sequences and episodes last many calls.


def checked_period(every: Any) -> int | None:
    if every is None:
        return None
    period = arguments.period(every, traced=False)
    if period > _LONGEST:
        raise ValueError(f"every must be at most {_LONGEST}, but is {period}. Use None for no schedule.")
    return period


def new_counter() -> jax.Array:
    return jnp.zeros((), jnp.int32)


def tick(calls: Any, every: int, advance: ArrayLike = True) -> tuple[Any, Any]:
    """Whether a reset is due, and the calls since the last one. The count never passes `every`."""
    due = calls >= every
    counted = jnp.where(due, 1, calls + 1)
    return (due, counted) if advance is True else (due & advance, jnp.where(advance, counted, calls))


def constant_of(initialiser: Callable[[], Any]) -> Constant | None:
    """Whether an initialiser fills each array with one number that does not depend on data or keys."""
    try:
        jaxpr, _ = jax_core.trace_open(lambda: jax.tree.leaves(initialiser()), (), "an initialiser")
    except Exception:  # It needs a key that is gone, or concrete values. Recording its result is always right.
        return None
    jaxpr, used = jax_core.dce(jaxpr, [True] * len(jaxpr.out_avals), keep=False)
    if any(used) or not analysis.is_uniform(jaxpr) or any(map(arrays.is_key, jaxpr.out_avals)):
        return None
    return lambda: analysis.uniform_values(jaxpr)


def to_record(values: Mapping[Key, Any], constants: Mapping[Key, Constant | None]) -> dict[Key, Any]:
    """The initial values to keep as state. Copies, since a buffer cannot be donated twice.

    A module with any such value keeps its constants too, as scalars: one like Haiku's BatchNorm
    declares only part of its state when it is not training.
    """
    if all(constants.get(path) for path in values):
        return {}
    kept = {path: constant() if (constant := constants.get(path)) else value for path, value in values.items()}
    kept = {path: jax.tree.structure(values[path]).unflatten(jax.tree.leaves(x)) for path, x in kept.items()}
    return jax.tree.map(jnp.array, kept)


@dataclasses.dataclass(frozen=True)
class Policy:
    """A wrapper's arguments."""

    every: int | None
    init: PyTree
    axis: Any
    strategy: Strategy
    name: str | None = None

    def __post_init__(self) -> None:
        arguments.check_options(self.strategy, None)
        object.__setattr__(self, "every", checked_period(self.every))

    @property
    def needs_initialisers(self) -> bool:
        return any(x is None for x in jax.tree.leaves(self.init, lambda x: x is None))

    def counts(self, advance: ArrayLike) -> bool:
        return self.every is not None and advance is not False

    def may_fire(self, reset: ArrayLike | None, advance: ArrayLike) -> bool:
        return self.counts(advance) or (reset is not None and reset is not False)

    def apply(
        self,
        state: Mapping[Path, PyTree],
        counters: Collection[Path],
        initial: Callable[[Path], Sequence[Any] | None],
        calls: Any,
        reset: ArrayLike | None,
        advance: ArrayLike,
    ) -> tuple[dict[Path, PyTree], Any]:
        """The state and the counter just before a call. `initial` gives the leaves of an initial value.

        `counters` are those of wrappers further in. They have no rows, and restart with the whole state.
        """
        inner_calls = {path: state[path] for path in counters}
        state = {path: value for path, value in state.items() if path not in counters}
        paths = sorted(state)  # The order in which JAX flattens nested dicts.
        flats = [Flat(*jax.tree.flatten(state[path])) for path in paths]
        labels = ["/".join(map(str, path)) for path in paths]
        names = [name for flat, label in zip(flats, labels) for name in flat.labels(label)]
        tree = Flat(*jax.tree.flatten(_nested(state)))
        given = initial_values.initial_leaves(self.init, tree)

        def completed(values: list[Any]) -> list[Any]:
            rest, full = iter(values), []
            for path, flat, label in zip(paths, flats, labels):
                own = [next(rest) for _ in flat.leaves]
                if any(x is None for x in own):
                    if (declared := initial(path)) is None or len(declared) != len(own):
                        raise ValueError(
                            f"Resettable does not know the initial value of {label}: this call does not "
                            "declare it, and none was recorded at init. Initialise the model with the wrapper in "
                            "place, or pass init=."
                        )
                    own = [y if x is None else x for x, y in zip(own, declared)]
                full += own
            return full

        fresh = (lambda: completed(given())) if callable(given) else completed(given)

        def run(pred: Any, rate: float | None) -> Flat:
            if not pred.ndim:
                inner_calls.update({path: jnp.where(pred, 0, count) for path, count in inner_calls.items()})
            options = {"strategy": self.strategy, "rate": rate, "name": self.name}
            return Flat(resets.reset_leaves(pred, tree, names, fresh, self.axis, **options), tree.treedef)

        forced = None if reset is None or reset is False else arguments.predicate(reset, "reset")
        if self.every is not None and self.counts(advance):
            due, calls = tick(
                calls, self.every, advance if advance is True else arguments.predicate(advance, "advance")
            )
            if forced is not None and not forced.ndim:
                due, forced = due | forced, None
            tree = run(due, 1 / self.every)
        if forced is not None:
            tree = run(forced, _FORCED_RATE)
        leaves = iter(tree.leaves)
        new = {path: flat.treedef.unflatten([next(leaves) for _ in flat.leaves]) for path, flat in zip(paths, flats)}
        return new | inner_calls, calls


def _nested(state: Mapping[Path, PyTree]) -> dict[Any, Any]:
    tree: dict[Any, Any] = {}
    for (*parents, last), value in state.items():
        node = tree
        for part in parents:
            node = node.setdefault(part, {})
        node[last] = value
    return tree
