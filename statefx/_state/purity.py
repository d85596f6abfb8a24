"""Catches a branch of the core conditionals that writes Haiku or linen state."""

import contextlib
import importlib
import sys
from collections.abc import Iterator

from statefx._state.store import Changes, Store


class Pure(Store):
    holds_state = False

    @contextlib.contextmanager
    def branch(self) -> Iterator[Changes]:
        # Only frameworks that the program has loaded can be in use.
        loaded = [name for name, module in (("haiku", "haiku"), ("linen", "flax.linen")) if module in sys.modules]
        taken = {name: importlib.import_module(f"statefx.{name}._compat").Snapshot.if_active() for name in loaded}
        snapshots = {name: snapshot for name, snapshot in taken.items() if snapshot is not None}
        try:
            yield Changes()
        finally:
            changes = {name: snapshot.undo() for name, snapshot in snapshots.items()}
        for name, changed in changes.items():
            if changed:
                raise ValueError(
                    f"A branch or init function changes {changed}, but those of statefx.cond, switch and the "
                    f"resets must be pure. Use statefx.{name}.cond or statefx.{name}.switch, which carry state "
                    "out of a branch, or make the change outside."
                )
