"""Linen's variables, addressed by path from a root scope."""

from collections.abc import Iterable
from typing import Any

from flax.core import FrozenDict, Scope

from statefx._compat.jax_core import PyTree
from statefx._objects import nested
from statefx._objects.missing import MISSING
from statefx._objects.nested import NestedDicts
from statefx.linen import _compat as linen_private

Path = tuple[str, ...]  # A collection, the modules from the top down, and a variable.


def entries(value: Any) -> dict[Path, PyTree]:
    """The entries of a variable that holds a dict, by path; any other value has the empty path."""
    return dict(nested.leaves(value))


class Root:
    """The variables under one root scope. Inside a lifted transform, that is not the top module's."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope.root
        self.collections = linen_private.collections_of(self.scope)

    def holds(self, scope: Scope) -> bool:
        return linen_private.collections_of(scope.root) is self.collections

    def absolute(self, path: Path) -> Path:
        return (path[0], *self.scope.path, *path[1:])

    def _relative(self, path: Path) -> Path:
        return (path[0], *path[1 + len(self.scope.path) :])

    def note_variables(self) -> NestedDicts:
        """Dicts made later stay, empty, when changes are undone, because child scopes hold them."""
        return NestedDicts(self.collections, lambda name: not self.scope.is_mutable_collection(name), lambda _: MISSING)

    def note_draws(self) -> NestedDicts:
        """How many keys each scope has drawn. Child scopes hold the dicts of these counts too."""
        return NestedDicts(self.scope.rng_counters, refill_new=lambda _: 0)

    def under(self, scope: Scope, skip: Iterable[str] = ()) -> dict[Path, PyTree]:
        """Every variable of a scope and its children."""
        found: dict[Path, PyTree] = {}
        for collection in self.collections.keys() - set(skip):
            tree = self.get((collection, *scope.path), {})
            tree = tree.unfreeze() if isinstance(tree, FrozenDict) else tree
            found.update(nested.leaves(tree, (collection, *scope.path)))
        return dict(sorted(found.items()))

    def get(self, path: Path, default: Any) -> Any:
        tree: PyTree = self.collections
        for part in self._relative(path):
            if not isinstance(tree, dict | FrozenDict) or part not in tree:
                return default
            tree = tree[part]
        return tree

    def put(self, path: Path, value: Any) -> None:
        *parents, name = self._relative(path)
        tree = self.collections
        for part in parents:
            if not isinstance(tree.get(part), dict):
                tree[part] = {}
            tree = tree[part]
        tree[name] = value


def roots_of(scopes: Iterable[Scope]) -> list[Root]:
    return list(map(Root, {id(linen_private.collections_of(scope.root)): scope for scope in scopes}.values()))
