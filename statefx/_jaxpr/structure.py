"""Tells when two traces compute the same thing, so that what is made from one serves for the other."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend.core import Literal

from statefx._compat import jax_core, jax_hijax
from statefx._compat.jax_core import Atom, Eqn, Jaxpr
from statefx._jaxpr import jaxprs, table

_SMALL = 1 << 16  # Bytes up to which a NumPy constant is compared by value.


class Alike:
    """Wraps a primitive's parameters as a key, equal to another if running the two gives the same results.

    Derivative rules are left out, so what is found under such a key must only be run. An object with a
    `structure` attribute is compared by that, and one that cannot be hashed by its identity.
    """

    def __init__(self, value: Any) -> None:
        self.value = value  # Keeps alive whatever is compared by identity.
        self._key = key(value)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Alike) and self._key == other._key


def key(value: Any) -> Hashable:
    """What `Alike` compares. It holds no jaxpr or large array, and is valid only while `value` or its like lives."""
    return _key(value, {})


def _key(value: Any, seen: dict[int, object]) -> object:
    if jax_core.is_jaxpr(value):
        if id(value) not in seen:
            seen[id(value)] = _jaxpr_key(jax_core.closed(value), seen)
        return seen[id(value)]
    if isinstance(value, dict):
        return tuple((name, _key(item, seen)) for name, item in value.items())
    if type(value) in (tuple, list):
        return tuple(_key(item, seen) for item in value)
    if isinstance(value, float | complex | np.generic | np.ndarray) and (array := np.asarray(value)).nbytes <= _SMALL:
        return type(value), array.dtype, array.shape, array.tobytes()  # As bytes, 0.0 is not -0.0, and NaN is NaN.
    try:
        return type(value), hash(compared := getattr(value, "structure", value)), compared
    except TypeError:
        return type(value), id(value)


def _jaxpr_key(jaxpr: Jaxpr, seen: dict[int, object]) -> object:
    numbers: dict[Atom, int] = {}

    def name(atom: Atom) -> object:
        own = _key(atom.val, seen) if isinstance(atom, Literal) else numbers.setdefault(atom, len(numbers))
        return own, atom.aval

    def line(eqn: Eqn) -> object:
        only_calls = table.kind(eqn) in table.CUSTOM_RULES or jax_hijax.replaced(eqn)
        params = jaxprs.children(eqn) if only_calls else eqn.params
        return eqn.primitive, eqn.ctx, _key(params, seen), tuple(map(name, eqn.invars)), tuple(map(name, eqn.outvars))

    body = jaxpr.jaxpr
    inputs = tuple(map(name, [*body.constvars, *body.invars]))
    return _key(list(jaxpr.consts), seen), inputs, tuple(map(line, body.eqns)), tuple(map(name, body.outvars))
