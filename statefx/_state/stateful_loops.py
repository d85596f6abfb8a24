"""Runs a `while_loop` over a store: state that the body changes joins the carry, and the rest is closed over.

    def body_fun(x):                       def pure_body(x, n):
        state["n"] += 1          becomes       state["n"] = n
        return w * x                           return body_fun(x), state["n"]

A first trace of the user's functions shows what they create and write, and is then dropped.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statefx._compat.jax_core import PyTree
from statefx._loop.builder import Options
from statefx._objects.missing import MISSING
from statefx._state import pure_loops, router, traces, types
from statefx._state.caller import Caller
from statefx._state.store import Key, Store, Updates
from statefx._state.traces import CREATED, WRITTEN, Flat, Traced

_CARRY = "carry", None


def run(
    cond_fun: Callable[..., PyTree], body_fun: Callable[..., PyTree], init: PyTree, options: Options, store: Store
) -> Any:
    return store.attempt(lambda: _StatefulLoop(cond_fun, body_fun, init, store).run(options))


@dataclasses.dataclass
class _Carried:
    """The user's carry, or one piece of state. Only its arrays are carried: its other leaves must stay as they are."""

    label: str
    first: Flat
    pad: Callable[[Any], Any] | None = None  # Gives a new value the structure of the first.

    def arrays(self) -> list[jax.Array]:
        return list(filter(types.is_array, self.first.leaves))

    def labels(self) -> list[str]:
        return [label for label, x in zip(self.first.labels(self.label), self.first.leaves) if types.is_array(x)]

    def filled(self, arrays: Iterator[jax.Array]) -> Flat:
        """The part, with as many of the arrays as it holds."""
        return Flat([next(arrays) if types.is_array(x) else x for x in self.first.leaves], self.first.treedef)

    def arrays_of(self, value: Any, store: Store) -> list[jax.Array]:
        """What to carry of the value that the body leaves."""
        leaves, treedef = jax.tree.flatten(self.pad(value) if self.pad else value, store.is_object)
        if treedef != self.first.treedef:
            raise TypeError(
                f"body_fun changes the pytree structure of {self.label} from {self.first.treedef} to {treedef}. What "
                "a loop carries keeps its structure: give it a first value for all that it will hold. To collect "
                "values, write them into a buffer with .at[i].set(), or sow them with a reduce_fn."
            )
        for i, (old, new) in enumerate(zip(self.first.leaves, leaves)):
            if not types.is_array(old) and new is not old and (types.is_array(new) or (new == old) is not True):
                raise TypeError(
                    f"body_fun replaces {self.first.labels(self.label)[i]}, a {type(old).__name__}, with another "
                    "value. Only arrays and numbers can change from trip to trip: return the same object."
                )
        return [new for old, new in zip(self.first.leaves, leaves) if types.is_array(old)]


class _StatefulLoop:
    def __init__(
        self, cond_fun: Callable[..., PyTree], body_fun: Callable[..., PyTree], init: PyTree, store: Store
    ) -> None:
        self.store = store
        self.cond_fun, self.body_fun = Caller(store, {"cond_fun": cond_fun, "body_fun": body_fun}, (init,)).checked()
        self.carry = _Carried("carry", router.as_arrays(init, store))
        self.state: dict[Key, _Carried] = {}
        self.uncarried: dict[Key, PyTree] = {}  # The types of what else a trace of the body has written.

        self.changed_objects: set[int] = set()  # The identities of those in the carry that a function writes to.

        # Each trace of a function starts from the names that its first trace started from.
        self.before_cond = store.bookmark()
        self._refuse_writes(self._rehearse(self.cond_fun, "cond_fun").keys(WRITTEN))
        self.before_body = store.bookmark()
        body = self._rehearse(self.body_fun, "body_fun")
        self.after_body = store.bookmark()

        self._copy_replaced_objects(body.trees[_CARRY])
        self.counts_trips = store.begin_trips()
        for key in body.keys(WRITTEN):
            self._carry_state(key, types.tree_of(body.trees[WRITTEN, key]))

    def _rehearse(self, fun: Callable[[Any], Any], label: str) -> Traced:
        """Traces a function on the first carry. What it creates exists from here on, even for zero trips."""

        def results() -> dict[Key, PyTree]:
            before = [(x, Flat(*jax.tree.flatten(x))) for x in filter(self.store.is_object, self.carry.first.leaves)]
            with self.store.branch() as updates:
                output = jax.tree.map(lambda x: x, fun(self.carry.first.tree()), is_leaf=self.store.is_object)
                self.changed_objects.update(id(x) for x, old in before if not old.is_same(Flat(*jax.tree.flatten(x))))
            return {_CARRY: output} | traces.keyed(updates)

        traced = traces.trace(results, self.store.is_object, label)
        for key, value in traced.hoist(CREATED, traced.keys(CREATED)).items():
            self.store.write(key, value)
        return traced

    def _copy_replaced_objects(self, returned: Flat) -> None:
        """An object for which the body returns another, such as a sum of NNX gradients, is carried as a pytree."""
        given = self.carry.first.objects(self.store.is_object)
        moved = given - returned.objects(self.store.is_object)
        if lost := sorted(path for path, identity in moved if identity in self.changed_objects):
            raise ValueError(
                f"body_fun changes the object at carry{lost[0]} and returns another in its place, so the change would "
                "be lost. Return the object where it was, or change a copy of it, such as nnx.clone gives."
            )
        if replaced := {identity for _, identity in moved}:
            kept = {identity for _, identity in given} - replaced
            copy = jax.tree.map(lambda x: x, self.carry.first.tree(), is_leaf=lambda x: id(x) in kept)
            self.carry = _Carried("carry", router.as_arrays(copy, self.store))

    def _carry_state(self, key: Key, written: Any) -> None:
        """`written` has the types of what the body leaves there."""
        label, value, pad = self.store.label(key), self.store.read(key), None
        if value is MISSING:
            raise ValueError(
                f"{label} is first created in body_fun, so it has no value if the loop makes no trip. Create it at "
                "init, or give it an initial value before the loop."
            )
        if self.store.is_stream(key):
            pad = self.store.padding(key, [types.tree_of(self._flatten(value)), written])
        self.state[key] = _Carried(label, self._flatten(pad(value) if pad else value), pad)

    def run(self, options: Options) -> Any:
        while True:
            run = self._prepare(options)
            if not self.uncarried:
                break
            # A write that changes nothing on the first trip shows only once other state is carried: `a = b; b += 1`.
            for key, kinds in self.uncarried.items():
                self._carry_state(key, kinds)
            self.uncarried = {}
        final = iter(run())
        self.after_body()
        output = self.carry.filled(final).tree()
        values = {key: self._value_to_write(key, part.filled(final)) for key, part in self.state.items()}
        for key, value in values.items():
            self.store.write(key, value)
        return output

    def _prepare(self, options: Options) -> Callable[[], list[jax.Array]]:
        parts = [self.carry, *self.state.values()]
        init = [x for part in parts for x in part.arrays()]
        names = [name for part in parts for name in part.labels()]
        if self.counts_trips:
            init, names = [*init, jnp.int32(0)], [*names, "the number of the trip"]
        return pure_loops.prepare(self._cond, self._body, init, options, names)

    @contextlib.contextmanager
    def _trip(self, arrays: Sequence[jax.Array]) -> Iterator[tuple[Any, Updates]]:
        """A branch of the store in which the state is the carry's. Gives the user's carry."""
        rest = iter(arrays)
        carry = self.carry.filled(rest).tree()
        with self.store.branch() as updates:
            for key, part in self.state.items():
                self.store.write(key, part.filled(rest).tree())
            with self.store.trip(next(rest)) if self.counts_trips else contextlib.nullcontext():
                yield carry, updates
        if created := list(map(self.store.label, updates.created)):
            raise ValueError(
                f"The functions of a while_loop create {created[0]} when they are traced a second time. "
                "They must use the same names each time."
            )

    def _cond(self, arrays: Sequence[jax.Array]) -> Any:
        self.before_cond()
        with self._trip(arrays) as (carry, updates):
            before = {key: self._flatten(self.store.read(key)) for key in self.state}
            flag = self.cond_fun(carry)
            changed = [key for key in self.state if not self._flatten(self.store.read(key)).is_same(before[key])]
        self._refuse_writes([*changed, *(key for key in updates.written if key not in self.state)])
        return flag

    def _body(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        self.before_body()
        with self._trip(arrays) as (carry, updates):
            results = self.carry.arrays_of(self.body_fun(carry), self.store)
            for key, part in self.state.items():
                results += part.arrays_of(self.store.read(key), self.store)
        for key in (key for key in updates.written if key not in self.state):
            self.uncarried[key] = types.tree_of(self._flatten(updates.written[key]))
        return [*results, arrays[-1] + 1] if self.counts_trips else results

    def _refuse_writes(self, keys: Sequence[Key]) -> None:
        if keys:
            raise ValueError(
                f"cond_fun changes {self.store.label(keys[0])}, but may only read state. Make the change in body_fun, "
                "and pass what cond_fun needs to know in the carry."
            )

    def _value_to_write(self, key: Key, after: Flat) -> Any:
        value = router.marked_if_batched(after, self.state[key].first, "loop", self.store.label(key))
        if self.store.is_stream(key) and isinstance(after.leaves[0], jax.core.Tracer):
            # A stream that was shared comes out batched just if the number of trips is, so it stands in for that.
            return self.store.keep_shared(key, value, after.leaves[0], [])
        return value

    def _flatten(self, value: Any) -> Flat:
        return Flat(*jax.tree.flatten(value, self.store.is_object))
