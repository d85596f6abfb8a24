"""Watches calls on one object, where linen has no public hook. No class is patched."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def hooked(owner: object, method: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Sends calls of one object's method to `hook(method, ...)`."""
    previous = vars(owner).get(method)
    vars(owner)[method] = functools.partial(hook, getattr(owner, method))
    try:
        yield
    finally:
        vars(owner).pop(method, None)
        if previous is not None:
            vars(owner)[method] = previous
