"""Linen modules inside NNX. `nnx.bridge` stores what one writes in new Variables, in place of the old ones."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from statefx._objects import containers
from statefx._objects.missing import MISSING
from statefx._objects.search import Search
from statefx._objects.snapshot import Change
from statefx.nnx import _compat as nnx_private


@contextlib.contextmanager
def keeping_variables(model: Search) -> Iterator[None]:
    """Afterwards the old Variables are back, with the values of the new ones: a write that a branch can carry."""
    nodes = model.found(nnx_private.NODE)
    bridges = containers.of_kinds(nodes, set(filter(nnx_private.is_bridge, set(map(type, nodes)))))
    before = [(bridge, name, _by_path(x)) for bridge in bridges for name, x in nnx_private.fields(bridge)]
    yield
    for bridge, name, old in before:
        if old and name in vars(bridge):
            value = vars(bridge)[name]
            kept = {id(new): old[path] for path, new in _by_path(value).items() if _takes(old.get(path), new, model)}
            if kept:
                for new in _by_path(value).values():
                    if id(new) in kept:
                        kept[id(new)].set_raw_value(new.get_raw_value(), _unsafe_bypass_check=True)
                vars(bridge)[name] = jax.tree.map(
                    lambda x, kept=kept: kept.get(id(x), x), value, is_leaf=nnx_private.is_object
                )


def _by_path(value: Any) -> dict[Any, Any]:
    return {
        path: x for path, x in jax.tree.leaves_with_path(value, nnx_private.is_object) if nnx_private.is_variable(x)
    }


def _takes(old: Any, new: Any, model: Search) -> bool:
    """Whether a Variable can stand for the one that replaced it. One that is shared would change elsewhere too."""
    if type(old) is not type(new) or model.has_found(new) or old.get_metadata() != new.get_metadata():
        return False
    return old.get_raw_value() is new.get_raw_value() or len(model.entries_holding(old)) == 1


def only_adds(change: Change, is_old: Callable[[object], bool]) -> bool:
    """Whether a dict of a linen module's Variables has only gained some, as by `sow`."""
    if not isinstance(change.new, dict):
        return False
    old, new = ({} if x is MISSING else _by_path(x) for x in (change.old, change.new))
    added = [x for path, x in new.items() if path not in old]
    return bool(added) and not any(map(is_old, added)) and all(new.get(path) is x for path, x in old.items())
