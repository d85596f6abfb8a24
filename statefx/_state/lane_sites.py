"""What conditionals, `dispatch` and `rewrite` share when a mask decides: its lanes, and the site that skips some."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statefx._compat.jax_core import Atom, Aval, Jaxpr, aval_of
from statefx._cost.call_sites import Masking
from statefx._cost.overrides import overrides
from statefx._jaxpr import analysis, arrays, jaxprs, source
from statefx._jaxpr.interpreter import Values
from statefx._rows import batching, coverage
from statefx._rows.layouts import Layout, Place, Shape
from statefx._rows.parts import Part, Rows
from statefx._rows.split import Site, Split
from statefx._state import junction, traces, types
from statefx._state.call import Call
from statefx._state.traces import Flat, Traced

_USE_VMAP = "If the function is written for one lane, give it a scalar predicate and put jax.vmap around the call."


class Lanes:
    """The lanes of a mask, one for each element. An axis of size 1 only broadcasts, so it is left out of `dims`."""

    def __init__(self, shape: Shape) -> None:
        self.shape = tuple(shape)
        self.dims = [d for d, size in enumerate(shape) if size != 1]
        self.sizes = tuple(self.shape[d] for d in self.dims)

    def fits(self, shape: Shape) -> bool:
        """Whether an array is a scalar, or begins with the mask's axes, where a size of 1 broadcasts."""
        return not shape or all(d < len(shape) and shape[d] in (1, self.shape[d]) for d in self.dims)

    def layout(self, shape: Shape) -> Layout:
        has = lambda d: bool(shape) and self.fits(shape) and shape[d] != 1
        return tuple(Place(d, self.shape[d]) if has(d) else None for d in self.dims)

    def spread(self, shape: Shape) -> tuple[Any, ...]:
        """The shape of an array that fits, once the mask has broadcast it."""
        return tuple(self.shape[d] if d in self.dims else size for d, size in enumerate(shape or self.shape))

    def spread_type(self, aval: Aval) -> Aval:
        return arrays.with_shape(aval, self.spread(aval.shape), aval.sharding.spec.partitions)

    def check_results(
        self,
        jaxpr: Jaxpr,
        args: Sequence[Any],
        results: Sequence[Atom],
        operands: Flat,
        labels: Callable[[], Sequence[str]],
        function: str,
    ) -> None:
        """Refuses a result that comes from an operand's lanes and lacks their axes, as in code for one lane."""
        of_operands = {id(x): self.layout(jnp.shape(x)) for x in operands.leaves if types.is_array(x)}
        for axis in range(len(self.dims)):
            lacking = [j for j, atom in enumerate(results) if self.layout(aval_of(atom).shape)[axis] is None]
            has_axis = [id(x) in of_operands and of_operands[id(x)][axis] is not None for x in args]
            reached = analysis.dependents(jaxpr, has_axis) if lacking else set()
            for j in lacking:
                if not reached.isdisjoint(jaxprs.variables([results[j]])):
                    raise self.misfit(labels()[j], function, aval_of(results[j]).shape)

    @contextlib.contextmanager
    def explaining_shapes(self) -> Iterator[None]:
        """Surrounds a user's function. JAX raises a `TypeError` for shapes that do not fit."""
        try:
            yield
        except TypeError as error:
            error.add_note(f"With a predicate of shape {self.shape}, a function sees the whole batch. {_USE_VMAP}")
            raise

    def misfit(self, label: str, function: str, shape: Shape) -> ValueError:
        return ValueError(
            f"The predicate has shape {self.shape}, so {function} sees the whole batch, and a result made from it must "
            f"begin with those axes, at full size. But {label} has shape {tuple(shape)}. Work along later axes, as "
            "x.sum(-1) does, or call jnp.broadcast_to. " + _USE_VMAP
        )

    def widened(self, x: Any, rows: Rows, aval: Aval) -> Any:
        """Broadcasts and casts one lane's result, which has no lane axes, to one lane's slice of `aval`."""
        without_lanes = lambda sizes: tuple(size for d, size in enumerate(sizes) if d not in self.dims)
        own, shape = without_lanes(rows.aval.shape), without_lanes(aval.shape)
        if types.is_scalar(x):
            x = types.as_dtype(x, aval.dtype)
        x = x if jnp.shape(x) == own else jnp.reshape(x, own)
        x = x if own == shape else jnp.broadcast_to(x, shape)
        return arrays.with_dtype(x, aval)

    def as_result(self, x: jax.Array, aval: Aval) -> jax.Array:
        """A result of `each_lane`, with the mask's axes of size 1 back in their places."""
        x = jnp.moveaxis(x, range(len(self.dims)), self.dims)
        have, want = jax.typeof(x).sharding.spec.partitions, aval.sharding.spec.partitions
        return jax.reshard(x, aval.sharding) if any(want) and have != want else x


def branch(fun: Callable[[], Values], label: str) -> Traced:
    """Traces a function that only evaluates a jaxpr, and so needs no store and no checks."""
    return traces.trace(lambda: {None: fun()}, lambda _: False, label)


def join(
    call: Call,
    branches: Sequence[Traced],
    labels: Sequence[str] | None = None,
    names: Callable[[], Iterator[tuple[str, Any]]] = lambda: iter(()),
) -> Values:
    """Binds the conditional for one lane, over branches that `branch` has traced."""
    entry = junction.Result("output", [each.trees[None] for each in branches], None, labels)
    return junction.join(call, branches, [entry], names)[0].leaves


def for_branch(call: Call, b: int, splits: Sequence[Split]) -> Site:
    """A function that runs row-wise work on the lanes that take branch `b`, and gives zeros on the others."""
    own = dataclasses.replace(call, labels=["skipping", call.labels[b]], rates=(1 - call.rates[b], call.rates[b]))
    return functools.partial(_on_live, own, splits)


def _on_live(call: Call, splits: Sequence[Split], live: jax.Array, part: Part, values: Values) -> Values:
    def one_lane(is_live: jax.Array, values: Values) -> Values:
        taken = branch(lambda: batching.run_bare(part, values), call.labels[1])
        skipped = branch(lambda: [arrays.zeros(types.type_of(x)) for x in taken.trees[None].leaves], call.labels[0])
        return join(dataclasses.replace(call, index=is_live, masking=masking(splits)), [skipped, taken])

    inputs = [(x, rows.layout) for x, rows in zip(values, part.inputs)]
    return list(map(batching.as_batch, batching.each_lane(one_lane, live, inputs, [part]), part.outputs))


def masking(splits: Sequence[Split]) -> Masking:
    """Marks a call site as a mask's. The share of FLOPs that it can skip is slow to count, so only reports get it."""
    if not overrides.value.recorder:
        return Masking()
    total = coverage.of_all(splits)
    cause = max(total.kept, key=total.kept.__getitem__, default=None)
    if cause is None or not total.kept[cause]:
        return Masking(total.share)
    return Masking(total.share, source.of(cause, source.caller()), cause.primitive.name)
