"""Catches a function that must be pure, but writes the state of a framework that is running around it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from statefx._state.store import Store, Updates


class Framework(NamedTuple):
    """A framework that lets any function write its state. NNX is not one: it refuses a write from another trace."""

    module: str
    adapter: str
    running_store: Callable[[], Store | None]  # None outside `init` and `apply`.


# The adapters lie above this layer, so the package fills this in when it is imported.
FRAMEWORKS: list[Framework] = []


class Pure(Store):
    """The store of the core's functions. It carries no state, and refuses a change to any."""

    holds_state = False

    @contextlib.contextmanager
    def branch(self) -> Iterator[Updates]:
        with contextlib.ExitStack() as stack:
            # Only a framework that the program has loaded can be running.
            for framework in FRAMEWORKS:
                if framework.module in sys.modules and (store := framework.running_store()) is not None:
                    stack.enter_context(_unchanged(store, framework.adapter))
            yield Updates()


@contextlib.contextmanager
def _unchanged(store: Store, adapter: str) -> Iterator[None]:
    with store.transaction():
        with store.branch() as updates:
            yield
        for key in updates.created | updates.written:
            raise ValueError(
                f"A function passed to statefx changes {store.label(key)}, but the functions that statefx.cond, "
                f"while_loop and the rest of the core take must be pure. Use {adapter}.cond, switch, when or "
                "while_loop, which carry state, or make the change outside."
            )
