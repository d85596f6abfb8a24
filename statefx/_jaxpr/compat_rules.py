"""JAX's private tables of rules for a primitive."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import checkify
from jax._src.interpreters import ad
from jax._src.interpreters import partial_eval as pe
from jax._src.state import discharge
from jax.extend import core

from statefx._jaxpr.compat import Eqn, Jaxpr, caller_effects, is_ref_effect

_cond_p = core.primitives.cond_p


def register_dce(primitive: Any, rule: Callable[[list[bool], Eqn], Any]) -> None:
    # 0.12 passes the live inputs between these two arguments.
    pe.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def borrow_cond_rules(primitive: Any) -> None:
    """Lends `lax.cond`'s rules for Refs and checkify to a primitive with `branches` and `lanes`."""

    def as_cond(rule: Callable[..., Any]) -> Callable[..., Any]:
        def borrowed(*args: Any, branches: Sequence[Jaxpr], **_: Any) -> Any:
            at = len(args) - len(branches[0].in_avals) - 1
            index = jax.lax.convert_element_type(args[at], np.int32)
            return rule(*args[:at], index, *args[at + 1 :], branches=branches)

        return borrowed

    def check(*args: Any, **params: Any) -> Any:
        if params["lanes"]:
            return checkify.default_checkify_rule(primitive, *args, **params)
        return as_cond(checkify.error_checks[_cond_p])(*args, **params)

    def has_refs(params: dict[str, Any]) -> bool:
        return any(map(is_ref_effect, caller_effects(params["branches"])))

    def linearize(*args: Any, **params: Any) -> Any:
        if has_refs(params):
            return as_cond(ad.primitive_linearizations[_cond_p])(*args, **params)
        return ad.fallback_linearize_rule(primitive, *args, **params)

    own_jvp = ad.primitive_jvps[primitive]

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        if has_refs(params):
            primals = [jax.lax.convert_element_type(primals[0], np.int32), *primals[1:]]
            return ad.primitive_jvps[_cond_p](primals, tangents, branches=params["branches"])
        return own_jvp(primals, tangents, **params)

    rules = getattr(discharge, "_partial_discharge_rules", discharge._discharge_rules)
    rules[primitive] = as_cond(rules[_cond_p])
    checkify.error_checks[primitive] = check
    ad.primitive_linearizations[primitive] = linearize
    ad.primitive_jvps[primitive] = jvp
