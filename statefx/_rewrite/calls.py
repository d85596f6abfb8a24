"""Decides which calls of jitted functions to look inside.

JAX differentiates a jitted function once, however often it is called. Opening every call in a deep model would make
tracing several times slower, and a mask reaches only the last layer anyway. `rewrite` still enters the closed ones.
"""

import collections
import functools
from collections.abc import Callable, Iterator

import numpy as np
from jax import lax

from statefx._compat import jax_binding
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import arrays, jaxprs, table

# A loss may call its model, and a helper such as `jnp.where`, this often. Layers call theirs more often.
_MOST_MODELS, _MOST_HELPERS = 4, 16


def opener(jaxpr: Jaxpr, all_helpers: bool = False) -> Callable[[Eqn], bool]:
    """A test for `fragments.spliced`. A helper is a function with no matrix product."""
    eqns = list(_with_callees(jaxpr, set()))
    made = [eqn for eqn in eqns if jax_binding.only_calls(eqn)]
    counts, last = collections.Counter(map(_body, made)), set({_body(eqn): eqn for eqn in made}.values())
    broadcasts = {eqn.outvars[0] for eqn in eqns if eqn.primitive is lax.broadcast_in_dim_p}

    @functools.cache
    def is_helper(body: Jaxpr) -> bool:
        return not any(table.kind(inner) in table.PRODUCTS for eqn in body.eqns for inner in jaxprs.with_inner(eqn))

    def should_open(eqn: Eqn) -> bool:
        if not jax_binding.only_calls(eqn):
            return False
        if eqn in last or counts[_body(eqn)] <= _MOST_MODELS:
            return True
        return is_helper(_body(eqn)) and (all_helpers or counts[_body(eqn)] <= _MOST_HELPERS or masks_rows(eqn))

    def masks_rows(eqn: Eqn) -> bool:
        """Whether it takes a flag for each row, as a padded layer's select does. Dropout has one for each number."""
        size = max((arrays.size(var.aval) for var in eqn.outvars), default=0)
        flags = (var for var in jaxprs.variables(eqn.invars) if getattr(var.aval, "dtype", None) == np.dtype(bool))
        return any(var in broadcasts or arrays.size(var.aval) != size for var in flags)

    return should_open


def _with_callees(jaxpr: Jaxpr, seen: set[Jaxpr]) -> Iterator[Eqn]:
    """The equations in order, with those of each jitted function at its first call."""
    for eqn in jaxpr.eqns:
        yield eqn
        if jax_binding.only_calls(eqn) and _body(eqn) not in seen:
            seen.add(_body(eqn))
            yield from _with_callees(_body(eqn), seen)


def _body(call: Eqn) -> Jaxpr:
    return call.params["jaxpr"]
