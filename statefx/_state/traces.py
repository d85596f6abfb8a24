"""Traces one branch to a jaxpr, and tells the results that it computes from those that it forwards unchanged."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from statefx._compat import jax_core, jax_tracers
from statefx._compat.jax_core import Aval, Eqn, Jaxpr, PyTree
from statefx._jaxpr import analysis, arrays, interpreter, jaxprs, table
from statefx._jaxpr.table import Kind
from statefx._state.store import Key, Updates

# The results of a trace have keys of the form `(kind, key)`. These kinds hold the updates to a store.
WRITTEN, CREATED = "written", "created"


@dataclasses.dataclass(frozen=True)
class Computed:
    """Stands for an output of a branch's jaxpr."""

    position: int
    aval: Aval
    known: Any = dataclasses.field(default=None, compare=False)  # Its `known_value`, if it is weakly typed.


def known_value(x: Any) -> Any:
    """An array's values, or the one value that fills it, if that is plain while tracing. Otherwise None."""
    return jax_tracers.traced_value(x) if isinstance(x, jax.core.Tracer) else x


class Flat(NamedTuple):
    """A flattened pytree."""

    leaves: list[Any]
    treedef: Any

    def tree(self) -> Any:
        """The pytree, in new containers."""
        return self.treedef.unflatten(self.leaves)

    def is_same(self, other: "Flat") -> bool:
        return self.treedef == other.treedef and all(x is y for x, y in zip(self.leaves, other.leaves))

    def objects(self, is_object: Callable[[object], bool]) -> set[tuple[str, int]]:
        """The path and the identity of each leaf that is an object."""
        if not any(map(is_object, self.leaves)):
            return set()
        return {(path, id(leaf)) for path, leaf in zip(_paths(self.treedef), self.leaves) if is_object(leaf)}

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
    """A branch as a jaxpr, with the pytrees of its output and of its updates to the store."""

    jaxpr: Jaxpr
    consts: list[Any]  # What the branch closes over: the jaxpr's inputs.
    trees: dict[Key, Flat]  # Each leaf is Computed, or a value from outside the branch.

    def keys(self, kind: str) -> list[Key]:
        return [key for own, key in self.trees if own == kind]

    def part(self, kind: str, keys: Iterable[Key]) -> Jaxpr:
        """The part of the jaxpr that computes some of the results."""
        leaves = (leaf for key in keys for leaf in self.trees[kind, key].leaves)
        return jaxprs.only(self.jaxpr, [leaf.position for leaf in leaves if isinstance(leaf, Computed)])

    def hoist(self, kind: str, keys: list[Key]) -> dict[Key, PyTree]:
        """Computes some of the results here, outside the conditional."""
        if not keys:
            return {}
        outs = iter(jaxprs.run(self.part(kind, keys), *self.consts))
        return {key: _built(self.trees[kind, key], lambda _: next(outs)) for key in keys}

    def replay(self, run: Callable[..., list[Any]] = jaxprs.run) -> dict[Key, PyTree]:
        """Computes all of the results here."""
        outs = run(self.jaxpr, *self.consts)
        return {key: _built(flat, lambda leaf: outs[leaf.position]) for key, flat in self.trees.items()}


def as_array(value: Any, aval: Aval) -> Any:
    """JAX keeps the constants of a jaxpr in types of its own, which are not `jax.Array`s."""
    return value if isinstance(value, jax.Array | jax.Ref) else arrays.conform(jnp.asarray(value), aval)


def _built(flat: Flat, value_of: Callable[[Computed], Any]) -> Any:
    def array(leaf: Any) -> Any:
        if isinstance(leaf, Computed):
            return as_array(value_of(leaf), leaf.aval)
        return jnp.asarray(leaf) if jax_core.is_literal_array(leaf) else leaf

    return flat.treedef.unflatten(list(map(array, flat.leaves)))


def keyed(updates: Updates) -> dict[Key, PyTree]:
    """A store's updates, as results of a trace."""
    written = {(WRITTEN, key): value for key, value in updates.written.items()}
    return written | {(CREATED, key): value for key, value in updates.created.items()}


def trace(body: Callable[[], dict[Key, PyTree]], is_object: Callable[[object], bool], label: str) -> Traced:
    """Traces `body`, which gives pytrees by key. A leaf that it forwards unchanged stays the outer value."""
    trees: dict[Key, Flat] = {}

    def flat() -> list[Any]:
        outs: list[Any] = []
        for key, value in body().items():
            leaves, treedef = jax.tree.flatten(value, is_object)
            for i, leaf in enumerate(leaves):
                if isinstance(leaf, jax.core.Tracer):
                    aval = jax.typeof(leaf)
                    is_weak = isinstance(aval, jax.core.ShapedArray) and aval.weak_type
                    leaves[i] = Computed(len(outs), aval, known_value(leaf) if is_weak else None)
                    outs.append(leaf)
            trees[key] = Flat(leaves, treedef)
        return outs

    jaxpr, consts = trace_open(flat, (), label)
    sources = analysis.sources(jaxpr)  # For each output, the input that it forwards, if any.
    for leaves, _ in trees.values():
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, Computed) and (source := sources[leaf.position]) is not None:
                leaves[i] = consts[source]
    return Traced(jaxpr, consts, trees)


def trace_open(fun: Callable[..., Sequence[Any]], avals: Sequence[Aval], label: str) -> tuple[Jaxpr, list[Any]]:
    """`jax_core.trace_open` for a user's function. It closes over each `axis_index` of a `vmap` around it.

    A lowering may run any subset of the lanes, so a lane has to be told its number as it is told its other operands.
    """
    jaxpr, consts = jax_core.trace_open(fun, avals, label)
    vmapped = jax_core.effect_axes(jaxpr).difference(jax.sharding.get_abstract_mesh().axis_names)

    def is_index(eqn: Eqn) -> bool:
        return table.kind(eqn) is Kind.AXIS_INDEX and jax_core.own_axes(eqn) <= vmapped

    found = {eqn.params["axis_name"] for eqn in jaxprs.distinct_eqns(jaxpr) if is_index(eqn)} if vmapped else ()
    if not found:
        return jaxpr, consts
    indices = {axis: jax.lax.axis_index(axis) for axis in found}

    def rule(eqn: Eqn, values: list[Any]) -> list[Any] | None:
        if is_index(eqn):
            return [indices[eqn.params["axis_name"]]]
        if interpreter.can_open(eqn) and any(map(is_index, jaxprs.with_inner(eqn))):
            return interpreter.reopen(eqn, values, lambda body: lambda *args: interpreter.run(body, args, rule))
        return None

    return jax_core.trace_open(lambda *args: interpreter.run(jaxpr, [*consts, *args], rule), avals, label)
