"""Gives each lane of an Equinox loop, such as a Diffrax solve, its own end again.

`equinox.internal.while_loop` keeps the lanes of a `vmap` together by hand:

    while nonbatchable(unvmap_any(going(x))):
        x = select_if_vmap(going(x), step(x), x)

So no lane ever leaves the loop early. On one lane the three primitives return their first value, and
without them this is `while going(x): x = step(x)`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jax import lax
from jax.extend.core import Literal

from statefx._compat import jax_core
from statefx._compat.jax_core import Atom, Eqn, Jaxpr
from statefx._jaxpr import arrays, jaxprs, table


def with_own_ends(loop: Eqn) -> Eqn:
    """A `while` equation without what ties its lanes together. Itself if it is not Equinox's."""
    test, body = loop.params["cond_jaxpr"], loop.params["body_jaxpr"]
    flag = jaxprs.variables(test.jaxpr.outvars)
    last = jaxprs.producers(test).get(flag[0]) if flag else None
    if last is None or last.primitive.name != table.EQUINOX_SAME_IN_ALL_LANES:
        return loop
    if not last.params.get("allow_constant_across_batch"):  # Only its loops pass this.
        return loop
    # The loops of its reverse mode number their checkpoints by a count of trips that all lanes share, and say so.
    if any(eqn.primitive.name == table.EQUINOX_SAME_IN_ALL_LANES for eqn in body.eqns):
        return loop
    if lanes_tied(test) > 1:  # A `vmap` inside the function has batched it already.
        return loop
    test = _bypassing(test, {table.EQUINOX_ANY_LANE: 0, table.EQUINOX_SAME_IN_ALL_LANES: 0})
    body = _bypassing(body, {table.EQUINOX_MASK_LANES: 1})
    return loop.replace(params=loop.params | {"cond_jaxpr": test, "body_jaxpr": body})


def lanes_tied(test: Jaxpr) -> int:
    """The number of lanes that the test of a loop under `vmap` reduces to one answer."""
    reductions = (eqn for eqn in test.eqns if eqn.primitive.name == table.EQUINOX_ANY_LANE)
    return max((arrays.size(jax_core.aval_of(eqn.invars[0])) for eqn in reductions), default=1)


def is_mask(eqn: Eqn) -> bool:
    return eqn.primitive.name in (table.EQUINOX_MASK_LANES, table.EQUINOX_MASKED_WRITE)


def plain_mask(eqn: Eqn, values: Sequence[Any]) -> list[Any]:
    """Computes an equation that `is_mask` with JAX's own primitives.

    Equinox ignores a mask that is not batched, so it would be lost on a lane that statefx runs alone. This also
    shows a write to a buffer for what it is, which keeps it in place.
    """
    if eqn.primitive.name == table.EQUINOX_MASK_LANES:
        return [lax.select(*values)]
    return eqn.primitive.impl(*values, **eqn.params | {"makes_false_steps": True})


def _bypassing(jaxpr: Jaxpr, operand_of: Mapping[str, int]) -> Jaxpr:
    """The jaxpr without these primitives. In place of the result of each stands one of its operands."""
    replaced: dict[Atom, Atom] = {}

    def renamed(atoms: Sequence[Atom]) -> list[Atom]:
        return [atom if isinstance(atom, Literal) else replaced.get(atom, atom) for atom in atoms]

    eqns = []
    for eqn in jaxpr.eqns:
        operands, position = renamed(eqn.invars), operand_of.get(eqn.primitive.name)
        if (
            position is not None
            and jax_core.aval_of(operands[position]).shape == jax_core.aval_of(eqn.outvars[0]).shape
        ):
            replaced[eqn.outvars[0]] = operands[position]
        else:
            eqns.append(eqn.replace(invars=operands))
    return jax_core.with_body(jaxpr, eqns=eqns, outvars=renamed(jaxpr.jaxpr.outvars))
