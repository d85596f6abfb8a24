"""Opens `jit` calls, so that a select and the work that feeds it lie in one list of equations."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import Literal, Var

from statefx._compat import jax_binding
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import jaxprs, source


def spliced(jaxpr: Jaxpr, should_open: Callable[[Eqn], bool]) -> Jaxpr:
    """The jaxpr with each call that `should_open`, nested ones too, replaced by its body.

    Unlike `fragments.inlined` it does not trace, so equations that `rewrite` leaves alone stay exactly as they were.
    """
    eqns: list[Eqn] = []
    consts: dict[Var, Any] = {}

    def splice(body: Jaxpr, args: Sequence[Any], call: Eqn | None) -> list[Any]:
        # One body may be called many times, so each call gets variables of its own.
        renamed = dict(zip(body.jaxpr.invars, args))
        renamed.update((var, var) for var in body.jaxpr.constvars)
        consts.update(zip(body.jaxpr.constvars, body.consts))

        def rename(atoms: Sequence[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else renamed[atom] for atom in atoms]

        # The line of `jnp.where` is the line that calls it. A user's own jitted function has better ones.
        own_lines = call is not None and bool(body.eqns) and bool(source.of(body.eqns[-1], default=""))
        for eqn in body.eqns:
            place = eqn.source_info if call is None else jax_binding.place_in_call(eqn, call, own_lines)
            if should_open(eqn):
                results = splice(jaxprs.children(eqn)[0], rename(eqn.invars), eqn.replace(source_info=place))
            else:
                results = [Var(var.aval) for var in eqn.outvars]
                eqns.append(eqn.replace(invars=rename(eqn.invars), outvars=results, source_info=place))
            renamed.update(zip(eqn.outvars, results))
        return rename(body.jaxpr.outvars)

    outvars = splice(jaxpr, jaxpr.jaxpr.invars, None)
    return jax_binding.assemble(jaxpr.jaxpr.invars, eqns, outvars, consts)
