"""Runs an edit once JAX has emitted the whole module.

A lowering rule sees only the code before it, and in a function of its own not even the call. JAX has no
hook for a pass over the module, but it reports the end of lowering to `jax.monitoring`, in the same thread and
before anything reads the module. If that report stops coming, the edits are left out, which costs only speed.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax.monitoring
from jax.extend.mlir import ir

from statefx._hlo import edits_allowed

_LOWERED = "/jax/core/compile/jaxpr_to_mlir_module_duration"
_MOST_WAITING = 4  # A module whose lowering failed never finishes, and must be let go in the end.

Edit = Callable[..., None]


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.edits: list[tuple[ir.Module, dict[Edit, tuple[Any, ...]]]] = []


_waiting = _Waiting()


def when_finished(module: ir.Module, edit: Edit, *args: Any) -> None:
    """Calls `edit(module, *args)` once, at the end of lowering."""
    if not edits_allowed():
        return
    _start_listening()
    if all(module != other for other, _ in _waiting.edits):
        _waiting.edits.append((module, {}))
    next(edits for other, edits in _waiting.edits if other == module)[edit] = args


@functools.cache
def _start_listening() -> None:
    jax.monitoring.register_event_duration_secs_listener(_on_event)


def _on_event(event: str, duration_secs: float, **_: str | int) -> None:
    if event != _LOWERED:
        return
    # The event also comes when a rule lowers something else on the way, and when lowering fails.
    modules, _waiting.edits = _waiting.edits, []
    for module, edits in modules[-_MOST_WAITING:]:
        if _is_finished(module):
            with module.context, ir.Location.unknown():
                for edit, args in edits.items():
                    edit(module, *args)
        else:
            _waiting.edits.append((module, edits))


def _is_finished(module: ir.Module) -> bool:
    symbols = ir.SymbolTable(module.operation)
    if "main" not in symbols:
        return False
    operations = symbols["main"].regions[0].blocks[0].operations
    return len(operations) > 0 and operations[len(operations) - 1].operation.name == "func.return"
