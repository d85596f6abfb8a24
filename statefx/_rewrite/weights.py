"""Takes the float weights of a weighted mean for a mask, as in `(losses * weights).sum() / weights.sum()`.

A lane whose weight is zero still adds to the gradient of that weight. Whether anyone asks for that gradient is not
known while tracing, so `unless_differentiated` leaves the decision to JAX.
"""

from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive, Var
from jax.interpreters import ad, batching, mlir

from statefx._compat.jax_core import Jaxpr
from statefx._jaxpr import arrays, jaxprs, table
from statefx._jaxpr.table import Kind
from statefx._rows import rules


def among_inputs(jaxpr: Jaxpr) -> list[Var]:
    """The float inputs whose sum is in a denominator. Such an input is never a tangent, so it is never transposed."""
    denominators, summed = set[Var](), set[Var]()
    for eqn in reversed(jaxpr.eqns):
        kind = table.kind(eqn)
        if eqn.primitive is lax.div_p:
            denominators.update(jaxprs.variables(eqn.invars[1:]))
        if not denominators.isdisjoint(eqn.outvars):
            if eqn.primitive is lax.reduce_sum_p:
                summed.update(jaxprs.variables(eqn.invars))
            elif kind in rules.POINTWISE or kind in table.REARRANGES:
                denominators.update(jaxprs.variables(eqn.invars))
        if not summed.isdisjoint(eqn.outvars) and (kind is Kind.SLICE or kind in table.REARRANGES):
            summed.update(jaxprs.variables(eqn.invars))
    return [
        var for var in (*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars) if var in summed and arrays.is_inexact(var.aval)
    ]


def unless_differentiated(weights: jax.Array) -> jax.Array:
    """`weights`, or ones under any transform that differentiates with respect to them."""
    return _weights_p.bind(weights)


def _jvp(primals: Any, tangents: Any) -> tuple[jax.Array, ad.Zero]:
    (weights,), (tangent,) = primals, tangents
    result = unless_differentiated(weights) if isinstance(tangent, ad.Zero) else lax.full_like(weights, 1)
    return result, ad.Zero(jax.typeof(result).to_tangent_aval())


# A `custom_jvp` would not do, since JAX drops its rule when it differentiates a scan.
_weights_p = Primitive("statefx_weights")
_weights_p.def_impl(lambda x: x)
_weights_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_weights_p, lambda _, x: [x])
batching.defvectorized(_weights_p)
ad.primitive_jvps[_weights_p] = _jvp
