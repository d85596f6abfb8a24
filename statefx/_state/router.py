"""Runs a conditional over a store: a value goes in only if it is read, and comes out only if it changed.

Each branch is traced with no arguments, so it closes over whatever it reads. The store then says what the branch wrote,
and undoes that. `junction` binds one conditional over those reads and writes, and its results go back to the store:

    def true_fun():
        state["n"] += 1            ->      n, out = cond(pred, true_fun, false_fun, n, w, x)
        return w * x                       state["n"] = n

The rest of the state never enters the conditional. A predicate that is an array is a mask, which `masks` joins instead.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from statefx._compat import jax_tracers
from statefx._compat.jax_core import PyTree
from statefx._jaxpr import analysis, jaxprs, table
from statefx._objects.missing import MISSING
from statefx._state import junction, masks, traces, types
from statefx._state.call import Call, unchanged
from statefx._state.caller import Caller
from statefx._state.store import Draws, Key, Store
from statefx._state.traces import CREATED, WRITTEN, Flat, Traced

_OUTPUT = "output", None


def route(call: Call, operands: tuple[Any, ...], store: Store, *, names: Sequence[str] | None = None) -> Any:
    """Runs a conditional, updates the store and returns the output. After an error the store is as it was.

    `names` name the leaves of both the operands and the output, in errors and reports.
    """
    return store.attempt(lambda: _Router(call, operands, store, names).run())


def as_arrays(tree: PyTree, store: Store) -> Flat:
    """What the user passed, with numbers and NumPy arrays as JAX arrays: as in `lax`, code can use their methods."""
    leaves, treedef = jax.tree.flatten(tree, store.is_object)
    return Flat([jnp.asarray(x) if _is_host_value(x) else x for x in leaves], treedef)


def marked_if_batched(after: Flat, before: Flat, construct: str, label: str) -> Any:
    """The new value of some state, which raises a clear error if it leaves a `vmap` that shares the state."""
    if after.treedef != before.treedef:
        return after.tree()
    message = functools.partial(_shared_message, construct, label)
    pairs = zip(after.leaves, before.leaves)
    return after.treedef.unflatten([jax_tracers.explain_if_shared(new, old, message) for new, old in pairs])


class _Router:
    def __init__(self, call: Call, operands: tuple[Any, ...], store: Store, names: Sequence[str] | None) -> None:
        self.call, self.store, self.names = call, store, names
        self.caller = Caller(store, dict(zip(call.labels, call.funs)), operands)
        self.operands = as_arrays(operands, store)
        self.branches: list[Traced] = []

    def run(self) -> Any:
        output, changed = self._with_mask() if np.ndim(self.call.index) else self._with_scalar()
        for key, value in changed.items():
            self.store.write(key, value)
        return output.tree()

    def _with_mask(self) -> tuple[Flat, dict[Key, PyTree]]:
        """Under a mask every function runs, in order, and so each one sees the state that the one before has left."""
        masked = masks.Masked(self.call, self.operands, self.names)
        traced: dict[int, Traced] = {}
        changed: dict[Key, PyTree] = {}
        self.store.always_runs = True
        for b in self.call.source_order:
            with masked.lanes.explaining_shapes():
                branch = self._trace(b, traced, changed)
            before = {key: self._flatten(changed.get(key, self.store.read(key))) for key in branch.keys(WRITTEN)}
            changed |= masked.add(b, branch, branch.trees[_OUTPUT], before)
            traced[b] = branch
        self.branches = [traced[b] for b in range(len(traced))]
        self._check_outputs()
        return masked.joined(self._named_leaves), changed

    def _with_scalar(self) -> tuple[Flat, dict[Key, PyTree]]:
        """Binds one conditional. Returns its output, and the new value of all state that changes."""
        traced: dict[int, Traced] = {}
        for b in self.call.source_order:
            traced[b] = self._trace(b, traced, {})
        self.branches = [traced[b] for b in range(len(traced))]

        keys = dict.fromkeys(key for branch in traced.values() for key in branch.keys(WRITTEN))
        before = {key: self._flatten(self.store.read(key)) for key in keys}
        self._align_outputs()
        for key in keys:
            self._align_state(key, before[key])

        entries = [junction.Result("output", self._outputs(), None, self.names)]
        entries += [junction.Result(self.store.label(key), self._values(key, before[key]), before[key]) for key in keys]
        output, *results = junction.join(self.call, self.branches, entries, self._named_leaves)

        changed = {key: after for key, after in zip(keys, results) if not after.is_same(before[key])}
        return output, {key: self._value_to_write(key, after, before[key]) for key, after in changed.items()}

    def _trace(self, b: int, done: Mapping[int, Traced], earlier: Mapping[Key, Any]) -> Traced:
        """Traces branch `b` after those that are `done`, with the `earlier` writes applied, and undoes all writes."""
        if self.call.funs[b] is unchanged:  # `when` traces its function, which is branch 1, before its `else`.
            return self._trace_else(done[1])

        def body() -> dict[Key, PyTree]:
            with self.store.branch() as updates:
                for key, value in earlier.items():
                    self.store.write(key, value)
                output = self.caller.call(self.call.labels[b], *self.operands.tree())
                if unchanged in self.call.funs and not self.operands.tree():
                    output = None  # `when` gives back its operands, and there are none.
                # Copy the output's containers, since they may be the store's own, which are about to be rolled back.
                output = jax.tree.map(lambda x: x, output, is_leaf=self.store.is_object)
            if updates.new_layers and b in self.call.repeated:
                raise ValueError(_tied_message(self.call.labels[b], updates.new_layers[0]))
            return {_OUTPUT: output} | traces.keyed(updates)

        traced = traces.trace(body, self.store.is_object, self.call.labels[b])
        # New parameters and state exist whatever the predicate, and the next branch sees them.
        for key, value in traced.hoist(CREATED, traced.keys(CREATED)).items():
            self.store.write(key, value)
        return traced

    def _trace_else(self, taken: Traced) -> Traced:
        """The `else` of `when`, which touches no state."""
        only_changes_state = self.store.holds_state and taken.trees[_OUTPUT].treedef == jax.tree.structure(None)
        output = None if only_changes_state else unchanged(*self.operands.tree())
        return traces.trace(lambda: {_OUTPUT: output}, self.store.is_object, self.call.labels[0])

    def _retrace(self, edit: Callable[[dict[Key, PyTree]], dict[Key, PyTree]]) -> None:
        """Replaces some of each branch's results by `edit(results)`, without running the user's code again."""

        def edited(branch: Traced) -> dict[Key, PyTree]:
            results = branch.replay()
            return results | edit(results)

        self.branches = [
            traces.trace(functools.partial(edited, branch), self.store.is_object, label)
            for branch, label in zip(self.branches, self.call.labels)
        ]

    def _flatten(self, value: Any) -> Flat:
        return Flat(*jax.tree.flatten(value, self.store.is_object))

    def _outputs(self) -> list[Flat]:
        return [branch.trees[_OUTPUT] for branch in self.branches]

    def _values(self, key: Key, before: Flat) -> list[Flat]:
        return [branch.trees.get((WRITTEN, key), before) for branch in self.branches]

    def _align_outputs(self) -> None:
        """Gives the outputs one structure, or raises. An object that only some branches return comes out as a copy."""
        objects = [output.objects(self.store.is_object) for output in self._outputs()]
        if any(own != objects[0] for own in objects):
            common = {identity for _, identity in set.intersection(*objects)}
            self._retrace(functools.partial(self._copy_objects, common))
        self._check_outputs()

    def _check_outputs(self) -> None:
        outputs = self._outputs()
        if unchanged in self.call.funs and outputs[0].treedef != outputs[1].treedef:
            raise TypeError(
                f"when returns its operands if pred is false, so fun must return their structure, {outputs[0].treedef}"
                f", but it returns {outputs[1].treedef}. Return the new operands (several as a tuple), or use cond."
            )
        self._check_structure(outputs, "the output")

    def _copy_objects(self, kept: set[int], results: dict[Key, PyTree]) -> dict[Key, PyTree]:
        """The output with each module rebuilt as a pytree, except those whose identities are in `kept`."""
        with self.store.branch():
            # The copy has the values that the object has at the end of its branch.
            for (kind, key), value in results.items():
                if kind == WRITTEN:
                    self.store.write(key, value)
            return {_OUTPUT: jax.tree.map(lambda x: x, results[_OUTPUT], is_leaf=lambda x: id(x) in kept)}

    def _align_state(self, key: Key, before: Flat) -> None:
        """Gives what the branches leave under `key` one structure, or raises."""
        values = self._values(key, before)
        if all(value.treedef == values[0].treedef for value in values):
            return
        kinds = [types.tree_of(value) for value in values]
        absent = [kind is MISSING for kind in kinds]
        if (pad := self.store.padding(key, kinds)) is not None:
            self._retrace(lambda results: {(WRITTEN, key): pad(results.get((WRITTEN, key), before.tree()))})
        elif any(absent):
            raise ValueError(
                f"{self.store.label(key)} is first created in {self.call.labels[absent.index(False)]}, so it has no "
                f"value if {self.call.labels[absent.index(True)]} is taken. Create it at init, or give it an "
                "initial value before the conditional."
            )
        self._check_structure(self._values(key, before), self.store.label(key))

    def _check_structure(self, values: Sequence[Flat], label: str) -> None:
        for value, branch in zip(values, self.call.labels):
            if value.treedef != values[0].treedef:
                raise TypeError(
                    f"The branches give {label} different pytree structures: {values[0].treedef} in "
                    f"{self.call.labels[0]}, but {value.treedef} in {branch}. Give them one structure."
                )

    def _value_to_write(self, key: Key, after: Flat, before: Flat) -> Any:
        value = marked_if_batched(after, before, "conditional", self.store.label(key))
        if self.store.is_stream(key) and isinstance(self.call.index, jax.core.Tracer):
            return self.store.keep_shared(key, value, self.call.index, self._draws(key))
        return value

    def _draws(self, key: Key) -> list[Draws]:
        """How each branch moves a stream on. The list is empty if that takes control flow or a callback to compute."""

        def stream_after(branch: Traced) -> Any:
            return branch.hoist(WRITTEN, [key])[key]

        drawing = [branch for branch in self.branches if (WRITTEN, key) in branch.trees]
        draws = [Draws(branch.part(WRITTEN, [key]), functools.partial(stream_after, branch)) for branch in drawing]
        eqns = (eqn for each in draws for eqn in jaxprs.walk(each.jaxpr))
        is_straight = all(table.kind(eqn) in table.CALLS or not jaxprs.children(eqn) for eqn in eqns)
        return draws if is_straight and not any(analysis.calls_out(each.jaxpr) for each in draws) else []

    def _named_leaves(self) -> Iterator[tuple[str, PyTree]]:
        """Every leaf that a branch could read, with its name in reports."""
        yield from zip(self.names or self.operands.labels("operands"), self.operands.leaves)
        for label, value in self.store.named_values():
            flat = self._flatten(value)
            yield from zip(flat.labels(label), flat.leaves)


def _is_host_value(x: Any) -> bool:
    return types.is_array(x) and not isinstance(x, jax.Array) and np.result_type(x) != jax.dtypes.float0


def _tied_message(branch: str, layer: str) -> str:
    return (
        f"{branch} is listed more than once and builds the layer {layer}, so it is unclear whether those branches "
        "share it. For a layer each, make a function for each: `[lambda x: ... for _ in range(n)]`, not `[f] * n`. "
        f"For one layer, build it outside, or give it an explicit name: name={layer.rpartition('/')[2]!r}."
    )


def _shared_message(construct: str, label: str) -> str:
    return (
        f"A {construct} whose predicate is batched by vmap writes {label}, which is shared across the batch: "
        "the lanes would disagree about its value. Give it a batch axis (jax.vmap over apply with axis 0 for the "
        "state, nn.vmap's variable_axes, or nnx.vmap's in_axes), or return the value and combine it after the vmap."
    )
