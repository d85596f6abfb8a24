"""Looks into the hijax primitives that `jax.numpy` is made of, such as `searchsorted` and so `random.choice`.

Such an equation holds a Python object, which gives its ordinary equations only when it is lowered. JAX's other
hijax primitives, and users', may carry derivative or batching rules that those equations do not show, so they
stay unknown.
"""

import functools
from typing import Any

import jax

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval, Eqn, Jaxpr


def is_numpy_function(eqn: Eqn) -> bool:
    operation = eqn.params.get("_prim")
    return operation is not None and type(operation).__module__.startswith("jax._src.numpy.")


def expansion(eqn: Eqn) -> Jaxpr:
    """The ordinary equations of one that `is_numpy_function`."""
    with jax_core.surroundings(eqn):
        avals = tuple(map(jax_core.aval_of, eqn.invars))
        return _expansion(eqn.primitive, eqn.params["_prim"], avals, jax.sharding.get_abstract_mesh())


@functools.lru_cache(maxsize=1024)
def _expansion(primitive: Any, operation: Any, avals: tuple[Aval, ...], _mesh: object) -> Jaxpr:
    return jax_core.trace(functools.partial(primitive.to_lojax, _prim=operation), avals)
