"""Catches a function that must be pure, but changes a framework's state."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from statefx._state.store import Store, Updates


class Framework(NamedTuple):
    """The two ways in which a write to a framework's state could be lost without an error."""

    module: str
    adapter: str
    # State that any function may write while `init` or `apply` runs. None outside them.
    running_store: Callable[[], Store | None] = lambda: None
    # Whether a pytree holds state. As an argument it is copied, and a write would reach only the copy.
    is_stateful: Callable[[Any], bool] = lambda _: False


# The adapters lie above this layer, so the package fills this in when it is imported.
FRAMEWORKS: list[Framework] = []


class Pure(Store):
    """The store of the core's functions. It carries no state, and refuses a change to any."""

    holds_state = False

    def __init__(self, *, repeats: bool = False) -> None:
        """A function that `repeats` is traced once for many runs, so all would get the same key from a draw."""
        self._repeats = repeats

    @contextlib.contextmanager
    def branch(self) -> Iterator[Updates]:
        with contextlib.ExitStack() as stack:
            for framework in _loaded():
                if (store := framework.running_store()) is not None:
                    stack.enter_context(_unchanged(store, framework.adapter, self._repeats))
            yield Updates()

    def call(self, fun: Callable[..., Any], *args: Any) -> Any:
        watched = [
            (framework, tree, dict(jax.tree.leaves_with_path(tree)))
            for framework in _loaded()
            for tree in filter(framework.is_stateful, jax.tree.leaves(args, framework.is_stateful))
        ]
        output = fun(*args)
        returned = set(map(id, jax.tree.leaves(output))) if watched else set()
        for framework, tree, before in watched:
            for path, leaf in jax.tree.leaves_with_path(tree):
                if leaf is not before.get(path) and id(leaf) not in returned:
                    label = f"{type(tree).__name__}{jax.tree_util.keystr(path)} in its own copy of an argument"
                    raise ValueError(_impure_message(label, framework.adapter, "return the changed object"))
        return output


def _loaded() -> list[Framework]:
    """Only a framework that the program has imported can have state."""
    return [framework for framework in FRAMEWORKS if framework.module in sys.modules]


@contextlib.contextmanager
def _unchanged(store: Store, adapter: str, repeats: bool) -> Iterator[None]:
    with store.transaction():
        draws = store.counted_draws() if repeats else 0
        with store.branch() as updates:
            yield
        if changed := [*updates.created, *updates.written]:
            raise ValueError(_impure_message(store.label(changed[0]), adapter, "make the change outside"))
        if repeats and store.counted_draws() != draws:
            raise ValueError(_impure_message("a random stream", adapter, "pass a key in"))


def _impure_message(label: str, adapter: str, other_remedy: str) -> str:
    return (
        f"A function passed to statefx changes {label}, but the functions that statefx.cond, while_loop and the rest "
        f"of the core take must be pure. Use {adapter}.cond, switch, when or while_loop, which carry state, or "
        f"{other_remedy}."
    )
