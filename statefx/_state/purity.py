"""Catches a function that must be pure, but changes a framework's state."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from statefx._state.store import Store, Updates


class Objects(NamedTuple):
    """What there is to know of a framework whose state is in objects, which are pytrees."""

    kinds: tuple[type, ...]  # Its module and variable types. The core copies such an argument, which loses a write.
    extract: type  # The framework extracts their state into this type, such as `nnx.State`.
    watch: Callable[[dict[str, Any]], Store]  # Reports and undoes changes to those that some named values lead to.
    carry: Callable[[dict[str, Any]], Store]  # Lets a function make such changes, and carries them out of its trace.
    module: type  # The kind that a model or an optimizer is.
    jit: Callable[..., Any]  # The framework's own, which keeps what a function does to those.


class Framework(NamedTuple):
    """Where a write to a framework's state could be lost, or take effect in a branch that is not taken."""

    module: str
    adapter: str
    # State that any function may write while `init` or `apply` runs. None outside them.
    running_store: Callable[[], Store | None] = lambda: None
    objects: Callable[[], Objects | None] = lambda: None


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
        with running_unchanged(loaded(), repeats=self._repeats):
            yield Updates()


class Trusted(Store):
    """The store of functions that only run a jaxpr, and so can change nothing."""

    holds_state = needs_checks = False


def loaded() -> list[Framework]:
    """Only a framework that the program has imported can have state."""
    return [framework for framework in FRAMEWORKS if framework.module in sys.modules]


def modules_in(fun: Callable[..., Any] | None, arguments: Any) -> Objects | None:
    """The framework whose modules a call is on, if any."""
    for objects in filter(None, (framework.objects() for framework in loaded())):
        is_module = lambda x: isinstance(x, objects.module)  # noqa: B023
        if any(map(is_module, [fun, getattr(fun, "__self__", None), *jax.tree.leaves(arguments, is_module)])):
            return objects
    return None


@contextlib.contextmanager
def running_unchanged(frameworks: Sequence[Framework], *, repeats: bool = False) -> Iterator[None]:
    """Refuses a change to the state of the `init` or `apply` that is running."""
    with contextlib.ExitStack() as stack:
        for framework in frameworks:
            if (store := framework.running_store()) is not None:
                stack.enter_context(unchanged(store, framework.adapter, repeats=repeats))
        yield


@contextlib.contextmanager
def unchanged(store: Store, adapter: str, *, repeats: bool = False) -> Iterator[None]:
    with store.transaction():
        draws = store.counted_draws() if repeats else 0
        with store.branch() as updates:
            yield
        if changed := [*updates.created, *updates.written]:
            raise ValueError(impure_message(store.label(changed[0]), adapter, "make the change outside"))
        if repeats and store.counted_draws() != draws:
            raise ValueError(impure_message("a random stream", adapter, "pass a key in"))


def impure_message(label: str, adapter: str, other_remedy: str) -> str:
    return (
        f"A function passed to statefx changes {label}, but the functions that statefx.cond, while_loop and the rest "
        f"of the core take must be pure. Use {adapter}.cond, switch, when or while_loop, which carry state, or "
        f"{other_remedy}."
    )
