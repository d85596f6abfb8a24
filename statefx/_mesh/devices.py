"""The mesh axes along which a value may differ between the devices of a `shard_map` or a `pmap`.

With `check_vma=True` a value's type lists them. Under `pmap` and `check_vma=False` it does not, so a value is taken to
differ along every manual axis unless the equations that made it prove otherwise:

    going = lax.pmax(error, "d") > 1e-3      the same along "d"
    going = trips < 10                       the same, if `trips` counts up from a constant
    going = error > 1e-3                     may differ
"""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from statefx._compat import jax_core, jax_tracers
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import dataflow, fixed_points, jaxprs, table
from statefx._jaxpr.table import Kind

MeshAxes = frozenset[Hashable]


def untracked_axes() -> MeshAxes:
    """The manual axes along which types do not tell whether devices differ."""
    return frozenset(() if jax_core.checks_varying() else jax.sharding.get_abstract_mesh().manual_axes)


def may_be_left_out() -> bool:
    """Whether only some devices might reach this code, since it lies in JAX's own control flow on a manual mesh."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes) and jax_core.is_tracing_lax_control_flow()


def differing_axes(x: Any) -> MeshAxes:
    """The axes along which `x` may differ."""
    return jax_core.varying(jax.typeof(x)) | {axis for axis in untracked_axes() if _value_may_differ(x, axis)}


def differing_trips(body: Jaxpr, going: Any, operands: Sequence[Any]) -> MeshAxes:
    """The axes along which `while going: going, *carry = body(*consts, *carry)` may make different numbers of trips."""

    def flag_may_differ(axis: Hashable) -> bool:
        inputs = [_value_may_differ(x, axis) for x in operands]
        first_carry = len(inputs) - (len(body.out_avals) - 1)

        def trip(carry: list[bool]) -> tuple[list[bool], bool]:
            flag, *after = _MayDiffer(axis).outputs(body, [*inputs[:first_carry], *carry])
            return after, flag

        return fixed_points.over_trips(inputs[first_carry:], trip)[1]

    return differing_axes(going) | jax_core.varying(body.out_avals[0]) | set(filter(flag_may_differ, untracked_axes()))


def _value_may_differ(x: Any, axis: Hashable) -> bool:
    """Searches back from `x`, nearest first, for an input of the trace or another source of differences."""
    waiting, seen = collections.deque([x]), set()
    while waiting:
        origin = jax_tracers.origin(waiting.popleft())
        if origin is jax_tracers.UNKNOWN:
            return True
        if origin is jax_tracers.CONSTANT or id(origin) in seen:
            continue
        seen.add(id(origin))
        operands = origin.invars
        if any(_MayDiffer(axis).transfer(origin, [False] * len(operands))):
            return True
        if any(_MayDiffer(axis).transfer(origin, [True] * len(operands))):
            waiting += operands
    return False


class _MayDiffer(dataflow.Analysis[bool]):
    """Whether a value may differ between the devices along an axis."""

    nothing = False

    def __init__(self, axis: Hashable) -> None:
        self.axis = axis

    def transfer(self, eqn: Eqn, operands: list[bool]) -> list[bool]:
        if table.kind(eqn) is Kind.CALL:
            return self.outputs(jaxprs.children(eqn)[0], operands)
        if _agrees(eqn, self.axis):
            return [False] * len(eqn.outvars)
        makes_differences = any(_is_source(each, self.axis) for each in jaxprs.with_inner(eqn))
        return [any(operands) or makes_differences] * len(eqn.outvars)


def _agrees(eqn: Eqn, axis: Hashable) -> bool:
    """Whether all devices along the axis get one result, whatever each of them gives."""
    is_over_all = axis in jax_core.own_axes(eqn) and eqn.params.get("axis_index_groups") is None
    return is_over_all and table.kind(eqn) in (Kind.ALL_DEVICES, Kind.SUM_DEVICES)


def _is_source(eqn: Eqn, axis: Hashable) -> bool:
    """Whether devices may get different results from equal operands, as from `axis_index` or a callback."""
    if axis in jax_core.own_axes(eqn):
        return not _agrees(eqn, axis)
    return not table.of(eqn).repeatable and table.kind(eqn) not in table.LOOPS and bool(eqn.outvars)
