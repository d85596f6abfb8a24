"""JAX's private tables of rules for a primitive."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import checkify
from jax._src.interpreters import ad
from jax._src.interpreters import partial_eval as pe
from jax._src.state import discharge
from jax.experimental.key_reuse import _core as key_reuse
from jax.extend import core

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn, Jaxpr, caller_effects, is_ref_effect
from statefx._compat.jax_transforms import HAS_STRUCTURED_RESIDUALS
from statefx._jaxpr import jaxprs

_cond_p = core.primitives.cond_p


def register_dce(primitive: Any, rule: Callable[[list[bool], Eqn], Any]) -> None:
    # 0.12 passes the live inputs between these two arguments.
    pe.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def _as_cond(rule: Callable[..., Any]) -> Callable[..., Any]:
    def borrowed(*args: Any, branches: Sequence[Jaxpr], **_: Any) -> Any:
        at = len(args) - len(branches[0].in_avals) - 1
        index = jax.lax.convert_element_type(args[at], np.int32)
        return rule(*args[:at], index, *args[at + 1 :], branches=branches)

    return borrowed


def borrow_cond_rules(primitive: Any) -> None:
    """Lends `lax.cond`'s rules for Refs and the key reuse checker to a primitive with `branches`."""

    rules = getattr(discharge, "_partial_discharge_rules", discharge._discharge_rules)
    rules[primitive] = _as_cond(rules[_cond_p])
    key_reuse.key_reuse_signatures[primitive] = key_reuse.key_reuse_signatures[_cond_p]

    def to_lojax(*args: Any, branches: Sequence[Jaxpr], **params: Any) -> Any:
        return primitive.bind(*args, branches=tuple(map(pe.lower_jaxpr2, branches)), **params)

    # JAX expands its "hijax" primitives before lowering, and looks for them only where it is told to.
    primitive.is_high = lambda *_, branches, **__: any(branch.jaxpr.is_high for branch in branches)
    primitive.to_lojax = to_lojax


def register_checkify(primitive: Any, plain: Callable[..., list[Any]]) -> None:
    """Under checkify, an equation is `plain(*args, **params)`: the same function in JAX's own primitives."""

    # 0.12 passes a context before the error.
    def check(*args: Any, **params: Any) -> Any:
        count = next(i for i, x in enumerate(args) if isinstance(x, checkify.Error))
        *context, error, enabled = args[: count + 2]
        operands = args[count + 2 :]
        jaxpr = jax_core.trace(functools.partial(plain, **params), list(map(jax.typeof, operands)))
        return checkify.checkify_jaxpr(*context, jaxpr, enabled, error, *operands)

    checkify.error_checks[primitive] = check


def register_derivatives(primitive: Any, jvp: Callable[..., Any], linearize: Callable[..., Any]) -> None:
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
            return _as_cond(ad.primitive_linearizations[_cond_p])(*args, **params)
        outs, has_tangent, residuals, linear = linearize(*args, **params)
        if HAS_STRUCTURED_RESIDUALS:
            return outs, has_tangent, residuals, None, lambda residuals, _, *tangents: linear(residuals, *tangents)
        return outs, has_tangent, residuals, linear

    ad.primitive_jvps[primitive] = jvp_rule
    ad.primitive_linearizations[primitive] = linearize_rule


def new_eqn(old: Eqn, args: Sequence[Any], results: Sequence[Any], params: dict[str, Any], effects: set[Any]) -> Eqn:
    """Unlike `old.replace`, this turns effects that number an operand into ones that name it."""
    return core.new_jaxpr_eqn(list(args), list(results), old.primitive, params, effects, old.source_info, old.ctx)


def register_sparse(primitive: Any, rule: Callable[..., Any]) -> None:
    """Gives `jax.experimental.sparse.sparsify` a rule, if the program has loaded it: importing it is slow.

    `rule(sparsified, *args, **params)` gets and returns sparse arrays, and `sparsified(jaxpr)` is a function of those.
    """
    transform = sys.modules.get("jax.experimental.sparse.transform")
    if transform is None or primitive in transform.sparse_rules_bcoo:
        return

    def on_values(env: Any, *values: Any, **params: Any) -> Any:
        sparsified = lambda jaxpr: transform.sparsify(functools.partial(jaxprs.run, jaxpr))
        outs = rule(sparsified, *transform.spvalues_to_arrays(env, values), **params)
        return transform.arrays_to_spvalues(env, outs)

    transform.sparse_rules_bcoo[primitive] = transform.sparse_rules_bcsr[primitive] = on_values
