"""Decides whether an equation, or all of a jaxpr, is row-wise, and gives its code for one lane."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from statefx._compat import jax_core, jax_hijax
from statefx._compat.jax_core import Aval, Eqn, Jaxpr, aval_of
from statefx._jaxpr import analysis, arrays, fragments, interpreter, jaxprs, table
from statefx._jaxpr.interpreter import Values
from statefx._jaxpr.table import Kind
from statefx._rows import derivatives, layouts, nests, parts, shards, steps
from statefx._rows.constants import Constants
from statefx._rows.layouts import SUM, WHOLE, Layout, Need, Place
from statefx._rows.nests import STEERING, Nest, Port
from statefx._rows.parts import Code, Rows
from statefx._rows.steps import Layouts, Setting, Step


class Analysis:
    """For lanes of one shape. What it learns of a jaxpr holds for every equation that shares it.

    Args:
        lanes: The size of each axis. None is 1.
        differs_along: The manual mesh axes along which devices may run different lanes.
        proves_rules: False inside a derivative rule, which may call its own function and so never end. The rules
            that it calls are looked at only if a higher derivative needs them.
    """

    def __init__(self, lanes: Sequence[int], differs_along: frozenset[Hashable], proves_rules: bool = True) -> None:
        self.lanes, self.differs_along, self.proves_rules = tuple(lanes), differs_along, proves_rules
        self.shared: Layout = (None,) * len(lanes)
        self._flat: dict[Jaxpr, Jaxpr] = {}
        self._codes: dict[Hashable, Code | None] = {}

    def flat(self, jaxpr: Jaxpr) -> Jaxpr:
        """The jaxpr with its calls of jitted functions opened."""
        if jaxpr not in self._flat:
            self._flat[jaxpr] = fragments.spliced(jaxpr, lambda eqn: table.kind(eqn) is Kind.CALL)
        return self._flat[jaxpr]

    def setting(self, jaxpr: Jaxpr, args: Sequence[Any] = ()) -> Setting:
        return Setting(self.lanes, self.differs_along, Constants(jaxpr, args))

    def step(self, setting: Setting, eqn: Eqn, outs: Layouts) -> Step | None:
        """None if the equation is not row-wise for results of these layouts, or would gain nothing by it."""
        if (nest := nests.of(eqn)) is None:
            step = steps.of_primitive(eqn, outs, setting)
            return (
                None if step is None or _fetches_much(eqn, step, setting) or _rounds_terms(eqn, step, setting) else step
            )
        if any(layout is not None and SUM in layout for layout in outs) or not is_pure(eqn):
            return None
        if table.kind(eqn) is Kind.SHARD_MAP:
            with shards.inside(eqn):
                step = self._nested(eqn, nest, outs)
            return step if step and shards.keeps_lanes_whole(eqn, step) else None
        if table.kind(eqn) in table.CUSTOM_RULES:
            code = self.code(nest.bodies[0].jaxpr, outs)
            return code and derivatives.with_rule(eqn, code, self._for_rules, self.proves_rules)
        return self._nested(eqn, nest, outs)

    def code(self, jaxpr: Jaxpr, outs: Layouts, cotangents: Sequence[bool] = ()) -> Code | None:
        """None unless all that the outputs need is row-wise. A backward rule flags its inputs that are `cotangents`."""
        key = jaxpr, tuple(outs)
        if key not in self._codes:
            flat = self.flat(jaxpr)
            linear = analysis.dependents(flat, cotangents) if cotangents else ()
            setting = self.setting(flat)._replace(cotangents=linear)
            outputs = [Rows(atom, layout) for atom, layout in zip(flat.jaxpr.outvars, outs) if layout is not None]
            part = parts.giving(outputs, flat.eqns, functools.partial(self.step, setting))
            self._codes[key] = parts.as_code(flat, part, outs)
        return self._codes[key]

    @functools.cached_property
    def _for_rules(self) -> "Analysis":
        return Analysis(self.lanes, self.differs_along, proves_rules=False)

    def _nested(self, eqn: Eqn, nest: Nest, outs: Layouts) -> Step | None:
        levels = _Levels.of(eqn, nest, outs)
        if levels is None:
            return None
        needs = self._steering(eqn, nest, outs)
        for end, layout in zip(nest.results, outs):
            inner = None if layout is None else layouts.without_dims(layout, end.outer_dims)
            needs[end.port] = layouts.joined(needs.get(end.port), inner)

        codes: dict[Jaxpr, Any] = {}

        def inputs_for(body: Jaxpr, wanted: list[Need]) -> Sequence[Need]:
            codes[body] = code = None if WHOLE in wanted else self.code(body, cast(Layouts, wanted))
            return [WHOLE] * len(body.in_avals) if code is None else code.ins

        settled: dict[Port, Any] = nest.settled(needs, inputs_for)
        if None in codes.values() or WHOLE in settled.values():
            return None
        ins = [levels.layout(i, end, settled.get(end.port)) for i, end in enumerate(nest.operands)]
        return Step(ins, outs, functools.partial(_run_nested, eqn, nest, levels, settled, codes))

    def _steering(self, eqn: Eqn, nest: Nest, outs: Layouts) -> dict[Port, Need]:
        """All lanes take one path, but for a `while` that a `vmap` has given a test for each row of its carry."""
        if not interpreter.is_batched_loop(eqn):
            return {STEERING: self.shared}
        rank, first = eqn.params["cond_jaxpr"].out_avals[0].ndim, next(each for each in outs if each is not None)
        tested = tuple(entry if isinstance(entry, Place) and entry.dim < rank else None for entry in first)
        return dict.fromkeys([STEERING, *(end.port for end in nest.results)], tested)


def is_pure(eqn: Eqn) -> bool:
    """Whether the world cannot tell on which lanes an equation that holds jaxprs has run."""
    has_refs = not all(isinstance(atom.aval, jax.core.ShapedArray) for atom in eqn.invars)
    return not has_refs and not any(map(analysis.calls_out, jaxprs.children(eqn)))


def _fetches_much(eqn: Eqn, step: Step, setting: Setting) -> bool:
    """Whether each lane would fetch a large operand that only some lanes share, such as its sequence's keys.

    An equation that is pinned to the lanes has no choice, unless each lane would also have to compute that operand.
    """
    own = [
        (atom, len(layouts.places(layout)), arrays.size(layouts.lane_aval(aval_of(atom), layout)))
        for atom, layout in zip([*eqn.invars, *eqn.outvars], [*step.ins, *step.outs])
        if layout is not None and not layouts.is_shared(layout)
    ]
    most = max((axes for _, axes, _ in own), default=0)
    others = max((size for _, axes, size in own if axes in (0, most)), default=0)
    large = [atom for atom, axes, size in own if 0 < axes < most and size > others]
    return any(var in setting.pinned for var in jaxprs.variables(large)) if setting.pins(eqn) else bool(large)


def _rounds_terms(eqn: Eqn, step: Step, setting: Setting) -> bool:
    """Whether each lane would round its term of a shared gradient to 8 bits, where the plain form rounds their sum."""
    is_shared = any(layout is not None and not layouts.is_full(layout) for layout in step.outs)
    return is_shared and derivatives.is_narrow_cast(eqn) and not setting.pins(eqn)


class _Levels(NamedTuple):
    """The axes of the lanes that lie along the levels of an operation of statefx's, and so outside its bodies.

    With a mask `[B, T]` around an inner mask `[B]`, the first axis is the inner one's level, and the second lies in
    its branches. For one lane of the outer mask, that level has size 1.
    """

    eqn: Eqn
    found: dict[int, Place]  # By axis. Its `dim` counts the levels.

    @classmethod
    def of(cls, eqn: Eqn, nest: Nest, outs: Layouts) -> "_Levels | None":
        """None if the results disagree, or have lanes along another outer dimension, such as that of a scan."""
        each = [
            {
                axis: entry._replace(dim=end.outer_dims.index(entry.dim))
                for axis, entry in enumerate(layout)
                if isinstance(entry, Place) and entry.dim in end.outer_dims
            }
            for end, layout in zip(nest.results, outs)
            if layout is not None
        ]
        is_possible = all(found == each[0] for found in each) and (not each[0] or eqn.params.get("lanes"))
        return cls(eqn, each[0]) if is_possible else None

    def layout(self, operand: int, end: nests.End, inner: Layout | None) -> Layout | None:
        if inner is None:
            return None
        entries = list(layouts.with_dims(inner, end.outer_dims))
        for axis, place in self.found.items():
            dim = self._dims(operand)[place.dim]
            entries[axis] = None if dim is None else place._replace(dim=dim)
        return tuple(entries)

    def _dims(self, operand: int) -> Sequence[int | None]:
        levels = self.eqn.params["lanes"]
        return nests.level_dims([level.in_axes[operand - 1] if operand else 0 for level in levels])

    def params(self) -> dict[str, Any]:
        """The equation's, with the levels of one lane."""
        levels = list(self.eqn.params.get("lanes", ()))
        for place in self.found.values():
            level = levels[place.dim]
            levels[place.dim] = level._replace(size=level.size // place.extent, mesh_axis=None, mesh=None)
        return self.eqn.params | ({"lanes": tuple(levels)} if levels else {})

    def unread(self, operand: int, end: nests.End, shared: Layout) -> jax.Array:
        aval = aval_of(self.eqn.invars[operand])
        return steps.placeholder(layouts.lane_aval(aval, self.layout(operand, end, shared) or ()), end.outer_dims)


def _run_nested(
    eqn: Eqn, nest: Nest, levels: _Levels, needs: dict[Port, Layout | None], codes: dict[Jaxpr, Code], values: Values
) -> Values:
    """Binds the equation with bodies for one lane."""
    by_jaxpr = {body.jaxpr.jaxpr: body for body in nest.bodies}
    shared = (None,) * len(needs[STEERING] or ())

    def lane_avals(avals: Sequence[Aval], ports: Sequence[Port]) -> list[Aval]:
        unread = lambda aval: jax.core.ShapedArray((1,) * aval.ndim, jnp.dtype(jnp.float32))
        pairs = zip(avals, map(needs.get, ports))
        return [unread(aval) if layout is None else layouts.lane_aval(aval, layout) for aval, layout in pairs]

    def opened(jaxpr: Jaxpr) -> Any:
        body = by_jaxpr[jaxpr.jaxpr]
        return lambda *args: arrays.conform_all(codes[body.jaxpr](*args), lane_avals(jaxpr.out_avals, body.outs))

    def traced(jaxpr: Jaxpr) -> Jaxpr:
        return jax_core.trace(opened(jaxpr), lane_avals(jaxpr.in_avals, by_jaxpr[jaxpr.jaxpr].ins))

    values = [
        levels.unread(i, end, shared) if needs.get(end.port) is None else x
        for i, (end, x) in enumerate(zip(nest.operands, values))
    ]
    if jax_hijax.is_numpy_function(eqn):
        return opened(nest.bodies[0].jaxpr)(*values)
    if table.kind(eqn) in (Kind.CHECKPOINT, Kind.SHARD_MAP):  # Their bodies may hold no constants.
        return interpreter.reopen(eqn, values, opened)
    return interpreter.bind(interpreter.with_bodies(eqn.replace(params=levels.params()), traced), values)
