"""The part of a training step that its user wrote, which is what `rewrite` would see inside `grad`.

The backward pass reads nearly all that the forward one computes, so with it in view no work would look unused.
"""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jax.extend.core import Var

from statefx._compat import jax_binding, jax_core
from statefx._compat.jax_core import Eqn, Jaxpr, aval_of
from statefx._cost import work
from statefx._jaxpr import arrays, fragments, jaxprs, source, table
from statefx._jaxpr.table import Kind
from statefx._rewrite import weights


def is_backward(eqn: Eqn) -> bool:
    return jax_binding.TRANSPOSE_SCOPE in jax_binding.scopes(eqn)


def is_read_outside_grad(eqns: Collection[Eqn]) -> bool:
    """Whether some of these equations lie in a loss, and others read what it returns beside its value."""
    inside = {eqn for eqn in eqns if jax_binding.JVP_SCOPE in jax_binding.scopes(eqn)}
    made = {var for eqn in inside for var in eqn.outvars}
    return any(not made.isdisjoint(jaxprs.variables(eqn.invars)) for eqn in eqns if eqn not in inside)


def hides_mask_from_loss(jaxpr: Jaxpr, mask: Var) -> bool:
    """Whether a mask that is made outside `grad` enters the loss as floats that `rewrite` would not take for one."""
    inside = [eqn for eqn in jaxpr.eqns if jax_binding.JVP_SCOPE in jax_binding.scopes(eqn)]
    outside = [eqn for eqn in jaxpr.eqns if jax_binding.JVP_SCOPE not in jax_binding.scopes(eqn)]
    if any(mask in eqn.outvars for eqn in inside):
        return False
    derived = {mask}
    for eqn in outside:
        derived.update(() if derived.isdisjoint(jaxprs.variables(eqn.invars)) else eqn.outvars)
    entering = list(derived.intersection(var for eqn in inside for var in jaxprs.variables(eqn.invars)))
    are_floats = bool(entering) and all(arrays.is_inexact(var.aval) for var in entering)
    return are_floats and not weights.among_inputs(jax_binding.assemble(entering, inside, [], {}))


def part(jaxpr: Jaxpr, wanted: Sequence[bool]) -> Jaxpr:
    """What the `wanted` outputs need, but for the backward pass. A loss that `grad` has dropped is an output too."""
    read = {var for eqn in jaxpr.eqns for var in jaxprs.variables(eqn.invars)}
    eqns = [eqn for eqn in jaxpr.eqns if not is_backward(eqn)]
    unread = (var for eqn in eqns if jax_binding.JVP_SCOPE in jax_binding.scopes(eqn) for var in eqn.outvars)
    losses = [var for var in unread if var not in read and arrays.size(var.aval) == 1 and arrays.is_inexact(var.aval)]
    outputs = [*arrays.pick(jaxpr.jaxpr.outvars, wanted), *losses]
    consts = dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts))
    inputs = [*jaxpr.jaxpr.invars, *(var for eqn in filter(is_backward, jaxpr.eqns) for var in eqn.outvars)]
    needed = jaxprs.needed_eqns(jax_binding.assemble(inputs, eqns, outputs, consts), outputs, jaxprs.must_keep_order)
    return jax_binding.assemble(inputs, needed, outputs, consts)


def with_broadcasts(eqn: Eqn, body: Jaxpr, producers: Mapping[Any, Eqn]) -> Jaxpr:
    """The body of a scan, with the broadcasts back in it that `grad` has hoisted. They show a mask's real shape."""
    inputs, eqns = list(body.jaxpr.invars), []
    for i in range(jax_core.scan_counts(eqn)[0] if table.kind(eqn) is Kind.SCAN else 0):
        maker = next(map(producers.get, jaxprs.variables([eqn.invars[i]])), None)
        if maker is not None and table.kind(maker) is Kind.BROADCAST and aval_of(inputs[i]).dtype == bool:
            eqns.append(maker.replace(invars=[narrow := Var(maker.invars[0].aval)], outvars=[inputs[i]]))
            inputs[i] = narrow
    consts = dict(zip(body.jaxpr.constvars, body.consts))
    return jax_binding.assemble(inputs, [*eqns, *body.eqns], body.jaxpr.outvars, consts) if eqns else body


def wanted_outputs(eqn: Eqn, body: Jaxpr, read: Collection[Any]) -> list[bool]:
    """Of a body of an equation whose results the forward part reads only in part. The others are residuals."""
    kind = table.kind(eqn)
    if kind is not Kind.SCAN and kind not in table.CALLS | {Kind.SHARD_MAP, Kind.COND}:
        return [True] * len(body.out_avals)
    carried = jax_core.scan_counts(eqn)[1] if kind is Kind.SCAN else 0
    return [j < carried or var in read for j, var in enumerate(eqn.outvars)]


class GradientCosts:
    """Tells how many times its own FLOPs a line's work costs once its derivatives are counted."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._flops: dict[tuple[Any, bool], float] = collections.defaultdict(float)
        self._add(jaxpr, 1, False)

    def _add(self, jaxpr: Jaxpr, repeats: float, backward: bool) -> None:
        for eqn in fragments.spliced(jaxpr, jax_binding.only_calls).eqns:
            for body in jaxprs.children(eqn):
                self._add(body, repeats * work.repeats(eqn), backward or is_backward(eqn))
            if table.kind(eqn) in table.PRODUCTS:
                self._flops[_calls(eqn), backward or is_backward(eqn)] += repeats * work.of_eqn(eqn).flops

    def factor(self, eqn: Eqn) -> float:
        """A derivative keeps the source lines of the equation that it comes from."""
        own = self._flops.get((_calls(eqn), False))
        return 1 + self._flops.get((_calls(eqn), True), 0) / own if own else 1


def _calls(eqn: Eqn) -> tuple[str, ...]:
    return tuple(source.outside_libraries(jax_core.frames(eqn)))
