"""Turns Refs into values, so that statefx's derivative rules never meet one.

JAX (0.10 to 0.12) discharges Refs only after differentiation, so on the way it replaces each function that has a
custom rule by its plain body. Here differentiation is still to come. So those equations are sealed in a primitive
that JAX cannot open, and put back afterwards.
"""

import dataclasses
from typing import Any

from jax.extend.core import Primitive

from statefx._compat import jax_hijax
from statefx._compat.jax_core import HAS_LOCAL_REFS, Eqn, Jaxpr, discharged
from statefx._jaxpr import interpreter, jaxprs, source, table
from statefx._jaxpr.table import Kind


def without_refs(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with values in place of its Ref inputs. Their last values follow its outputs."""
    return _unsealed(discharged(interpreter.edit(jaxpr, _seal), inputs=True))


def without_local_refs(jaxpr: Jaxpr) -> Jaxpr:
    """The same function, with the Refs that live and die in it turned into values."""
    if HAS_LOCAL_REFS not in jaxpr.effects:
        return jaxpr
    return _unsealed(discharged(interpreter.edit(jaxpr, _seal), inputs=False))


@dataclasses.dataclass(frozen=True, eq=False)
class _Sealed:
    eqn: Eqn


def _seal(eqn: Eqn) -> list[Eqn]:
    takes_ref = len(jaxprs.changed_by(eqn)) > len(eqn.outvars)
    if takes_ref and table.kind(eqn) in table.CUSTOM_RULES:
        raise ValueError(
            f"The function with a custom derivative rule at {source.of(eqn, 'a line of a branch or a body')} takes a "
            "Ref, and statefx would lose its rule. Read the Ref before the call and write it afterwards."
        )
    # JAX would expand a hijax primitive, such as a checkpoint under `jax_remat3`, and lose its rules too.
    may_hide_rule = (table.kind(eqn) is Kind.UNKNOWN or jax_hijax.replaced(eqn)) and HAS_LOCAL_REFS not in eqn.effects
    if takes_ref or not (table.kind(eqn) in table.CUSTOM_RULES or may_hide_rule):
        return [eqn]
    eqn = interpreter.with_bodies(eqn, lambda body: without_local_refs(_unsealed(body)))
    eqn = eqn.replace(effects=eqn.effects - {HAS_LOCAL_REFS})
    return [eqn.replace(primitive=_sealed_p, params={"sealed": _Sealed(eqn)})]


def _unsealed(jaxpr: Jaxpr) -> Jaxpr:
    def unseal(eqn: Eqn) -> list[Eqn]:
        if eqn.primitive is not _sealed_p:
            return [eqn]
        return [eqn.params["sealed"].eqn.replace(invars=eqn.invars, outvars=eqn.outvars)]

    return interpreter.edit(jaxpr, unseal)


def _types_and_effects(*_: Any, sealed: _Sealed) -> tuple[list[Any], Any]:
    return [var.aval for var in sealed.eqn.outvars], sealed.eqn.effects


_sealed_p = Primitive("statefx_sealed")
_sealed_p.multiple_results = True
_sealed_p.def_effectful_abstract_eval(_types_and_effects)
