"""The user's line behind a call or an equation."""

import inspect
import os
import sys
from collections.abc import Iterable, Iterator

from statefx._compat import jax_core

_LIBRARIES = ("statefx", "jax", "haiku", "flax", "optax")


def _folders() -> tuple[str, ...]:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    return tuple(os.path.dirname(file) + os.sep for file in files if file)


def outside_libraries(frames: Iterable[tuple[str, int]]) -> Iterator[str]:
    folders = _folders()
    for file, line in frames:
        if not file.startswith(folders) and os.path.basename(file) != "contextlib.py":
            yield f"{file}:{line}"


def first_outside_libraries(frames: Iterable[tuple[str, int]]) -> str | None:
    return next(outside_libraries(frames), None)


def is_installed(line: str) -> bool:
    """Whether a line is in a package, which the user cannot edit."""
    return any(f"{os.sep}{folder}{os.sep}" in line for folder in ("site-packages", "dist-packages"))


def caller() -> str:
    def stack() -> Iterator[tuple[str, int]]:
        frame = inspect.currentframe()
        while frame is not None:
            yield frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back

    return first_outside_libraries(stack()) or "unknown"


def of(eqn: jax_core.Eqn, default: str = "unknown") -> str:
    """The frames of an equation end at the jaxpr that holds it, so one in a library's `jit` has no line."""
    return first_outside_libraries(jax_core.frames(eqn)) or default


def is_ours(eqn: jax_core.Eqn) -> bool:
    """Whether statefx's own code made an equation."""
    ours, of_jax = _folders()[:2]
    return next((file for file, _ in jax_core.frames(eqn) if not file.startswith(of_jax)), "").startswith(ours)
