"""Gives each lane of an Equinox loop, such as a Diffrax solve, its own end again.

`equinox.internal.while_loop` keeps the lanes of a `vmap` together by hand:

    while nonbatchable(unvmap_any(going(x))):
        x = select_if_vmap(going(x), step(x), x)

So no lane ever leaves the loop early. On one lane the three primitives return their first value, and
without them this is `while going(x): x = step(x)`.
"""

from jax import lax

from statefx._jaxpr import arrays, compat, jaxprs, table
from statefx._jaxpr.compat import Eqn, Jaxpr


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
    return loop.replace(params=loop.params | {"cond_jaxpr": _own_test(test), "body_jaxpr": _unmasked(body)})


def lanes_tied(test: Jaxpr) -> int:
    """The number of lanes that the test of a loop under `vmap` reduces to one answer."""
    reductions = (eqn for eqn in test.eqns if eqn.primitive.name == table.EQUINOX_ANY_LANE)
    return max((arrays.size(compat.aval_of(eqn.invars[0])) for eqn in reductions), default=1)


def _own_test(test: Jaxpr) -> Jaxpr:
    def for_one_lane(eqn: Eqn) -> Eqn:
        ties = eqn.primitive.name in (table.EQUINOX_ANY_LANE, table.EQUINOX_SAME_IN_ALL_LANES)
        return _copying(eqn, 0) if ties and not compat.aval_of(eqn.invars[0]).shape else eqn

    return compat.with_body(test, eqns=list(map(for_one_lane, test.eqns)))


def _unmasked(body: Jaxpr) -> Jaxpr:
    eqns = [_copying(eqn, 1) if eqn.primitive.name == table.EQUINOX_MASK_LANES else eqn for eqn in body.eqns]
    return compat.with_body(body, eqns=eqns)


def _copying(eqn: Eqn, position: int) -> Eqn:
    return eqn.replace(primitive=lax.copy_p, invars=[eqn.invars[position]], params={})
