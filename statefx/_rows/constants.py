"""What is plain about a jaxpr's values before it runs: which are one number, which count positions, which are zero."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal, Var

from statefx._compat.jax_core import Atom, Eqn, Jaxpr, aval_of
from statefx._jaxpr import arrays, jaxprs, table
from statefx._jaxpr.table import Kind, Linear
from statefx._rows import rules

# These are not linear, but take zero to zero.
_ZERO_AT_ZERO = {lax.abs_p, lax.round_p, lax.sign_p, lax.square_p, lax.tanh_p, lax.reduce_precision_p}


class Constants:
    """Answers for the equations of one jaxpr, which may be given some of the `args` that it will run on."""

    def __init__(self, jaxpr: Jaxpr, args: Sequence[object] = ()) -> None:
        self._jaxpr = jaxpr
        given = [*zip(jaxpr.jaxpr.constvars, jaxpr.consts), *zip(jaxpr.jaxpr.invars, args)]
        self._concrete = {var: x for var, x in given if not isinstance(x, jax.core.Tracer | jax.Ref)}

    @functools.cached_property
    def producers(self) -> dict[Var, Eqn]:
        return jaxprs.producers(self._jaxpr)

    def producer(self, atom: Atom) -> Eqn | None:
        return None if isinstance(atom, Literal) else self.producers.get(atom)

    def number(self, atom: Atom) -> complex | None:
        """The one number that fills an array."""
        while (eqn := self.producer(atom)) is not None and table.kind(eqn) in table.REARRANGES:
            if table.kind(eqn) is Kind.CONVERT and not arrays.is_inexact(atom.aval) and self.number(eqn.invars[0]):
                return None  # The cast may change any number but zero.
            atom = eqn.invars[0]
        value = self._value(atom)
        return value.item(0) if value is not None and value.size and (value == value.item(0)).all() else None

    def _value(self, atom: Atom) -> np.ndarray | None:
        """A scalar, or an array of integers or flags, that is known while tracing."""
        value, aval = atom.val if isinstance(atom, Literal) else self._concrete.get(atom), aval_of(atom)
        is_wanted = not arrays.is_key(aval) and not (aval.ndim and arrays.is_inexact(aval))
        return (
            np.asarray(value)
            if value is not None and is_wanted and getattr(value, "is_fully_addressable", True)
            else None
        )

    def counted_dim(self, atom: Atom) -> int | None:
        """The dimension along which an array is 0, 1, 2 and so on, as the first index of `x[arange(n), i]` is."""
        eqn = self.producer(atom)
        if eqn is None:
            value = self._value(atom)
            return None if value is None else _counted_dim(value)
        if eqn.primitive is lax.iota_p:
            return eqn.params["dimension"]
        if table.kind(eqn) is Kind.SELECT:  # NumPy's indexing wraps negative indices, and here there are none.
            test, index = self.producer(eqn.invars[0]), eqn.invars[1]
            is_test = test and test.primitive is lax.lt_p and test.invars[0] is index
            is_kept = self.number(test.invars[1] if test and is_test else eqn.invars[0]) == 0
            return self.counted_dim(index) if is_kept else None
        is_narrowed = table.kind(eqn) is Kind.CONVERT and aval_of(atom).dtype.itemsize < 4
        if table.kind(eqn) not in table.REARRANGES or is_narrowed or (dim := self.counted_dim(eqn.invars[0])) is None:
            return None
        return next((link.outs[0] for link in rules.links(eqn) or () if link.ins[0] == dim), None)

    def gives_zero(self, eqn: Eqn, flags: Sequence[bool]) -> bool:
        """Whether an equation's results are zero if the flagged operands are, and the others are finite."""
        zero = [flag or self.number(atom) == 0 for atom, flag in zip(eqn.invars, flags)]
        linear, kind = table.of(eqn).linear, table.kind(eqn)
        if kind is Kind.SELECT:
            return all(zero[1:])
        if eqn.primitive is lax.and_p or linear is Linear.EACH:
            return any(zero)
        if linear is Linear.ALL:
            summed = zero[:2] if kind is Kind.UPDATE_SLICE else zero[::2] if kind is Kind.SCATTER_ADD else zero
            return all(summed)
        if eqn.primitive in (lax.max_p, lax.min_p):
            sign = 1 if eqn.primitive is lax.min_p else -1
            bounds = (0 if flag else self.number(atom) for atom, flag in zip(eqn.invars, zero))
            return any(zero) and all(bound is not None and sign * bound.real >= 0 for bound in bounds)
        if eqn.primitive.name == rules.FUSED_ATTENTION_BACKWARD:
            return zero[rules.FUSED_ATTENTION_COTANGENT]
        return (linear is Linear.FIRST or eqn.primitive in _ZERO_AT_ZERO) and zero[0]


def _counted_dim(value: np.ndarray) -> int | None:
    positions: Sequence[np.ndarray] = np.indices(value.shape, sparse=True)
    return next((d for d, each in enumerate(positions) if each.size > 1 and np.all(value == each)), None)
