"""How to read, roll back and write NNX objects.

A branch runs on the objects themselves and is undone afterwards, so an operand and a closure are
one object. Whatever the search misses stays locked by NNX, and a write to it raises.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from statefx._state import reach, streams
from statefx._state.arguments import Call
from statefx._state.store import MISSING, Changes, Key, Outcome, Store, pad_log
from statefx.nnx import _compat as objects
from statefx.nnx._snapshot import Snapshot, Undone


@dataclasses.dataclass(frozen=True)
class _Attribute:
    """An array that a module holds directly, or a Variable that a branch adds."""

    node: int
    name: str


class NnxStore(Store):
    """The key of a Variable, or of the module of an attribute, is its position among its kind."""

    def __init__(self, call: Call, operands: tuple[Any, ...]) -> None:
        roots = {f"operands[{i}]": x for i, x in enumerate(operands)} | dict(zip(call.labels, call.funs))
        self.search = reach.Search(roots, objects.KINDS, objects.inside, objects.BOOKKEEPING)
        for variable in objects.hijax_among(self.search.found):
            raise TypeError(
                f"{self.search.name(variable)} is a hijax Variable, which cannot be carried out of a branch. "
                "Convert the model with nnx.vars_as(model, hijax=False)."
            )
        self.writable = objects.Writable(self.search.found)
        self.variables, self.nodes = self.writable.variables, self.writable.nodes
        self.start = Snapshot(self.variables, self.nodes)
        self.added: dict[_Attribute, tuple[type, dict[str, Any]]] = {}

    @contextlib.contextmanager
    def branch(self) -> Iterator[Changes]:
        changes = Changes()
        self.start.detach()
        try:
            with self.writable.lent():
                yield changes
        finally:
            undone = self.start.restore()
        changes.written = self._written(undone)

    def _written(self, undone: Undone) -> dict[Key, Any]:
        for i in undone.metadata:
            raise _refusal(f"the metadata of {self.label(i)}")
        attributes = {_Attribute(*key): change for key, change in undone.attributes.items()}
        return undone.values | {key: self._carried(key, *change) for key, change in attributes.items()}

    def _carried(self, key: _Attribute, old: Any, value: Any) -> Any:
        if old is MISSING and objects.is_variable(value) and not self.is_object(value) and not value.ref:
            kind = self.added.setdefault(key, (type(value), value.get_metadata()))
            if kind == (type(value), value.get_metadata()):
                return value.get_raw_value()
        elif value is not MISSING:
            leaves = jax.tree.leaves(old, self.is_object)
            if leaves and all(isinstance(x, jax.Array | np.ndarray) for x in leaves):
                return value
        raise _refusal(self.label(key))

    def abort(self) -> None:
        self.start.restore()

    def read(self, key: Key) -> Any:
        if isinstance(key, _Attribute):
            return vars(self.nodes[key.node]).get(key.name, MISSING)
        return self.variables[key].get_raw_value()

    def write(self, key: Key, value: Any) -> None:
        if not isinstance(key, _Attribute):
            self.variables[key].set_raw_value(value)
            return
        if key in self.added:
            kind, metadata = self.added[key]
            value = kind.from_metadata(value, metadata)  # type: ignore[attr-defined]
        setattr(self.nodes[key.node], key.name, value)

    def label(self, key: Key) -> str:
        if isinstance(key, _Attribute):
            return f"{self.search.name(self.nodes[key.node])}.{key.name}"
        return self.search.name(self.variables[key])

    def named_values(self) -> Iterator[tuple[str, Any]]:
        return zip(map(self.search.name, self.variables), self.start.values)

    def is_object(self, value: Any) -> bool:
        return self.search.has_found(value)

    def reconcile(self, key: Key, kinds: Sequence[Any]) -> Callable[[Any], Any] | None:
        if isinstance(key, _Attribute) and key not in self.added:
            return None
        kind = self.added[key][0] if key in self.added else type(self.variables[key])
        is_log = all(each is MISSING or type(each) is tuple for each in kinds)
        return pad_log(kinds) if is_log or issubclass(kind, nnx.Intermediate) else None

    def settle(self, key: Key, value: Any, index: Any, outcomes: Callable[[], list[Outcome] | None]) -> Any:
        if isinstance(key, _Attribute) or not isinstance(count := self.variables[key], nnx.RngCount):
            return value
        owners = (node for node in self.nodes if vars(node).get("count") is count)
        before = [count.get_raw_value(), *(owner.key.get_raw_value() for owner in owners)]
        furthest = functools.reduce(jnp.maximum, [outcome.value() for outcome in outcomes() or ()], before[0])
        return streams.keep_shared(index, before, value, furthest, counts=True)


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"A branch changes {what}, and a change to the structure or static attributes of a module cannot depend "
        "on a traced predicate. Make the change outside the conditional, or assign to an existing Variable."
    )
