"""Finds the masks that a function applies to its results, going forward from each boolean or integer array.

    weights = where(labels > 0, 1.0, 0.0)       zero wherever `labels > 0` is false
    terms = losses * weights                    and so is this, whatever `losses` holds there
    y = where(is_token, mlp(x), x)              not zero, but it reads `mlp(x)` only for tokens: a guard

Floats that come in as an argument are a mask only if `weights.py` says so.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import Literal, Var

from statefx._compat.jax_core import Atom, Eqn, Jaxpr, aval_of
from statefx._jaxpr import analysis, arrays, jaxprs, table
from statefx._jaxpr.table import Kind
from statefx._rows import rules, steps
from statefx._rows.constants import Constants
from statefx._rows.layouts import WHOLE, Layout, Need, Place

_MOST_MASKS = 6  # That one value remembers. Without a limit, a long chain of products would take quadratic time.
_DEEPEST = 6  # How far back two masks are compared, to tell whether they are the same.


class Mask(NamedTuple):
    """Its lanes are the elements of a value, and are live where that is not zero, or else where it is."""

    var: Var
    negated: bool = False

    @property
    def lanes(self) -> tuple[int, ...]:
        return tuple(size for size in aval_of(self.var).shape if size != 1)


class Masks:
    """What is known of the values of one jaxpr."""

    def __init__(self, jaxpr: Jaxpr, weights: Sequence[Var] = ()) -> None:
        self.zero: dict[Var, dict[Mask, Layout]] = {}  # The masks on whose dead lanes a value is zero.
        self.products: dict[Mask, dict[Var, Layout]] = collections.defaultdict(dict)  # Those values that took work.
        self.guards: dict[Mask, dict[Eqn, list[Need]]] = collections.defaultdict(dict)
        self.constants = Constants(jaxpr)
        self._flags: dict[Var, tuple[Mask, Layout]] = {}  # Values that are 1 on the live lanes and 0 on the others.
        self._weights = set(weights)  # Values that are made from masks and numbers alone.
        self._first: dict[Hashable, Var] = {}
        self.zero.update((var, dict([self._own_mask(var)])) for var in weights)
        casts = (eqn for eqn in jaxpr.eqns if eqn.primitive is lax.convert_element_type_p)
        self._cast = {var for eqn in casts for var in jaxprs.variables(eqn.invars) if _is_integer(var)}
        for eqn in jaxpr.eqns:
            if len(eqn.outvars) == 1 and eqn.invars and not jaxprs.must_keep_order(eqn):
                self._visit(eqn, eqn.outvars[0])

    def zero_outside(self, atom: Atom) -> dict[Mask, Layout]:
        if isinstance(atom, Literal):
            return {}
        flag = self._flag(atom)
        return self.zero.get(atom, {}) | dict([flag] if flag else [])

    def applying(self, mask: Mask) -> list[Eqn]:
        return [self.constants.producers[var] for var in self.products[mask]] + list(self.guards[mask])

    def _flag(self, atom: Atom) -> tuple[Mask, Layout] | None:
        if isinstance(atom, Literal):
            return None
        if atom not in self._flags and aval_of(atom).dtype == bool:
            self._flags[atom] = self._own_mask(atom)
        return self._flags.get(atom)

    def _own_mask(self, var: Var) -> tuple[Mask, Layout]:
        """A loss and its accuracy may each compute the mask, and must still be seen to have the same one."""
        first = self._first.setdefault(self._identity(var, _DEEPEST), var)
        return Mask(first), tuple(Place(d, size) for d, size in enumerate(aval_of(var).shape) if size != 1)

    def _identity(self, atom: Atom, depth: int) -> Hashable:
        """Equal for values that are computed alike, but for dimensions of size 1."""
        if isinstance(atom, Literal):
            return aval_of(atom).dtype, np.asarray(atom.val).tobytes()
        eqn, shape = self.constants.producer(atom), aval_of(atom).shape
        if eqn is None or not depth or len(eqn.outvars) > 1:
            return atom
        operands = tuple(self._identity(each, depth - 1) for each in eqn.invars[:3])
        if analysis.only_relabels(eqn):
            return operands[0]
        is_aligned = all(aval_of(each).shape == shape or arrays.size(each.aval) == 1 for each in eqn.invars)
        if table.kind(eqn) in (Kind.SLICE, Kind.REARRANGE):
            return eqn.primitive, tuple(eqn.params.items()), aval_of(eqn.invars[0]).shape, operands
        if table.kind(eqn) in rules.POINTWISE and is_aligned and len(eqn.invars) <= 3:
            return eqn.primitive, tuple(eqn.params.items()), operands
        return atom

    def _visit(self, eqn: Eqn, out: Var) -> None:
        kind, known = table.kind(eqn), list(map(self.zero_outside, eqn.invars))
        first = eqn.invars[0]
        # A loss may multiply by integers that its metrics compare with zero. Both then have the integers as a mask.
        tests_zero = eqn.primitive in (lax.gt_p, lax.ne_p) and self.constants.number(eqn.invars[1]) == 0
        if (kind is Kind.CONVERT or tests_zero) and isinstance(first, Var) and first in self._cast:
            known[0] = known[0] or dict([self._own_mask(first)])
        if not any(known):
            return
        self._note_flag(eqn, out)
        is_number = [self.constants.number(atom) is not None for atom in eqn.invars]
        is_weight = [
            flag or isinstance(x, Literal) or not arrays.is_inexact(x.aval) or x in self._weights
            for x, flag in zip(eqn.invars, is_number)
        ]
        zero = self._zero_results(eqn, known)
        if kind is Kind.SELECT and len(eqn.invars) == 3 and aval_of(first).dtype == bool:
            zero |= self._select(eqn, known)
        if tests_zero and aval_of(first).shape == aval_of(out).shape:
            zero |= known[0]
        if kind is Kind.DOT:
            self._contraction(eqn, known)
        if all(is_weight):
            self._weights.add(out)
            if kind is Kind.SLICE and not zero:  # The mask of a shifted target.
                zero = dict([self._own_mask(out)])
        self.zero[out] = zero = dict(list(zero.items())[-_MOST_MASKS:])
        # An accuracy is made of booleans, and took work all the same. Relabelling a mask does not.
        took_work = sum(not flag for flag in is_number) > 1
        for mask, layout in zero.items():
            if took_work or any(var in self.products[mask] for var in jaxprs.variables(eqn.invars)):
                self.products[mask][out] = layout

    def _note_flag(self, eqn: Eqn, out: Var) -> None:
        is_complement = eqn.primitive is lax.sub_p and self.constants.number(eqn.invars[0]) == 1
        negates = is_complement or (table.kind(eqn) is Kind.NOT and aval_of(out).dtype == bool)
        flag = self._flag(eqn.invars[is_complement]) if negates or table.kind(eqn) in table.REARRANGES else None
        if flag and (layout := steps.onward(eqn, is_complement, flag[1])) is not None:
            self._flags[out] = flag[0]._replace(negated=flag[0].negated != negates), layout

    def _zero_results(self, eqn: Eqn, known: list[dict[Mask, Layout]]) -> dict[Mask, Layout]:
        found = {}
        for mask in {mask: None for own in known for mask in own}:
            layouts = [steps.onward(eqn, i, own[mask]) if mask in own else None for i, own in enumerate(known)]
            layout = next((each for each in layouts if each is not None), None)
            if layout is not None and self.constants.gives_zero(eqn, [each == layout for each in layouts]):
                found[mask] = layout
        return found

    def _select(self, eqn: Eqn, known: list[dict[Mask, Layout]]) -> dict[Mask, Layout]:
        """Notes which case is read only on which lanes, and returns the masks outside of which the other is zero."""
        sides = [(2, mask, layout) for mask, layout in known[0].items()]
        if flag := self._flag(eqn.invars[0]):
            sides.append((1, flag[0]._replace(negated=not flag[0].negated), flag[1]))
        zero = {}
        for case, mask, layout in sides:
            other = 3 - case
            if self.constants.number(eqn.invars[other]) == 0 or known[other].get(mask) == layout:
                zero[mask] = layout
            if self.constants.number(eqn.invars[case]) is None:
                self.guards[mask][eqn] = [layout if i == case else WHOLE for i in range(3)]
        return zero

    def _contraction(self, eqn: Eqn, known: list[dict[Mask, Layout]]) -> None:
        """`losses @ weights` reads the losses only where the weights are not zero."""
        links = rules.links(eqn) or []
        for own, other in (0, 1), (1, 0):
            opposite = {link.ins[own]: link.ins[other] for link in links}
            for mask, layout in known[own].items():
                places = [entry for entry in layout if isinstance(entry, Place) and opposite[entry.dim] is not None]
                if len(places) == len(layout):
                    need = tuple(place._replace(dim=opposite[place.dim]) for place in places)  # type: ignore[arg-type]
                    self.guards[mask][eqn] = [WHOLE if i == own else need for i in range(2)]


def _is_integer(var: Var) -> bool:
    return getattr(aval_of(var).dtype, "kind", None) in ("i", "u")
