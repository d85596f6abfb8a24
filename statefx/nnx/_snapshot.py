"""What NNX Variables and modules hold, and how to put it back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from statefx._state import ledger
from statefx._state.store import MISSING
from statefx.nnx import _compat as objects


class Undone(NamedTuple):
    """Variables and modules go by their positions."""

    values: dict[int, Any]
    metadata: list[int]
    attributes: dict[tuple[int, str], ledger.Change]  # MISSING before one is added, and after it is deleted.


class Snapshot:
    def __init__(self, variables: Sequence[Any], nodes: Sequence[Any]) -> None:
        self.variables, self.nodes = variables, nodes
        self.values = objects.raw_values(variables)
        self.metadata = ledger.Ledger(objects.metadata(variables))
        self.fields = fields = ledger.Ledger(list(map(vars, nodes)))
        # Lists and dicts without data, such as a log, are the user's own.
        held = (
            entry for entry in fields.holding(lambda kind: kind in (list, dict)) if nnx.has_data(fields.values[entry])
        )
        self.containers = {entry: _copy(fields.values[entry]) for entry in held}
        self.trees = ledger.of_type(self.values, lambda kind: not issubclass(kind, jax.Array | jax.core.Tracer))

    def detach(self) -> None:
        """Gives each Variable that holds containers its own, because those can change in place."""
        for i in self.trees:
            objects.put_back(self.variables[i], jax.tree.map(lambda x: x, self.values[i]))

    def restore(self) -> Undone:
        return Undone(self._restore_values(), self._restore_metadata(), self._restore_attributes())

    def _restore_values(self) -> dict[int, Any]:
        now = objects.raw_values(self.variables)
        replaced = list(ledger.differing(now, self.values))
        for i in replaced:
            objects.put_back(self.variables[i], self.values[i])
        return {i: now[i] for i in replaced if not _same(now[i], self.values[i])}

    def _restore_metadata(self) -> list[int]:
        now, edited = objects.metadata(self.variables), self.metadata.changed()
        touched = sorted({*edited, *ledger.differing(now, self.metadata.dicts)})
        changed = [i for i in touched if not _same(now[i], self.metadata.contents(i))]
        self.metadata.restore(edited)
        for i in touched:
            objects.put_back_metadata(self.variables[i], self.metadata.dicts[i])
        return changed

    def _restore_attributes(self) -> dict[tuple[int, str], ledger.Change]:
        fields = self.fields
        edited = {entry: saved for entry, saved in self.containers.items() if not _same(fields.values[entry], saved)}
        touched = sorted({*fields.changed(), *map(fields.owner, edited)})
        now = [{name: _copy(value) for name, value in objects.fields(self.nodes[i])} for i in touched]
        fields.restore(touched)
        for entry, saved in edited.items():
            ledger.refill(fields.values[entry], _copy(saved))
        changes: dict[tuple[int, str], ledger.Change] = {}
        for i, new in zip(touched, now):
            old = dict(objects.fields(self.nodes[i]))
            pairs = {name: ledger.Change(old.get(name, MISSING), new.get(name, MISSING)) for name in new | old}
            changes |= {(i, name): pair for name, pair in pairs.items() if not _same(*pair)}
        return changes


def _copy(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy(x) for key, x in value.items()}
    return list(map(_copy, value)) if type(value) is list else value


def _same(a: Any, b: Any) -> bool:
    """NNX's transforms rebuild containers and static values, but not Variables, modules or arrays."""
    if a is b:
        return True
    if type(a) is not type(b) or isinstance(a, (*objects.KINDS, jax.Array, np.ndarray)):
        return False
    if type(a) is dict:
        return a.keys() == b.keys() and all(_same(x, b[key]) for key, x in a.items())
    if jax.tree_util.all_leaves([a]):
        return (a == b) is True
    (xs, left), (ys, right) = (jax.tree.flatten(v, lambda x, v=v: x is not v) for v in (a, b))  # type: ignore[misc]
    return left == right and all(map(_same, xs, ys))
