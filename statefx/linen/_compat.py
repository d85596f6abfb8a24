"""Linen's variables and key counters, which a branch changes in place."""

from collections.abc import Iterable
from typing import Any

from flax.core import FrozenDict, Scope
from flax.linen import module as modules

from statefx._state import ledger

Path = tuple[str, ...]  # A collection, the modules from the top down, and a variable.


def running_modules() -> list[Any]:
    return [m for m in modules._context.module_stack if m is not None and m.scope is not None]


def entries(value: Any) -> dict[Path, Any]:
    """The entries of a variable that holds a dict, by path; any other value has the empty path."""
    return dict(ledger.leaves(value)) if isinstance(value, dict) else {(): value}


class Root:
    """The variables under one root scope."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope.root

    def _relative(self, path: Path) -> Path:
        return (path[0], *path[1 + len(self.scope.path) :])

    def _absolute(self, path: Path) -> Path:
        return (path[0], *self.scope.path, *path[1:])

    def holds(self, scope: Scope) -> bool:
        return scope.root._variables is self.scope._variables

    def copy(self) -> ledger.Tree:
        return ledger.Tree(self.scope._variables, self.scope.is_mutable_collection)

    def restore(self, then: ledger.Tree) -> dict[Path, ledger.Change]:
        """Returns what had changed. Dicts made since stay, empty, because child scopes hold them."""
        return {self._absolute(path): change for path, change in then.rewind(keep=lambda _: ledger.ABSENT).items()}

    def under(self, scope: Scope, skip: Iterable[str] = ()) -> dict[Path, Any]:
        """Every variable of a scope and its children."""
        found: dict[Path, Any] = {}
        for collection in self.scope._variables.keys() - set(skip):
            tree = self.get((collection, *scope.path), {})
            tree = tree.unfreeze() if isinstance(tree, FrozenDict) else tree
            found.update(ledger.leaves(tree, (collection, *scope.path)))
        return dict(sorted(found.items()))

    def get(self, path: Path, default: Any) -> Any:
        tree: Any = self.scope._variables
        for part in self._relative(path):
            if not isinstance(tree, dict | FrozenDict) or part not in tree:
                return default
            tree = tree[part]
        return tree

    def put(self, path: Path, value: Any) -> None:
        *parents, name = self._relative(path)
        tree = self.scope._variables
        for part in parents:
            if not isinstance(tree.get(part), dict):
                tree[part] = {}
            tree = tree[part]
        tree[name] = value


def forget_dicts(children: Iterable[Scope]) -> None:
    """Makes scopes look their dicts up again."""
    for scope in children:
        while scope.parent is not None:
            scope._variables.clear()
            scope = scope.parent


def roots_of(found: Iterable[Scope]) -> list[Root]:
    return list({id(scope.root._variables): Root(scope) for scope in found}.values())


class Snapshot:
    """The variables of the running modules, for telling whether a function is pure."""

    def __init__(self, running: list[Any]) -> None:
        self.copies = [(root, root.copy()) for root in roots_of(module.scope for module in running)]

    @classmethod
    def if_active(cls) -> "Snapshot | None":
        return cls(running) if (running := running_modules()) else None

    def undo(self) -> str | None:
        """Restores, and names something that had changed."""
        paths = [path for root, then in self.copies for path in root.restore(then)]
        return f"the linen variable {'/'.join(paths[0])}" if paths else None


class Draws:
    """How many keys each scope under a root has drawn."""

    def __init__(self, root: Root) -> None:
        self.saved = ledger.Tree(root.scope.rng_counters)

    def restore(self) -> None:
        self.saved.rewind(keep=lambda _: 0)
