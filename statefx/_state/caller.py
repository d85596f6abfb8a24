"""Calls a user's function, and refuses a write that its store would neither carry nor undo.

A write to an argument, which is a copy, would be lost. A write to the state of another framework than the store's, or
to a container that the function closes over, would take effect whether or not the branch is taken.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from statefx._objects.aliases import Aliases
from statefx._state import purity
from statefx._state.purity import Objects
from statefx._state.store import Store, nodes
from statefx._state.traces import Flat


class Caller:
    """Calls the functions of one conditional or loop.

    Args:
        store: Is in a `branch` during each call.
        funs: The functions, by name.
        given: The user's own arguments, of which the functions get copies.
    """

    def __init__(self, store: Store, funs: Mapping[str, Callable[..., Any]], given: Sequence[Any]) -> None:
        self._store, self._funs, self._given = store, funs, tuple(given)
        self._others = [each for each in purity.loaded() if store.needs_checks and each.adapter != store.adapter]
        roots = {"operands": self._given, **funs}
        self._watches = [(objects.watch(roots), each.adapter) for each in self._others if (objects := each.objects())]
        self._aliases = Aliases(funs if store.needs_checks else {}, _object_kinds())

    def call(self, label: str, *copies: Any) -> Any:
        with self.watching():
            return on_copies(label, self._funs[label], self._given, copies, self._store, self._is_state)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Refuses a write to the state of another framework, or to a container that is no store's."""
        with contextlib.ExitStack() as stack:
            if self._store.holds_state:  # The store of the core watches every framework by itself.
                stack.enter_context(purity.running_unchanged(self._others))
            for watch, adapter in self._watches:
                stack.enter_context(purity.unchanged(watch, adapter))
            stack.enter_context(self._aliases.unchanged(self._is_state))
            yield

    def _is_state(self, container: object) -> bool:
        stores = [self._store, *(watch for watch, _ in self._watches)]
        return any(store.holds(container) for store in stores) or _is_running_state(container)

    def checked(self) -> list[Callable[..., Any]]:
        """The functions, in order, with the checks around them."""
        return [functools.partial(self.call, label) for label in self._funs]


def may_be_state(args: object) -> bool:
    """Whether some arguments may be part of a model. Outside every transform, only the framework's objects are."""
    found, frameworks, kinds = nodes(args), purity.loaded(), _object_kinds()
    is_running = any(each.running_store() for each in frameworks)
    return bool(frameworks) and (is_running or any(isinstance(x, (jax.core.Tracer, *kinds)) for x in found))


def _object_kinds() -> tuple[type, ...]:
    return tuple(kind for each in purity.loaded() if (objects := each.objects()) for kind in objects.kinds)


def _is_running_state(container: object) -> bool:
    """Whether a container is part of the state of an `init` or `apply` that is running."""
    return any(store.holds(container) for each in purity.loaded() if (store := each.running_store()))


def on_copies(
    label: str,
    fun: Callable[..., Any],
    given: tuple[Any, ...],
    copies: tuple[Any, ...],
    store: Store,
    is_state: Callable[[object], bool] = _is_running_state,
) -> Any:
    """Calls `fun(*copies)`. It may edit the copy of some state only if it returns that very copy."""
    flatten = lambda tree: Flat(*jax.tree.flatten(tree, store.is_object))
    before, copied = flatten(copies), nodes(copies, store.is_object)
    output = store.call(fun, *copies)
    if flatten(copies).is_same(before):
        return output

    # Some copy was edited. Walk the caller's tree, the copy and an unedited copy together, to find out whose it was.
    frameworks = [(objects, each.adapter) for each in purity.loaded() if (objects := each.objects())]
    returned = nodes(output, store.is_object)
    identities, edited, end = set(map(id, returned)), [], 0
    originals, unedited = nodes(given, store.is_object), nodes(before.tree(), store.is_object)
    for i, (original, copy, old) in enumerate(zip(originals, copied, unedited)):
        # The nodes before `end` lie inside one that has been judged already, and a tuple cannot be edited.
        if i < end or isinstance(copy, tuple):
            continue
        then, now = flatten(old), flatten(copy)
        if id(copy) in identities or now.is_same(then):
            end = i + then.treedef.num_nodes
        elif owners := [each for each in frameworks if issubclass(type(copy), each[0].kinds)]:
            end, (objects, adapter) = i + then.treedef.num_nodes, owners[0]
            if lost := next(_lost(then, now, returned, objects), None):
                what = f"{type(copy).__name__}{lost.strip()} in its own copy of an argument"
                raise ValueError(purity.impure_message(what, adapter, "return the changed object itself"))
        else:
            edited.append(original)
    # A container that is not state is the function's to use as scratch, as in `lax`.
    if held := list(filter(is_state, edited)):
        raise ValueError(
            f"{label} edits a {type(held[0]).__name__} of the state in its arguments. Those are copies, so the edit "
            "would be lost. Close over it in an adapter's conditional or loop, or return it itself and store it."
        )
    return output


def _lost(then: Flat, now: Flat, returned: Sequence[Any], objects: Objects) -> Iterator[str]:
    """The paths of an object's changes, less those that come out in its extracted state, such as `nnx.state(m)`."""
    if then.treedef != now.treedef:
        yield "'s structure or static attributes"
        return
    kept = set(map(id, jax.tree.leaves([node for node in returned if isinstance(node, objects.extract)])))
    for path, old, new in zip(now.labels(" "), then.leaves, now.leaves):
        if new is not old and id(new) not in kept:
            yield path
