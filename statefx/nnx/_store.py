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

from statefx._compat.jax_core import PyTree
from statefx._objects import host_arrays
from statefx._objects.missing import MISSING
from statefx._objects.search import reached_from
from statefx._objects.snapshot import Change, Snapshot, not_a_pytree
from statefx._state import purity, streams
from statefx._state.store import Draws, Key, Store, Updates, pad_log
from statefx.nnx import _bridge, _guards
from statefx.nnx import _compat as nnx_private


class _Key(NamedTuple):
    """The value of a Variable, or an attribute of a module. Neither need be hashable, so the owner goes by identity."""

    owner: int
    name: str


class _Added(NamedTuple):
    """A Variable that a branch adds to a module, less its value."""

    kind: Any
    metadata: dict[str, Any]


class Watch(Store):
    """Reports and undoes any change to the NNX objects that some operands and functions lead to.

    The objects stay locked, so NNX refuses an assignment itself. It does not guard the dicts and lists in them.
    """

    allows_writes = False
    remedy = (
        "The functions that statefx.cond, while_loop and the rest of the core take must be pure. To change a module, "
        "use statefx.nnx.cond, switch, when or while_loop."
    )

    def __init__(self, roots: Mapping[str, object]) -> None:
        """`roots` are the operands and the functions, by name."""
        self._search = reached_from(dict(roots), nnx_private.LAYOUTS, is_data=nnx_private.is_data)
        self._snapshot = Snapshot(self._search, nnx_private.is_object, nnx_private.is_object, nnx_private.is_data)
        self._writes = _guards.Writes(self._search)
        self._owners: dict[int, Any] = {}

    @contextlib.contextmanager
    def branch(self) -> Iterator[Updates]:
        updates, copying = Updates(), self.copying if self.allows_writes else None
        with self._writes.recording(allow=self.allows_writes), _guards.with_remedy(self.remedy):
            # Swapping a NumPy array for its copy bypasses the guard. Checking each guard first records the old value,
            # so that the swap is rolled back as this thread's write.
            if copying and copying.is_on:
                for variable in self._search.found(nnx_private.VARIABLE):
                    _guards.is_writable(variable)
            with host_arrays.read_only(self._snapshot, copying):
                yield updates
        for variable in self._writes.undo_metadata():
            raise _refusal(f"the metadata of {self._search.name(variable)}")
        changes = self._snapshot.undo(self._writes.rollback_target)
        for change in sorted(changes, key=self._order):
            if not nnx_private.is_bookkeeping(change.key):
                key = _Key(id(change.owner), change.key)
                self._owners[key.owner] = change.owner
                updates.written[key] = self._carried(key, change)

    def _order(self, change: Change) -> tuple[bool, int, list[int]]:
        """Variables first, and the nearest first. The keys in saved plans depend on this order."""
        positions = self._snapshot.positions(change)
        return not nnx_private.is_variable(change.owner), len(positions), positions

    def _carried(self, key: _Key, change: Change) -> Any:
        """The value to report for a change. The caller refuses every change, so none needs checking here."""
        return change.new

    def label(self, key: Key) -> str:
        owner = self._owners[key.owner]
        return nnx_private.label(self._search.name(owner), owner, key.name)

    def abort(self) -> None:
        self._writes.undo_metadata()
        self._snapshot.undo(self._writes.rollback_target)

    def holds(self, container: object) -> bool:
        return self._search.has_found(container) and self._snapshot.is_state(container)


class NnxStore(Watch):
    """Lets a branch change the objects, and carries the changes that can depend on a predicate."""

    adapter = "statefx.nnx"
    allows_writes = True
    remedy = (
        "statefx finds modules in operands, in `self`, in what a function closes over or names, and in the attributes "
        "of those, but not in a data set. Pass the module as an operand, or close over it directly. It must also be an "
        "argument of each transform around the call, such as nnx.jit."
    )

    def __init__(self, roots: Mapping[str, object]) -> None:
        super().__init__(roots)
        for variable in self._search.found(nnx_private.HIJAX):
            raise TypeError(
                f"{self._search.name(variable)} is a hijax Variable, which cannot be carried out of a branch. "
                "Convert the model with nnx.vars_as(model, hijax=False)."
            )
        self._added: dict[_Key, _Added] = {}
        self._last_read: dict[_Key, Any] = {}

    def call(self, fun: Callable[..., Any], *args: Any) -> Any:
        with _bridge.keeping_variables(self._search):
            return fun(*args)

    def _carried(self, key: _Key, change: Change) -> Any:
        """The value to carry out of the branch, if the change is one that can depend on a predicate."""
        if change.uncopied:
            raise not_a_pytree(self.label(key), change.uncopied)
        # NNX checks assignments only, so an edit in place gets here even if the object belongs to an outer trace.
        if not self._writes.is_writable_outside(change.owner):
            raise flax.errors.TraceContextError(f"Cannot mutate {self.label(key)} from a different trace level")
        if key.name == nnx_private.VALUE:
            return change.new
        if nnx_private.is_bridge(type(change.owner)) and _bridge.only_adds(change, self.is_object):
            return change.new
        # A branch may add a Variable, as `sow` does, if every branch that adds it gives it the same type and metadata.
        if change.old is MISSING and nnx_private.is_variable(change.new) and not self.is_object(change.new):
            added = _Added(type(change.new), change.new.get_metadata())
            if not change.new.ref and self._added.setdefault(key, added) == added:
                return change.new.get_raw_value()
        elif change.old is not MISSING and change.new is not MISSING and _only_data_differs(change):
            return change.new
        if self.always_runs:
            return change.new
        raise _refusal(self.label(key))

    def read(self, key: Key) -> PyTree:
        owner = self._owners[key.owner]
        value = owner.get_raw_value() if key.name == nnx_private.VALUE else vars(owner).get(key.name, MISSING)
        if not self._writes.in_branch:
            self._last_read[key] = value
        return value

    def write(self, key: Key, value: PyTree) -> None:
        owner, last_read, old = self._owners[key.owner], self._last_read.get(key, MISSING), self.read(key)
        if old is not last_read and self._writes.last_writer_is_other_thread(owner) and not self._writes.in_branch:
            return  # Another thread wrote while the conditional ran. Its write is the later one, so it stays.
        value = self._snapshot.merged(old, value)
        if key in self._added:
            kind, metadata = self._added[key]
            setattr(owner, key.name, kind.from_metadata(value, metadata))
        elif key.name == nnx_private.VALUE:
            owner.set_raw_value(value)
        elif value is MISSING:
            delattr(owner, key.name)
        elif value is not old:
            holds_arrays = any(isinstance(x, jax.Array) for x in jax.tree.leaves(value))
            setattr(owner, key.name, nnx.data(value) if old is MISSING and holds_arrays else value)

    def named_values(self) -> Iterator[tuple[str, PyTree]]:
        for variable in self._search.found(nnx_private.VARIABLE):
            yield self._search.name(variable), variable.get_raw_value()

    def is_object(self, value: object) -> bool:
        return nnx_private.is_object(value) and self._search.has_found(value)

    def padding(self, key: Key, types: Sequence[Any]) -> Callable[[Any], Any] | None:
        if key.name != nnx_private.VALUE and key not in self._added:
            return None
        kind = self._added[key].kind if key in self._added else type(self._owners[key.owner])
        is_log = all(each is MISSING or type(each) is tuple for each in types)
        return pad_log(types) if is_log or issubclass(kind, nnx.Intermediate) else None

    def is_stream(self, key: Key) -> bool:
        return isinstance(self._owners[key.owner], nnx.RngCount)

    def keep_shared(self, key: Key, stream: Any, index: Any, draws: Sequence[Draws]) -> Any:
        count = self._owners[key.owner]
        # A count that is shared while its key is not belongs to a stream that is not shared.
        holders = (entry.holder for entry in self._search.entries_holding(count))
        keys = [holder.key.get_raw_value() for holder in holders if isinstance(holder, nnx.RngStream)]
        furthest = functools.reduce(jnp.maximum, [each.stream_after() for each in draws], count.get_raw_value())
        return streams.keep_shared(index, [count.get_raw_value(), *keys], stream, furthest, counts=True)


OBJECTS = purity.Objects((nnx.Pytree, nnx.Variable), nnx.State, Watch, NnxStore, nnx.Pytree, nnx.jit)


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
