"""The private parts of JAX that the rules of a loop need: transformed jaxprs, and tables of rules."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src.interpreters import ad
from jax._src.interpreters import partial_eval as pe
from jax.extend.core import Primitive

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval, Jaxpr
from statefx._compat.jax_transforms import HAS_STRUCTURED_RESIDUALS
from statefx._jaxpr import arrays


def jvp(jaxpr: Jaxpr, moving: Sequence[bool], wanted: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Tangents follow the inputs and the outputs: those that are `wanted` or not zero, as the list says."""
    pushed, moved = ad.jvp_jaxpr(jaxpr, list(moving), list(wanted))
    return pushed, list(moved)


def transposed(linear: Jaxpr, fixed: int, given: Sequence[bool], wanted: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Transposes a jaxpr that is linear in all but its first `fixed` inputs.

    The result takes those inputs, then the cotangents of the `given` outputs. It returns the cotangents
    that are `wanted` or not zero, and the list says which these are.
    """
    # Outputs with no cotangent are cut off: JAX 0.10's scan fails on a symbolic zero for what it stacks.
    linear, _ = jax_core.dce(linear, given, keep=True)
    ct_avals = [aval.to_ct_aval() for aval in linear.out_avals]
    reached: list[bool] = []

    def pull(*args: Any) -> list[Any]:
        inputs = [*args[:fixed], *map(ad.UndefinedPrimal, linear.in_avals[fixed:])]
        results = ad.backward_pass(linear.jaxpr, False, linear.consts, inputs, args[fixed:])[fixed:]
        reached.extend(flag or type(ct) is not ad.Zero for ct, flag in zip(results, wanted, strict=True))
        return [ad.instantiate_zeros(ct) for ct in arrays.pick(results, reached)]

    return jax_core.trace(pull, [*linear.in_avals[:fixed], *ct_avals]), reached


def to_be_transposed(
    pull_back: Callable[[Any, Sequence[Any]], list[Any]], residuals: Any, tangents: list[Any], out_avals: list[Aval]
) -> list[Any]:
    """Stands for a linear function of `tangents`, whose transpose is `pull_back(residuals, cotangents)`."""
    leaves, treedef = jax.tree.flatten(residuals)
    return _linear_p.bind(*leaves, *tangents, pull_back=pull_back, treedef=treedef, out_avals=tuple(out_avals))


def _transpose_linear(cotangents: Sequence[Any], *args: Any, pull_back: Any, treedef: Any, **_: Any) -> list[Any]:
    count = treedef.num_leaves
    results = pull_back(treedef.unflatten(args[:count]), cotangents)
    return [None] * count + [ct if ad.is_undefined_primal(x) else None for ct, x in zip(results, args[count:])]


_linear_p = Primitive("statefx_pullback")
_linear_p.multiple_results = True
_linear_p.def_abstract_eval(lambda *_, out_avals, **__: out_avals)
ad.primitive_transposes[_linear_p] = _transpose_linear


def register_reverse_linearization(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(has_tangent, *primals, **params)` gives outputs, their `has_tangent`, residuals and a linear function.

    It is used where JAX promises to transpose that function. `jax.linearize` goes through the JVP rule.
    """

    def linearize(is_vjp: bool, has_tangent: Sequence[bool], *primals: Any, **params: Any) -> Any:
        if not is_vjp:
            return ad.fallback_linearize_rule(primitive, is_vjp, has_tangent, *primals, **params)
        outs, moved, residuals, linear = rule(has_tangent, *primals, **params)
        if HAS_STRUCTURED_RESIDUALS:
            return outs, moved, residuals, None, lambda own, _, *tangents: linear(own, *tangents)
        return outs, moved, residuals, linear

    ad.primitive_linearizations[primitive] = linearize


def register_hijax(primitive: Any) -> None:
    """JAX expands its "hijax" primitives before lowering, and looks for them in a `body` only if it is told to."""

    def to_lojax(*args: Any, body: Jaxpr, **params: Any) -> Any:
        return primitive.bind(*args, body=pe.lower_jaxpr2(body), **params)

    primitive.is_high = lambda *_, body, **__: body.jaxpr.is_high
    primitive.to_lojax = to_lojax
