"""Runs a conditional over a store: a value goes in only if it is read, and comes out only if it changed."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from statefx._jaxpr import analysis, compat_tracers, jaxprs, table
from statefx._state import joining, tracing, types
from statefx._state.arguments import Call, unchanged
from statefx._state.store import MISSING, Key, Outcome, Store
from statefx._state.tracing import Flat, Traced

_OUTPUT = "output", None
_WRITTEN, _CREATED = "written", "created"


def route(call: Call, operands: tuple[Any, ...], store: Store, *, names: Sequence[str] | None = None) -> Any:
    """`names`, for errors and reports, serve for the leaves of both the operands and the output."""
    try:
        result = _Router(call, operands, store, names).run()
    except BaseException:
        store.abort()
        raise
    store.finish()
    return result


class _Router:
    def __init__(self, call: Call, operands: tuple[Any, ...], store: Store, names: Sequence[str] | None) -> None:
        self.call, self.store, self.names = call, store, names
        leaves, treedef = jax.tree.flatten(operands, store.is_object)
        # As in lax.cond, a branch can count on array methods.
        self.operands = Flat([jnp.asarray(x) if _is_host_value(x) else x for x in leaves], treedef)
        self.branches: list[Traced] = []

    def run(self) -> Any:
        traced: dict[int, Traced] = {}
        for b in self.call.written:
            traced[b] = self._trace_else(traced[1]) if self.call.funs[b] is unchanged else self._trace(b)
        self.branches = [traced[b] for b in range(len(traced))]
        keys = dict.fromkeys(key for branch in traced.values() for kind, key in branch.trees if kind == _WRITTEN)
        before = {key: self._flatten(self.store.read(key)) for key in keys}
        for key in keys:
            self._align(key, before[key])
        outputs = [branch.trees[_OUTPUT] for branch in self.branches]
        self._check_structure(outputs, "the output")
        entries = [joining.Entry("output", outputs, None, self.names)]
        entries += [joining.Entry(self.store.label(key), self._values(key, before[key]), before[key]) for key in keys]
        output, *results = joining.join(self.call, self.branches, entries, self._names)
        changed = {key: flat for key, flat in zip(keys, results) if not _same(flat, before[key])}
        values = {key: self._settle(key, flat, before[key]) for key, flat in changed.items()}
        for key, value in values.items():
            self.store.write(key, value)
        return output.treedef.unflatten(output.leaves)

    def _trace(self, b: int) -> Traced:
        def body() -> dict[Key, Any]:
            with self.store.branch() as changes:
                # Each branch gets its own containers, which it may change.
                output = self.call.funs[b](*self.operands.treedef.unflatten(self.operands.leaves))
                # The output may hold containers of the store's, which are about to be rolled back.
                output = jax.tree.map(lambda x: x, output, is_leaf=self.store.is_object)
            written = {(_WRITTEN, key): value for key, value in changes.written.items()}
            return {_OUTPUT: output} | written | {(_CREATED, key): value for key, value in changes.created.items()}

        traced = tracing.trace(body, self.store.is_object, self.call.labels[b])
        # New parameters and state exist whatever the predicate, and the next branch sees them.
        if created := [key for key in traced.trees if key[0] == _CREATED]:
            for key, value in traced.hoist(created).items():
                self.store.create(key[1], value)
        return traced

    def _trace_else(self, taken: Traced) -> Traced:
        """The `else` of `when`, which touches no state."""
        output = unchanged(*self.operands.treedef.unflatten(self.operands.leaves))
        returned = taken.trees[_OUTPUT].treedef
        if returned == jax.tree.structure(None) and self.store.holds_state:
            output = None
        if returned != (wanted := self._flatten(output).treedef):
            raise TypeError(
                f"when returns its operands if pred is false, so fun must return their structure, {wanted}, but it "
                f"returns {returned}. Return the new operands (several as a tuple), or use cond."
            )
        return tracing.trace(lambda: {_OUTPUT: output}, self.store.is_object, self.call.labels[0])

    def _flatten(self, value: Any) -> Flat:
        return Flat(*jax.tree.flatten(value, self.store.is_object))

    def _values(self, key: Key, before: Flat) -> list[Flat]:
        return [branch.trees.get((_WRITTEN, key), before) for branch in self.branches]

    def _align(self, key: Key, before: Flat) -> None:
        """Gives what the branches leave under `key` one structure, or raises."""
        values = self._values(key, before)
        if all(value.treedef == values[0].treedef for value in values):
            return
        kinds = [v.treedef.unflatten([types.type_of(x) if types.is_array(x) else x for x in v.leaves]) for v in values]
        if (mend := self.store.reconcile(key, kinds)) is not None:

            def mended(branch: Traced) -> dict[Key, Any]:
                results = branch.replay()
                value = results.get((_WRITTEN, key), before.treedef.unflatten(before.leaves))
                return results | {(_WRITTEN, key): mend(value)}

            self.branches = [
                tracing.trace(functools.partial(mended, branch), self.store.is_object, label)
                for branch, label in zip(self.branches, self.call.labels)
            ]
        elif any(absent := [kind is MISSING for kind in kinds]):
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

    def _settle(self, key: Key, result: Flat, before: Flat) -> Any:
        leaves = result.leaves
        if result.treedef == before.treedef:
            message = functools.partial(_shared_message, self.store.label(key))
            leaves = [compat_tracers.explain_if_shared(new, old, message) for new, old in zip(leaves, before.leaves)]
        value = result.treedef.unflatten(leaves)
        if not isinstance(self.call.index, jax.core.Tracer):
            return value
        return self.store.settle(key, value, self.call.index, functools.partial(self._outcomes, key))

    def _outcomes(self, key: Key) -> list[Outcome] | None:
        """What each writer leaves under `key`, if that takes no control flow to compute."""
        slot = _WRITTEN, key
        outcomes = [
            Outcome(branch.part([slot]), functools.partial(lambda branch: branch.hoist([slot])[slot], branch))
            for branch in self.branches
            if slot in branch.trees
        ]
        eqns = (eqn for outcome in outcomes for eqn in jaxprs.walk(outcome.jaxpr))
        plain = all(table.kind(eqn) in table.CALLS or not jaxprs.children(eqn) for eqn in eqns)
        return outcomes if plain and not any(analysis.calls_out(outcome.jaxpr) for outcome in outcomes) else None

    def _names(self) -> Iterator[tuple[str, Any]]:
        yield from zip(self.names or self.operands.labels("operands"), self.operands.leaves)
        for label, value in self.store.named_values():
            flat = self._flatten(value)
            yield from zip(flat.labels(label), flat.leaves)


def _is_host_value(x: Any) -> bool:
    return types.is_array(x) and not isinstance(x, jax.Array) and np.result_type(x) != jax.dtypes.float0


def _same(a: Flat, b: Flat) -> bool:
    return a.treedef == b.treedef and all(x is y for x, y in zip(a.leaves, b.leaves))


def _shared_message(label: str) -> str:
    return (
        f"A conditional whose predicate is batched by vmap writes {label}, which is shared across the batch: "
        "the lanes would disagree about its value. Give it a batch axis (jax.vmap over apply with axis 0 for the "
        "state, nn.vmap's variable_axes, or nnx.vmap's in_axes), or return the value and combine it after the vmap."
    )
