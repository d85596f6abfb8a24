"""A sum, kept as a list of what is still to be added, and the sums over the live lanes of a pass."""

import dataclasses
import string
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval, Eqn
from statefx._jaxpr import arrays, table
from statefx._jaxpr.table import Kind
from statefx._lanes.in_place import masks
from statefx._lanes.running import cross_lane
from statefx._mesh import casts


@dataclasses.dataclass(frozen=True)
class Total:
    """A sum of values of type `aval`. It is added up in their `accumulator` type, which `dense` gives too."""

    aval: Aval
    terms: tuple[jax.Array, ...] = ()
    adders: tuple[Callable[[jax.Array], jax.Array], ...] = ()  # Each adds to a part of an array, in place.

    def __add__(self, other: "Total") -> "Total":
        both = Total(self.aval, self.terms + other.terms, self.adders + other.adders)
        parts = [*both.terms, *both.adders]
        # With a part on both sides, as in `x + x`, the list could double at each addition.
        has_repeats = len(set(map(id, parts))) < len(parts)
        return Total(self.aval, (both.dense(),)) if has_repeats else both

    def added_to(self, so_far: jax.Array) -> jax.Array:
        aval = jax.typeof(so_far)
        for term in self.terms:
            so_far = so_far + arrays.conform(casts.retype(term, aval), aval)
        for add in self.adders:
            so_far = add(so_far)
        return so_far

    def dense(self) -> jax.Array:
        aval = accumulator(self.aval)
        if not self.terms:
            return self.added_to(arrays.zeros(aval))
        first, *rest = self.terms
        return Total(aval, tuple(rest), self.adders).added_to(arrays.conform(first, aval))


def accumulator(aval: Aval) -> Aval:
    """The type of a running total. In 16 bits or fewer it would overflow, or be too coarse for one more term."""
    is_narrow = jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize < 4
    return aval.update(dtype=jnp.dtype(jnp.float32)) if is_narrow else aval


def widened(x: jax.Array) -> jax.Array:
    return arrays.conform(x, accumulator(jax.typeof(x)))


def known(x: jax.Array) -> Total:
    return Total(jax.typeof(x), (x,))


def over_lanes(live: jax.Array, x: jax.Array) -> Total:
    x = widened(x)
    return known(cross_lane.combine(lambda xs: xs.sum(0), [], [masked(live, x)], jax.typeof(x)))


def of_shared(live: jax.Array, x: jax.Array) -> Total:
    """The total of a value that every lane has alike."""
    x = widened(x)
    return if_any(live, x * casts.retype(_count(live), jax.typeof(x)).astype(x.dtype))


def if_any(live: jax.Array, x: jax.Array) -> Total:
    return known(masked(_count(live) > 0, x))


def in_window(aval: Aval, x: jax.Array, starts: Sequence[jax.Array]) -> Total:
    """Zeros, but for `x` at `starts`."""

    def add(so_far: jax.Array) -> jax.Array:
        old = lax.dynamic_slice(so_far, starts, x.shape, allow_negative_indices=False)
        return arrays.with_window(so_far, old + x.astype(old.dtype), starts)

    return Total(aval, adders=(add,))


def can_contract(eqn: Eqn) -> bool:
    if not all(arrays.is_inexact(atom.aval) for atom in eqn.invars):
        return False
    kind = table.kind(eqn)
    if kind is Kind.MULTIPLY:  # Only an outer product gains: the sum of any other fuses with it.
        out = jax_core.aval_of(eqn.outvars[0])
        return all(arrays.size(atom.aval) < arrays.size(out) for atom in eqn.invars) and not any(out.sharding.spec)
    return kind is Kind.DOT or (kind is Kind.CONVOLUTION and eqn.params["feature_group_count"] == 1)


def contracted(eqn: Eqn, a: jax.Array, b: jax.Array) -> Total:
    """The total of a product that `can_contract`, from its `masked` factors."""
    contract = {Kind.DOT: _dot, Kind.CONVOLUTION: _convolution, Kind.MULTIPLY: _outer}[table.kind(eqn)]
    aval = accumulator(jax_core.aval_of(eqn.outvars[0]))
    eqn = with_wide_result(eqn)
    return known(cross_lane.combine(lambda a, b: contract(eqn, a, b), [], [a, b], aval))


def with_wide_result(eqn: Eqn) -> Eqn:
    """The equation, with the `accumulator` dtype in any parameter that names the dtype of its result."""
    aval = jax_core.aval_of(eqn.outvars[0])
    if (dtype := accumulator(aval).dtype) == aval.dtype:
        return eqn
    return eqn.replace(params=eqn.params | {name: dtype for name in table.RESULT_DTYPE if name in eqn.params})


def _dot(eqn: Eqn, a: jax.Array, b: jax.Array) -> jax.Array:
    summed, paired = eqn.params["dimension_numbers"]
    # XLA transposes both factors to bring axes of size 1 together, as a batch-first layer has them. So those go first.
    gone = [[d + 1 for d in dims if x.shape[d + 1] == 1] for x, dims in zip((a, b), summed)]
    moved = lambda dims, gone: tuple(d + 1 - sum(g <= d for g in gone) for d in dims if d + 1 not in gone)
    numbers = tuple((0, *dims) for dims in map(moved, summed, gone)), tuple(map(moved, paired, gone))
    return eqn.primitive.bind(*map(lax.squeeze, (a, b), gone), **eqn.params | {"dimension_numbers": numbers})


def _convolution(eqn: Eqn, a: jax.Array, b: jax.Array) -> jax.Array:
    """A convolution sums over its input features, so the lanes join those."""

    def joined(x: jax.Array, features: int) -> jax.Array:
        return lax.collapse(jnp.moveaxis(x, 0, features), features, features + 2)

    numbers = eqn.params["dimension_numbers"]
    return eqn.primitive.bind(joined(a, numbers.lhs_spec[1]), joined(b, numbers.rhs_spec[1]), **eqn.params)


def _outer(eqn: Eqn, a: jax.Array, b: jax.Array) -> jax.Array:
    dims = string.ascii_lowercase[: a.ndim - 1]
    return jnp.einsum(f"L{dims},L{dims}->{dims}", widened(a), widened(b), precision=lax.Precision.HIGHEST)


def masked(live: jax.Array, x: jax.Array) -> jax.Array:
    return masks.choose(live, x, arrays.zeros(jax.typeof(x)))


def _count(live: jax.Array) -> jax.Array:
    ones = live.astype(jnp.int32)
    return cross_lane.combine(lambda xs: xs.sum(dtype=jnp.int32), [], [ones], jax.typeof(ones))
