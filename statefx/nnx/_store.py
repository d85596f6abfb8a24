"""How to read, roll back and write NNX objects.

A branch runs on the objects themselves and is undone afterwards, so an operand and a closure are
one object.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from statefx._objects import host_arrays
from statefx._objects.missing import MISSING
from statefx._objects.snapshot import Change, Snapshot, not_a_pytree
from statefx._state import streams
from statefx._state.store import Draws, Key, Store, Updates, pad_log
from statefx.nnx import _bridge, _model
from statefx.nnx import _compat as nnx_private
from statefx.nnx._watch import Aliases


class _Key(NamedTuple):
    """The value of a Variable, or an attribute of a module. Neither need be hashable, so the owner goes by identity."""

    owner: int
    name: str


class _Added(NamedTuple):
    """A Variable that a branch adds to a module, less its value."""

    kind: Any
    metadata: dict[str, Any]


class NnxStore(Store):
    adapter = "statefx.nnx"

    def __init__(self, roots: Mapping[str, Any]) -> None:
        """`roots` are the operands and the functions, by name."""
        self._search = search = _model.find(roots)
        if hijax := list(search.found(nnx_private.HIJAX)):
            raise TypeError(
                f"{search.name(hijax[0])} is a hijax Variable, which cannot be carried out of a branch. "
                "Convert the model with nnx.vars_as(model, hijax=False)."
            )
        self._snapshot = Snapshot(search, nnx_private.is_object, nnx_private.is_object, nnx_private.is_data)
        self._guards, self._aliases = search.guards, Aliases(search)
        self._owners: dict[int, Any] = {}
        self._added: dict[_Key, _Added] = {}

    @contextlib.contextmanager
    def branch(self) -> Iterator[Updates]:
        updates = Updates()
        with self._guards.lent(), host_arrays.read_only(self._snapshot, self.copying):
            yield updates
        self._aliases.check()
        changes = [change for change in self._snapshot.undo() if not nnx_private.is_bookkeeping(change.key)]
        for change in sorted(changes, key=self._order):
            key = _Key(id(change.owner), change.key)
            self._owners[key.owner] = change.owner
            updates.written[key] = self._carried(key, change)

    def call(self, fun: Callable[..., Any], *args: Any) -> Any:
        with _bridge.keeping_variables(self._search):
            return fun(*args)

    def _order(self, change: Change) -> tuple[bool, int, list[int]]:
        """Variables first, and the nearest first. The keys in saved plans depend on this order."""
        positions = self._snapshot.positions(change)
        return not nnx_private.is_variable(change.owner), len(positions), positions

    def _carried(self, key: _Key, change: Change) -> Any:
        """The value to carry out of the branch, if the change is one that can depend on a predicate."""
        if change.uncopied:
            raise not_a_pytree(self.label(key), change.uncopied)
        if key.name == nnx_private.METADATA:
            raise _refusal(f"the metadata of {self.label(key)}")
        if not self._guards.were_current(change.owner):  # NNX does not guard the containers in an object.
            raise flax.errors.TraceContextError(f"Cannot mutate {self.label(key)} from a different trace level")
        if key.name == nnx_private.VALUE:
            return change.new
        if nnx_private.is_bridge(type(change.owner)) and _bridge.only_adds(change, self.is_object):
            return change.new
        if change.old is MISSING and nnx_private.is_variable(change.new) and not self.is_object(change.new):
            added = _Added(type(change.new), change.new.get_metadata())
            if not change.new.ref and self._added.setdefault(key, added) == added:
                return change.new.get_raw_value()
        elif change.old is not MISSING and change.new is not MISSING and _only_data_differs(change):
            return change.new
        raise _refusal(self.label(key))

    def read(self, key: Key) -> Any:
        owner = self._owners[key.owner]
        return owner.get_raw_value() if key.name == nnx_private.VALUE else vars(owner).get(key.name, MISSING)

    def write(self, key: Key, value: Any) -> None:
        owner, old = self._owners[key.owner], self.read(key)
        value = self._snapshot.merged(old, value)
        if key in self._added:
            kind, metadata = self._added[key]
            setattr(owner, key.name, kind.from_metadata(value, metadata))
        elif key.name == nnx_private.VALUE:
            owner.set_raw_value(value)
        elif value is not old:
            setattr(owner, key.name, nnx.data(value) if old is MISSING else value)

    def label(self, key: Key) -> str:
        owner = self._owners[key.owner]
        return nnx_private.label(self._search.name(owner), owner, key.name)

    def abort(self) -> None:
        self._snapshot.undo()
        self._aliases.undo()

    def named_values(self) -> Iterator[tuple[str, Any]]:
        for variable in self._search.found(nnx_private.VARIABLE):
            yield self._search.name(variable), variable.get_raw_value()

    def holds(self, container: Any) -> bool:
        return self._search.has_found(container) and self._snapshot.is_state(container)

    def is_object(self, value: Any) -> bool:
        return nnx_private.is_object(value) and self._search.has_found(value)

    def padding(self, key: Key, types: Sequence[Any]) -> Callable[[Any], Any] | None:
        if key.name != nnx_private.VALUE and key not in self._added:
            return None
        kind = self._added[key].kind if key in self._added else type(self._owners[key.owner])
        is_log = all(each is MISSING or type(each) is tuple for each in types)
        return pad_log(types) if is_log or issubclass(kind, nnx.Intermediate) else None

    def is_stream(self, key: Key) -> bool:
        return isinstance(self._owners[key.owner], nnx.RngCount)

    def lane(self, number: jax.Array) -> contextlib.AbstractContextManager[None]:
        keys = (each for each in self._search.found(nnx_private.VARIABLE) if isinstance(each, nnx.RngKey))
        usable = [key for key in keys if not jnp.ndim(key.get_raw_value()) and self._guards.were_current(key)]
        return _folded_in(number, usable)

    def keep_shared(self, key: Key, stream: Any, index: Any, draws: Sequence[Draws]) -> Any:
        count = self._owners[key.owner]
        # A count that is shared while its key is not belongs to a stream that is not shared.
        holders = (entry.holder for entry in self._search.entries_holding(count))
        keys = [holder.key.get_raw_value() for holder in holders if isinstance(holder, nnx.RngStream)]
        furthest = functools.reduce(jnp.maximum, [each.stream_after() for each in draws], count.get_raw_value())
        return streams.keep_shared(index, [count.get_raw_value(), *keys], stream, furthest, counts=True)


@contextlib.contextmanager
def _folded_in(number: jax.Array, keys: Sequence[Any]) -> Iterator[None]:
    """A draw folds the count into the key, so the lanes' keys come from one that no count reaches."""
    shared = [key.get_raw_value() for key in keys]
    folded = [jax.random.fold_in(jax.random.fold_in(each, np.uint32(2**32 - 1)), number) for each in shared]
    for key, own in zip(keys, folded):
        key.set_raw_value(own)
    yield
    for key, own, before in zip(keys, folded, shared):
        if key.get_raw_value() is own:  # A new seed is a write like any other.
            key.set_raw_value(before)


def _only_data_differs(change: Change) -> bool:
    """Whether a change to an attribute leaves the graph of modules and Variables, and all that is static, alone."""
    old, new = (jax.tree.leaves(value, nnx_private.is_object) for value in (change.old, change.new))
    if list(map(id, filter(nnx_private.is_object, old))) != list(map(id, filter(nnx_private.is_object, new))):
        return False
    holds_arrays = bool(old) and all(isinstance(x, jax.Array | np.ndarray) for x in old)
    return holds_arrays or nnx_private.is_data(change.owner, change.key)


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"A branch changes {what}, and a change to the structure or static attributes of a module cannot depend "
        "on a traced predicate. Make the change outside the conditional or loop, or assign to an existing Variable."
    )
