"""Takes the effects out of code that runs a second time, for a gradient."""

from statefx._compat import jax_core
from statefx._compat.jax_core import Jaxpr
from statefx._jaxpr import analysis, interpreter, jaxprs


def quiet(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr without its prints, checks and other effects that give no result, at any depth."""
    if not analysis.has_effects(jaxpr):
        return jaxpr
    eqns = []
    for eqn in jaxpr.eqns:
        if not any(map(is_outward, eqn.effects)):
            eqns.append(eqn)
        elif jaxprs.children(eqn):
            inner = interpreter.with_bodies(eqn, quiet)
            left = {effect for child in jaxprs.children(inner) for effect in child.effects}
            eqns.append(inner.replace(effects={e for e in eqn.effects if e in left or not is_outward(e)}))
        elif eqn.outvars:
            eqns.append(eqn)
    left = {effect for eqn in eqns for effect in eqn.effects}
    return jax_core.with_body(jaxpr, eqns=eqns, effects={e for e in jaxpr.effects if e in left or not is_outward(e)})


def is_outward(effect: object) -> bool:
    """A Ref in a body is the body's own, and only a way to compute."""
    return jax_core.is_observable(effect) and not jax_core.is_ref_effect(effect)
