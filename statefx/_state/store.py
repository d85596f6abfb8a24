"""What a framework adapter tells conditionals and loops about its state."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from statefx._compat.jax_core import Jaxpr, PyTree
from statefx._jaxpr import arrays
from statefx._objects.host_arrays import Copying
from statefx._objects.missing import MISSING

T = TypeVar("T")
Key = Any  # Hashable; each store has its own kind.


@dataclasses.dataclass
class Updates:
    """What one branch did to the state."""

    written: dict[Key, PyTree] = dataclasses.field(default_factory=dict)  # These hold if the branch is taken.
    created: dict[Key, PyTree] = dataclasses.field(default_factory=dict)  # These hold whichever is taken.
    new_layers: list[str] = dataclasses.field(default_factory=list)  # Unnamed modules that it built and initialised.


class Draws(NamedTuple):
    """How one branch moves a random stream on, as a computation that is safe to run outside the branch."""

    jaxpr: Jaxpr
    stream_after: Callable[[], Any]


class Store:
    """State that branches may write. A store serves one conditional or one loop. This base class holds none."""

    adapter: str | None = None  # The name of the framework's adapter.
    holds_state = True  # False for the pure functions of the core, whose results are all that they do.
    needs_checks = True  # Whether a function might change state that this store does not know of.
    always_runs = False  # Set under a mask. No change then depends on the predicate, and any can be carried.

    @contextlib.contextmanager
    def branch(self) -> Iterator[Updates]:
        """Surrounds a branch or a loop's function, inside its trace. Afterwards it reports its updates, undone."""
        yield Updates()

    def call(self, fun: Callable[..., Any], *args: Any) -> Any:
        """Calls a function of the user's, inside `branch`."""
        return fun(*args)

    def read(self, key: Key) -> PyTree:
        """The value under a key that a branch has changed, or MISSING."""
        raise KeyError(key)

    def write(self, key: Key, value: PyTree) -> None:
        raise KeyError(key)

    def label(self, key: Key) -> str:
        return str(key)

    def finish(self) -> None:
        """Called once the conditional or loop has succeeded."""

    def abort(self) -> None:
        """Puts everything back as it was when the store was made."""

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise
        self.finish()

    @functools.cached_property
    def copying(self) -> Copying:
        return Copying()

    def attempt(self, run: Callable[[], T]) -> T:
        """Calls `run` in a transaction, and a second time if it may have failed by writing to a NumPy array.

        The arrays of the state are read-only the first time, so that a branch that only reads them copies nothing.
        The second time, writable copies stand in for them. See `host_arrays`.
        """
        try:
            with self.transaction():
                return run()
        except ValueError:
            if not self.copying.may_have_missed:
                raise
        self.copying.is_on = True
        with self.transaction():
            return run()

    def named_values(self) -> Iterator[tuple[str, PyTree]]:
        """Everything that a branch could read, for reports."""
        yield from ()

    def holds(self, container: object) -> bool:
        """Whether this very dict, list or other pytree is a part of the state."""
        return any(node is container for _, value in self.named_values() for node in nodes(value))

    def is_object(self, value: object) -> bool:
        """Whether a value keeps its identity on the way into and out of a branch."""
        return False

    def padding(self, key: Key, types: Sequence[Any]) -> Callable[[Any], Any] | None:
        """A function that gives one structure to the different ones that branches leave under `key`, or None."""
        return None

    # Random streams.

    def is_stream(self, key: Key) -> bool:
        return False

    def keep_shared(self, key: Key, stream: Any, index: Any, draws: Sequence[Draws]) -> Any:
        """The random stream to store after the conditional.

        That is usually `stream`. But the lanes of a `vmap` that batches `index` may have shared one stream and drawn
        different numbers of keys from it. It must then stay shared, so it moves past the draws of every lane.
        `draws` has an entry for each branch that draws, or is empty if they are not known.
        """
        return stream

    # Loops, whose functions are traced more than once.

    def bookmark(self) -> Callable[[], None]:
        """Notes what the framework counts in Python, such as names of modules. The result puts that back."""
        return lambda: None

    def counted_draws(self) -> int:
        """How many keys have been drawn, if the framework counts that in Python and not in its state."""
        return 0

    def begin_trips(self) -> bool:
        """Called when a loop's functions have created what they need. Returns whether it is to use `trip`."""
        return False

    def trip(self, number: jax.Array) -> contextlib.AbstractContextManager[None]:
        """Surrounds a loop's function inside `branch`, for a framework that needs to know the trip."""
        return contextlib.nullcontext()


def nodes(tree: PyTree, is_leaf: Callable[[object], bool] = lambda _: False) -> list[Any]:
    """The containers and leaves of a pytree, each before what it holds."""
    found: list[Any] = []

    def note(node: Any) -> bool:
        found.append(node)
        return is_leaf(node)

    jax.tree.leaves(tree, note)
    return found


def pad_log(types: Sequence[Any]) -> Callable[[Any], Any]:
    """The padding for sown values: what a branch did not sow reads as zeros."""
    present = [kind for kind in types if kind is not MISSING]

    if all(isinstance(kind, Mapping) for kind in present):
        pads = {name: pad_log([kind.get(name, MISSING) for kind in present]) for kind in present for name in kind}

        def pad_each(log: Any) -> Any:
            own = {} if log is MISSING else log
            return {name: pad(own.get(name, MISSING)) for name, pad in pads.items()}

        return pad_each

    if all(type(kind) is tuple for kind in present):
        longest = max(present, key=len)

        def extend(log: Any) -> Any:
            own = () if log is MISSING else log
            return own + _zeros(longest[len(own) :])

        return extend

    return lambda log: _zeros(present[0]) if log is MISSING else log


def _zeros(types: Any) -> Any:
    return jax.tree.map(lambda x: arrays.zeros(x) if isinstance(x, jax.core.ShapedArray) else x, types)
