"""The private parts of JAX that the rules of a loop need: transformed jaxprs, and tables of rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import checkify
from jax._src.interpreters import ad
from jax._src.interpreters import partial_eval as pe
from jax._src.state import discharge
from jax.extend.core import Primitive, Var

from statefx._jaxpr import arrays, compat
from statefx._jaxpr.compat import Aval, Eqn, Jaxpr

# From 0.12, a linearisation passes on a second group of residuals, which JAX calls structured.
_STRUCTURED_RESIDUALS = jax.__version_info__ >= (0, 12)


def discharged(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with values in place of its Refs. Their final values follow its own outputs."""
    return discharge.discharge_state(jaxpr)


def jvp(jaxpr: Jaxpr, moving: Sequence[bool], wanted: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Tangents follow the inputs and the outputs: those that are `wanted` or not zero, as the list says."""
    pushed, moved = ad.jvp_jaxpr(jaxpr, list(moving), list(wanted))
    return pushed, list(moved)


def unzip(jaxpr: Jaxpr, late_in: Sequence[bool], late_out: Sequence[bool]) -> tuple[Jaxpr, Jaxpr, list[bool]]:
    """`compat.unzip`, which also says which outputs turned out to be late."""
    early, late, unknown, _ = pe.partial_eval_jaxpr_nounits(jaxpr, list(late_in), list(late_out))
    return early, late, list(unknown)


def linearised(jaxpr: Jaxpr, moving: Sequence[bool], wanted: Sequence[bool]) -> tuple[Jaxpr, Jaxpr, list[bool]]:
    """`forward(inputs) -> outputs, residuals` and `linear(residuals, tangents)`, which can only be transposed."""
    forward, _, moved, plain, linear = ad.linearize_jaxpr(jaxpr, moving, wanted, allow_fwds=False, is_vjp=True)
    inputs, start, stop = linear.jaxpr.invars, len(plain), len(plain) + sum(moving)
    return forward, compat.with_inputs(linear, [*inputs[:start], *inputs[stop:], *inputs[start:stop]]), list(moved)


def transposed(linear: Jaxpr, fixed: int, given: Sequence[bool], wanted: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Transposes a jaxpr that is linear in all but its first `fixed` inputs.

    The result takes those inputs, then the cotangents of the `given` outputs. It returns the cotangents
    that are `wanted` or not zero, and the list says which these are.
    """
    ct_avals = [aval.to_ct_aval() for aval in linear.out_avals]
    reached: list[bool] = []

    def pull(*args: Any) -> list[Any]:
        inputs = [*args[:fixed], *map(ad.UndefinedPrimal, linear.in_avals[fixed:])]
        cotangents = arrays.place(args[fixed:], given, map(ad.Zero, ct_avals))
        results = ad.backward_pass(linear.jaxpr, False, linear.consts, inputs, cotangents)[fixed:]
        reached.extend(flag or type(ct) is not ad.Zero for ct, flag in zip(results, wanted, strict=True))
        return [ad.instantiate_zeros(ct) for ct in arrays.pick(results, reached)]

    return compat.trace(pull, [*linear.in_avals[:fixed], *arrays.pick(ct_avals, given)]), reached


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
        if _STRUCTURED_RESIDUALS:
            return outs, moved, residuals, None, lambda own, _, *tangents: linear(own, *tangents)
        return outs, moved, residuals, linear

    ad.primitive_linearizations[primitive] = linearize


class Halves(NamedTuple):
    """Two uses of one primitive. The early one takes and gives some of the values, and the late one all."""

    early_in: list[bool]
    early_out: list[bool]
    early_params: dict[str, Any]
    late_params: dict[str, Any]


def register_partial_eval(primitive: Primitive, rule: Callable[..., Halves | None]) -> None:
    """`rule(unknown, **params)` splits an equation, or returns None to leave all of it for later."""

    def with_tracers(trace: Any, *tracers: Any, **params: Any) -> list[Any]:
        halves = rule([not tracer.pval.is_known() for tracer in tracers], **params)
        if halves is None:
            return trace.default_process_primitive(primitive, tracers, params)
        known = [tracer.pval.get_known() for tracer in arrays.pick(tracers, halves.early_in)]
        early = primitive.bind(*known, **halves.early_params)
        late = trace.default_process_primitive(primitive, tracers, halves.late_params)
        return arrays.place(early, halves.early_out, late)

    def under_checkpoint(_: Any, unknown: list[bool], is_staged: list[bool], eqn: Eqn) -> Any:
        halves = rule(unknown, **eqn.params)
        residuals = [x for x, flag in zip(eqn.invars, is_staged) if type(x) is Var and not flag]
        everything = [True] * len(eqn.outvars)
        if halves is None:
            return None, eqn, everything, everything, residuals
        invars, outvars = arrays.pick(eqn.invars, halves.early_in), arrays.pick(eqn.outvars, halves.early_out)
        early = with_params(eqn.replace(invars=invars, outvars=outvars), halves.early_params)
        late = with_params(eqn, halves.late_params)
        return early, late, [not flag for flag in halves.early_out], everything, residuals

    def with_params(eqn: Eqn, params: dict[str, Any]) -> Eqn:
        _, effects = primitive.abstract_eval(*(x.aval for x in eqn.invars), **params)
        return eqn.replace(params=params, effects=effects)

    pe.custom_partial_eval_rules[primitive] = with_tracers
    pe.partial_eval_jaxpr_custom_rules[primitive] = under_checkpoint


def register_checkify(primitive: Primitive, plain: Callable[..., Jaxpr]) -> None:
    """Under checkify, an equation is `plain(**params)`: the same function of its operands in JAX's own primitives."""

    # 0.12 passes a context before the error.
    def check(*args: Any, **params: Any) -> Any:
        jaxpr = plain(**params)
        *context, error, enabled = args[: -len(jaxpr.in_avals)]
        return checkify.checkify_jaxpr(*context, jaxpr, enabled, error, *args[-len(jaxpr.in_avals) :])

    checkify.error_checks[primitive] = check
