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

from statefx._compat import nnx as objects
from statefx._control import reach
from statefx._control.arguments import Call
from statefx._control.store import MISSING, Changes, Key, Outcome, Store, pad_log
from statefx._primitive import streams


def _inside(value: Any) -> reach.Links:
    return objects.fields(value) if isinstance(value, nnx.Pytree) else ()


@dataclasses.dataclass(frozen=True)
class _Attribute:
    """An array that a module holds directly, or a Variable that a branch adds."""

    node: int
    name: str


class NnxStore(Store):
    """The key of a Variable, or of the module of an attribute, is its position in `self.found`."""

    def __init__(self, call: Call, operands: tuple[Any, ...]) -> None:
        roots = {f"operands[{i}]": x for i, x in enumerate(operands)} | dict(zip(call.labels, call.funs))
        named = list(reach.reachable(roots, objects.KINDS, _inside))
        self.names = {id(value): name for name, value in named}
        for name, value in named:
            if objects.is_hijax(value):
                raise TypeError(
                    f"{name} is a hijax Variable, which cannot be carried out of a branch. "
                    "Convert the model with nnx.vars_as(model, hijax=False)."
                )
        self.found = objects.writable([value for _, value in named])
        self.variables = [
            (i, x, x.get_raw_value(), dict(objects.metadata(x)))
            for i, x in enumerate(self.found)
            if objects.is_variable(x)
        ]
        self.nodes = [
            (i, x, dict(vars(x)), _contents(x)) for i, x in enumerate(self.found) if not objects.is_variable(x)
        ]
        self.added: dict[_Attribute, tuple[type, dict[str, Any]]] = {}

    @contextlib.contextmanager
    def branch(self) -> Iterator[Changes]:
        changes = Changes()
        for _, variable, value, _ in self.variables:
            if not isinstance(value, jax.Array):
                objects.put_back(variable, jax.tree.map(lambda x: x, value))  # Containers can change in place.
        try:
            with objects.lent(self.found):
                yield changes
            self._collect(changes.written)
        finally:
            self.abort()

    def _collect(self, written: dict[Key, Any]) -> None:
        for i, variable, value, metadata in self.variables:
            if not _same(objects.metadata(variable), metadata):
                raise _refusal(f"the metadata of {self.label(i)}")
            if (now := variable.get_raw_value()) is not value and not _same(now, value):
                written[i] = now
        for i, node, fields, contents in self.nodes:
            for name, value in objects.fields(node):
                old = contents.get(name, fields.get(name, MISSING))
                if value is not old and not _same(value, old):
                    written[_Attribute(i, name)] = self._carried(_Attribute(i, name), value, old)
            for name in fields.keys() - vars(node).keys():
                raise _refusal(self.label(_Attribute(i, name)))

    def _carried(self, key: _Attribute, value: Any, old: Any) -> Any:
        if old is MISSING and objects.is_variable(value) and id(value) not in self.names and not value.ref:
            kind = self.added.setdefault(key, (type(value), value.get_metadata()))
            if kind == (type(value), value.get_metadata()):
                return value.get_raw_value()
        elif (leaves := jax.tree.leaves(old, self.is_object)) and all(
            isinstance(x, jax.Array | np.ndarray) for x in leaves
        ):
            return value
        raise _refusal(self.label(key))

    def abort(self) -> None:
        for _, variable, value, metadata in self.variables:
            objects.put_back(variable, value, None if _same(objects.metadata(variable), metadata) else metadata)
        for _, node, fields, contents in self.nodes:
            vars(node).clear()
            vars(node).update(fields)
            for name, content in contents.items():
                if not _same(fields[name], content):
                    vars(node)[name] = fields[name] = _copy(content)

    def read(self, key: Key) -> Any:
        if isinstance(key, _Attribute):
            return vars(self.found[key.node]).get(key.name, MISSING)
        return self.found[key].get_raw_value()

    def write(self, key: Key, value: Any) -> None:
        if not isinstance(key, _Attribute):
            self.found[key].set_raw_value(value)
            return
        if key in self.added:
            kind, metadata = self.added[key]
            value = kind.from_metadata(value, metadata)  # type: ignore[attr-defined]
        setattr(self.found[key.node], key.name, value)

    def label(self, key: Key) -> str:
        if isinstance(key, _Attribute):
            return f"{self.label(key.node)}.{key.name}"
        return self.names[id(self.found[key])]

    def named_values(self) -> Iterator[tuple[str, Any]]:
        return ((self.label(i), value) for i, _, value, _ in self.variables)

    def is_object(self, value: Any) -> bool:
        return id(value) in self.names

    def reconcile(self, key: Key, kinds: Sequence[Any]) -> Callable[[Any], Any] | None:
        if isinstance(key, _Attribute) and key not in self.added:
            return None
        kind = self.added[key][0] if key in self.added else type(self.found[key])
        is_log = all(each is MISSING or type(each) is tuple for each in kinds)
        return pad_log(kinds) if is_log or issubclass(kind, nnx.Intermediate) else None

    def settle(self, key: Key, value: Any, index: Any, outcomes: Callable[[], list[Outcome] | None]) -> Any:
        if isinstance(key, _Attribute) or not isinstance(count := self.found[key], nnx.RngCount):
            return value
        owners = (node for _, node, fields, _ in self.nodes if fields.get("count") is count)
        before = [count.get_raw_value(), *(owner.key.get_raw_value() for owner in owners)]
        furthest = functools.reduce(jnp.maximum, [outcome.value() for outcome in outcomes() or ()], before[0])
        return streams.keep_shared(index, before, value, furthest, counts=True)


def _contents(node: Any) -> dict[str, Any]:
    """Copies of the lists and dicts that hold a module's data. Others, such as a log, are the user's own."""
    containers = ((name, value) for name, value in objects.fields(node) if type(value) in (list, dict))
    return {name: _copy(value) for name, value in containers if nnx.has_data(value)}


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


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"A branch changes {what}, and a change to the structure or static attributes of a module cannot depend "
        "on a traced predicate. Make the change outside the conditional, or assign to an existing Variable."
    )
