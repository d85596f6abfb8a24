"""Fresh keys on each trip of a loop.

Linen counts draws in Python, so a traced body would draw the same keys on every trip. As `nn.while_loop` does, the
number of the trip is folded into the streams. But that is done on the scopes themselves, for closures to see it too.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
from flax.core import Scope
from flax.core.scope import in_filter

from statefx._objects import containers
from statefx.linen import _compat as linen_private
from statefx.linen._watch import scope_of


@contextlib.contextmanager
def folded_in(trip: jax.Array, found: Sequence[Any], split_rngs: Mapping[Any, bool]) -> Iterator[None]:
    """Folds the trip into the streams of some modules, variables and scopes. New children inherit those."""
    mark, undo = linen_private.next_serial(), contextlib.ExitStack()
    adopted: set[int] = set()
    originals: dict[int, dict[str, Any]] = {}  # The streams that each scope had.
    keys: dict[int, jax.Array] = {}  # The scopes under a root share a key, and differ in a static suffix.

    def fold(name: str, stream: Any) -> Any:
        if not next((split for names, split in split_rngs.items() if in_filter(names, name)), True):
            return stream
        if id(stream.rng) not in keys:
            keys[id(stream.rng)] = jax.random.fold_in(stream.rng, trip)
        return stream.replace(rng=keys[id(stream.rng)])

    def adopt(holder: Any) -> None:
        if id(holder) in adopted or (scope := scope_of(holder)) is None:
            return
        adopted.add(id(holder))
        if id(scope) not in originals:
            originals[id(scope)] = scope.rngs
            scope.rngs = {name: fold(name, stream) for name, stream in scope.rngs.items()}
        undo.callback(_restore, holder, scope, originals[id(scope)])
        if isinstance(holder, nn.Module):
            # The children that it builds from here on will hold the trip's tracer.
            children = linen_private.children_of(holder)
            undo.callback(containers.refill, children, dict(children))

    def on_method(call: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object], context: Any) -> Any:
        if linen_private.serial(context.module) < mark:  # It is older than the trip, and the search may have missed it.
            adopt(context.module)
        return call(*args, **kwargs)

    with undo, nn.intercept_methods(on_method):
        for holder in found:
            adopt(holder)
        yield


def _restore(holder: Any, scope: Scope, streams: dict[str, Any]) -> None:
    # They differ if a compact method has run, which leaves its module with a copy of its scope.
    scope.rngs = scope_of(holder).rngs = streams
