"""What a framework adapter tells the router about its state."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from statefx._jaxpr import arrays
from statefx._jaxpr.compat import Jaxpr

Key = Any  # Hashable; each store has its own kind.


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()
jax.tree_util.register_static(_Missing)


@dataclasses.dataclass
class Changes:
    """What one branch did to the state."""

    written: dict[Key, Any] = dataclasses.field(default_factory=dict)  # Holds if the branch is taken.
    created: dict[Key, Any] = dataclasses.field(default_factory=dict)  # Holds whichever is taken.


class Outcome(NamedTuple):
    """What one branch leaves under a key, as a computation that is safe to run outside it."""

    jaxpr: Jaxpr
    value: Callable[[], Any]


class Store:
    """State that branches may write. A store serves one conditional. This base class holds none."""

    holds_state = True  # False for the pure functions of the core, whose results are all that they do.

    @contextlib.contextmanager
    def branch(self) -> Iterator[Changes]:
        """Surrounds a branch, inside its trace. Afterwards it reports the changes and undoes them."""
        yield Changes()

    def finish(self) -> None:
        """Called once the conditional has succeeded."""

    def abort(self) -> None:
        """Puts everything back as it was before the conditional."""

    def read(self, key: Key) -> Any:
        """The value under a key that a branch has changed, or MISSING."""
        raise KeyError(key)

    def write(self, key: Key, value: Any) -> None:
        raise KeyError(key)

    def create(self, key: Key, value: Any) -> None:
        self.write(key, value)

    def label(self, key: Key) -> str:
        return str(key)

    def named_values(self) -> Iterator[tuple[str, Any]]:
        """Everything that a branch could read, for reports."""
        yield from ()

    def is_object(self, value: Any) -> bool:
        """Whether a value keeps its identity on the way into and out of a branch."""
        return False

    def reconcile(self, key: Key, types: Sequence[Any]) -> Callable[[Any], Any] | None:
        """If branches leave different structures under `key`: a function that gives them one."""
        return None

    def settle(self, key: Key, value: Any, index: Any, outcomes: Callable[[], list[Outcome] | None]) -> Any:
        """The value to write, once a traced `index` has chosen it."""
        return value


def pad_log(types: Sequence[Any]) -> Callable[[Any], Any]:
    """Reconciles sown values: what a branch did not sow reads as zeros."""
    present = [kind for kind in types if kind is not MISSING]
    if all(isinstance(kind, Mapping) for kind in present):
        pads = {name: pad_log([kind.get(name, MISSING) for kind in present]) for kind in present for name in kind}
        return lambda log: {
            name: pad(MISSING if log is MISSING else log.get(name, MISSING)) for name, pad in pads.items()
        }
    if all(type(kind) is tuple for kind in present):
        longest = max(present, key=len)
        return lambda log: (*(own := () if log is MISSING else log), *_zeros(longest[len(own) :]))
    return lambda log: _zeros(present[0]) if log is MISSING else log


def _zeros(types: Any) -> Any:
    return jax.tree.map(lambda x: arrays.zeros(x) if isinstance(x, jax.core.ShapedArray) else x, types)
