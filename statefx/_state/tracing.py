"""Traces one branch, keeping apart what it computes and what it only hands on."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from statefx._jaxpr import analysis, compat, jaxprs
from statefx._jaxpr.compat import Aval, Jaxpr
from statefx._state.store import Key


@dataclasses.dataclass(frozen=True)
class Computed:
    """Stands for an output of a branch's jaxpr."""

    position: int
    aval: Aval


class Flat(NamedTuple):
    leaves: list[Any]
    treedef: Any

    def labels(self, stem: str) -> list[str]:
        """A name for each leaf."""
        return [stem + path for path in _paths(self.treedef)]


def _paths(treedef: Any) -> list[str]:
    try:
        tree = treedef.unflatten([object()] * treedef.num_leaves)
        return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
    except Exception:  # Some classes check their fields.
        return [f"<leaf {i}>" for i in range(treedef.num_leaves)]


@dataclasses.dataclass
class Traced:
    jaxpr: Jaxpr
    consts: list[Any]  # What the branch closes over: the jaxpr's inputs.
    trees: dict[Key, Flat]  # Each leaf is Computed, or a value from outside the branch.

    def part(self, keys: Iterable[Key]) -> Jaxpr:
        leaves = (leaf for key in keys for leaf in self.trees[key].leaves)
        return jaxprs.only(self.jaxpr, [leaf.position for leaf in leaves if isinstance(leaf, Computed)])

    def hoist(self, keys: list[Key]) -> dict[Key, Any]:
        """Computes some of the branch's results here, outside the conditional."""
        outs = iter(jaxprs.run(self.part(keys), *self.consts))
        return {key: self._build(key, lambda _: next(outs)) for key in keys}

    def replay(self) -> dict[Key, Any]:
        outs = jaxprs.run(self.jaxpr, *self.consts)
        return {key: self._build(key, lambda leaf: outs[leaf.position]) for key in self.trees}

    def _build(self, key: Key, value_of: Callable[[Computed], Any]) -> Any:
        leaves, treedef = self.trees[key]
        return treedef.unflatten([value_of(leaf) if isinstance(leaf, Computed) else leaf for leaf in leaves])


def trace(body: Callable[[], dict[Key, Any]], is_object: Callable[[Any], bool], label: str) -> Traced:
    trees: dict[Key, Flat] = {}

    def flat() -> list[Any]:
        outs: list[Any] = []
        for key, value in body().items():
            leaves, treedef = jax.tree.flatten(value, is_object)
            for i, leaf in enumerate(leaves):
                if isinstance(leaf, jax.core.Tracer):
                    leaves[i] = Computed(len(outs), jax.typeof(leaf))
                    outs.append(leaf)
            trees[key] = Flat(leaves, treedef)
        return outs

    jaxpr, consts = compat.trace_open(flat, (), label)
    sources = analysis.sources(jaxpr)
    for leaves, _ in trees.values():
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, Computed) and (source := sources[leaf.position]) is not None:
                leaves[i] = consts[source]
    return Traced(jaxpr, consts, trees)
