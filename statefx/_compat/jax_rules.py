"""JAX's private tables of rules for a primitive."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import checkify
from jax._src.interpreters import ad as private_ad
from jax._src.interpreters import partial_eval as private_pe
from jax._src.interpreters import remat
from jax._src.state import discharge
from jax.experimental.checkify import Error
from jax.experimental.key_reuse import _core as key_reuse
from jax.extend import core
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn, Jaxpr, caller_effects, is_ref_effect
from statefx._compat.jax_transforms import HAS_STRUCTURED_RESIDUALS

_cond_p = core.primitives.cond_p


def register_dce(primitive: Primitive, rule: Callable[[list[bool], Eqn], Any]) -> None:
    # 0.12 passes the live inputs between these two arguments.
    pe.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def _as_cond(rule: Callable[..., Any]) -> Callable[..., Any]:
    def borrowed(*args: Any, branches: Sequence[Jaxpr], **_: Any) -> Any:
        at = len(args) - len(branches[0].in_avals) - 1
        index = jax.lax.convert_element_type(args[at], np.int32)
        return rule(*args[:at], index, *args[at + 1 :], branches=branches)

    return borrowed


def borrow_cond_rules(primitive: Primitive) -> None:
    """Lends `lax.cond`'s rules for Refs and the key reuse checker to a primitive with `branches`."""

    rules = getattr(discharge, "_partial_discharge_rules", discharge._discharge_rules)
    rules[primitive] = _as_cond(rules[_cond_p])
    key_reuse.key_reuse_signatures[primitive] = key_reuse.key_reuse_signatures[_cond_p]


def register_hijax(primitive: Any, param: str) -> None:
    """JAX expands its "hijax" primitives before lowering, and looks in the jaxprs of `param` only if told to."""

    def to_lojax(*args: Any, **params: Any) -> Any:
        return primitive.bind(*args, **params | {param: jax.tree.map(private_pe.lower_jaxpr2, params[param])})

    primitive.is_high = lambda *_, **params: any(body.jaxpr.is_high for body in jax.tree.leaves(params[param]))
    primitive.to_lojax = to_lojax


def register_checkify(primitive: Primitive, plain: Callable[..., list[Any]]) -> None:
    """Under checkify, an equation is `plain(*args, **params)`: the same function in JAX's own primitives."""

    # 0.12 passes a context before the error.
    def check(*args: Any, **params: Any) -> Any:
        count = next(i for i, x in enumerate(args) if isinstance(x, Error))
        *context, error, enabled = args[: count + 2]
        operands = args[count + 2 :]
        jaxpr = jax_core.trace(functools.partial(plain, **params), list(map(jax.typeof, operands)))
        return checkify.checkify_jaxpr(*context, jaxpr, enabled, error, *operands)

    checkify.error_checks[primitive] = check


def register_derivatives(primitive: Primitive, jvp: Callable[..., Any], linearize: Callable[..., Any]) -> None:
    """Registers a conditional's own rules. One that uses a Ref from outside is differentiated as a `lax.cond`."""

    def has_refs(params: dict[str, Any]) -> bool:
        return any(map(is_ref_effect, caller_effects(params["branches"])))

    def jvp_rule(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        if not has_refs(params):
            return jvp(primals, tangents, **params)
        primals = [jax.lax.convert_element_type(primals[0], np.int32), *primals[1:]]
        return ad.primitive_jvps[_cond_p](primals, tangents, branches=params["branches"])

    def linearize_rule(*args: Any, **params: Any) -> Any:
        if has_refs(params):
            return _as_cond(private_ad.primitive_linearizations[_cond_p])(*args, **params)
        outs, has_tangent, residuals, linear = linearize(*args, **params)
        if HAS_STRUCTURED_RESIDUALS:
            return outs, has_tangent, residuals, None, lambda residuals, _, *tangents: linear(residuals, *tangents)
        return outs, has_tangent, residuals, linear

    ad.primitive_jvps[primitive] = jvp_rule
    private_ad.primitive_linearizations[primitive] = linearize_rule


def register_reverse_linearization(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(has_tangent, *primals, **params)` gives outputs, their `has_tangent`, residuals and a linear function.

    It is used where JAX promises to transpose that function. `jax.linearize` goes through the JVP rule.
    """

    def linearize(is_vjp: bool, has_tangent: Sequence[bool], *primals: Any, **params: Any) -> Any:
        if not is_vjp:
            return private_ad.fallback_linearize_rule(primitive, is_vjp, has_tangent, *primals, **params)
        outs, moved, residuals, linear = rule(has_tangent, *primals, **params)
        if HAS_STRUCTURED_RESIDUALS:
            return outs, moved, residuals, None, lambda own, _, *tangents: linear(own, *tangents)
        return outs, moved, residuals, linear

    private_ad.primitive_linearizations[primitive] = linearize


def register_staging(
    primitive: core.Primitive,
    partial_eval: Callable[..., Any],
    by_policy: Callable[..., Any],
    rematerialize: Callable[..., Any],
) -> None:
    def partial_eval_rule(trace: Any, *tracers: Any, **params: Any) -> Any:
        known = [tracer.pval.get_known() if tracer.is_known() else None for tracer in tracers]
        stage = lambda args, params: trace.default_process_primitive(primitive, args, params)
        return partial_eval(known, tracers, stage, **params)

    def remat_rule(context: Any, *args: Any, **params: Any) -> Any:
        if HAS_STRUCTURED_RESIDUALS:
            unzip = lambda jaxpr: remat.remat_jaxpr(jaxpr, context.policy, context.custom_vjp_rules, False)[:2]
            return rematerialize(unzip, *args, **params)
        old_remat_jaxpr: Any = remat.remat_jaxpr
        outs, saved, recompute = rematerialize(lambda jaxpr: old_remat_jaxpr(jaxpr, context)[:2], *args, **params)
        return outs, lambda *args: recompute(saved, *args)

    pe.custom_partial_eval_rules[primitive] = partial_eval_rule
    pe.partial_eval_jaxpr_custom_rules[primitive] = by_policy
    remat.rules[primitive] = remat_rule


def new_eqn(old: Eqn, args: Sequence[Any], results: Sequence[Any], params: dict[str, Any], effects: set[Any]) -> Eqn:
    """Unlike `old.replace`, this turns effects that number an operand into ones that name it."""
    return core.new_jaxpr_eqn(list(args), list(results), old.primitive, params, effects, old.source_info, old.ctx)


_SPARSE_RULES: dict[Any, Callable[..., Any]] = {}  # Those not yet handed to JAX.


def register_sparse(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(sparsified, *args, **params)` gets and gives sparse arrays. `sparsified(jaxpr)` is a function of those."""
    _SPARSE_RULES[primitive] = rule


def offer_sparse_rules() -> None:
    """Hands the rules to `jax.experimental.sparse` once the program has loaded it: importing it is slow."""
    if (transform := sys.modules.get("jax.experimental.sparse.transform")) is None:
        return

    def on_values(rule: Callable[..., Any], env: Any, *values: Any, **params: Any) -> Any:
        sparsified = lambda jaxpr: transform.sparsify(core.jaxpr_as_fun(jaxpr))
        return transform.arrays_to_spvalues(env, rule(sparsified, *transform.spvalues_to_arrays(env, values), **params))

    while _SPARSE_RULES:
        primitive, rule = _SPARSE_RULES.popitem()
        transform.sparse_rules_bcoo[primitive] = transform.sparse_rules_bcsr[primitive] = functools.partial(
            on_values, rule
        )
