"""Sums an output over the live lanes of a pass, without making a copy of it for each lane.

The gradient of a shared weight is such a sum. Each lane's code makes an outer product, as large as the weight.
A sum may be moved ahead of any linear equation, and turns the outer product into one matrix product:

    a = outer(x, ct)                     a = masked(xs).T @ masked(cts)
    b = transpose(a)              ->     b = transpose(a)
    c = zeros.at[expert].set(b)          total = total.at[expert].add(b)
    total += sum over lanes of c

The sum moves only through what the table lists as linear. Anywhere else it stops, and adds up the lanes' own
values. Lanes that are not live are masked out there, so whatever they computed, even NaN, adds nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, Primitive, Var

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import analysis, arrays, fixed_points, interpreter, jaxprs, table
from statefx._jaxpr.table import Kind, Linear
from statefx._lanes.in_place import writes
from statefx._lanes.summing import additions, totals
from statefx._lanes.summing.totals import Total

# From an equation, `live`, its operands and which results are summed, to its results.
Nested = Callable[[Eqn, jax.Array, Sequence[Any], Sequence[bool]], list[Any]]

_NESTED: dict[Primitive, Nested] = {}
_GAINS: dict[Primitive, Callable[[Eqn, Sequence[bool]], bool]] = {}


def register(
    primitive: Primitive, rule: Nested, gains: Callable[[Eqn, Sequence[bool]], bool] = lambda *_: True
) -> None:
    """Lets a primitive with lanes of its own do the summing, where that `gains`.

    A lane that is not live may get any results.
    """
    _NESTED[primitive], _GAINS[primitive] = rule, gains


def accumulating(jaxpr: Jaxpr, mapped: Sequence[bool], summed: Sequence[bool]) -> Jaxpr:
    """`jaxpr`, for use in a pass, as `(live, *operands, *totals so far) -> outputs` with the summed ones added."""
    wide = [totals.accumulator(aval) for aval in arrays.pick(jaxpr.out_avals, summed)]
    plan = _Summation(jaxpr, mapped, summed, hazardous=analysis.hazard(jaxpr) is not None)

    def step(live: jax.Array, *args: Any) -> list[Any]:
        operands, so_far = args[: len(mapped)], iter(args[len(mapped) :])
        outs = plan.run(live, operands)
        return [x.added_to(next(so_far)) if is_sum else x for x, is_sum in zip(outs, summed)]

    traced = jax_core.trace(step, [jax.core.ShapedArray((), jnp.dtype(bool)), *jaxpr.in_avals, *wide])
    return jax_core.dce(traced, [True] * len(summed), keep=True)[0]  # XLA would keep a loop's unused carries.


class _Move(NamedTuple):
    """How the sum moves ahead of one equation."""

    takes_total: Sequence[bool]  # The operands that `run` gets as `Total`s.
    run: Callable[[jax.Array, list[Any]], Sequence[Any]]  # From `live` and the operands, to the results.


class _Summation:
    """Walks back from the summed outputs, and stops at each value that some lane needs for itself."""

    def __init__(self, jaxpr: Jaxpr, mapped: Sequence[bool], summed: Sequence[bool], *, hazardous: bool) -> None:
        self.jaxpr, self.summed, self.hazardous = jaxpr, summed, hazardous
        self.mapped, self.zeros = analysis.dependents(jaxpr, mapped), analysis.zero_values(jaxpr)
        self.as_total: set[Var] = set()
        self.by_lane: set[Var] = set()
        self.moves: dict[Eqn, _Move] = {}
        # Factors that are masked where they are made, in the same kernel. Other code on that lane then sees zeros.
        self.masked: set[Var] = set()
        self._need(jaxpr.jaxpr.outvars, summed)
        for eqn in reversed(jaxpr.eqns):
            flags = list(map(self._only_summed, eqn.outvars))
            move = self._move(eqn, flags) if any(flags) else None
            if move is not None:
                self.moves[eqn] = move
            self._need(eqn.invars, move.takes_total if move else [False] * len(eqn.invars))

    @property
    def takes_total(self) -> list[bool]:
        return list(map(self._only_summed, self.jaxpr.jaxpr.invars))

    def run(self, live: jax.Array, args: Sequence[Any]) -> list[Any]:
        """The outputs, with a `Total` for each summed one."""

        def rule(eqn: Eqn, values: list[Any]) -> Sequence[Any] | None:
            move = self.moves.get(eqn)
            if move is None and self.masked.isdisjoint(eqn.outvars):
                return None
            if move is None:
                outs = interpreter.bind(eqn, values)
            else:
                outs = list(move.run(live, self._with_totals(live, eqn.invars, values, move.takes_total)))
            return [totals.masked(live, x) if var in self.masked else x for x, var in zip(outs, eqn.outvars)]

        return self._with_totals(live, self.jaxpr.jaxpr.outvars, interpreter.run(self.jaxpr, args, rule), self.summed)

    def _need(self, atoms: Sequence[jax_core.Atom], as_total: Sequence[bool]) -> None:
        for atom, flag in zip(atoms, as_total, strict=True):
            if not isinstance(atom, Literal):
                (self.as_total if flag else self.by_lane).add(atom)

    def _only_summed(self, var: Var) -> bool:
        return var in self.mapped and var in self.as_total and var not in self.by_lane

    def _is_mapped(self, atom: jax_core.Atom) -> bool:
        return not isinstance(atom, Literal) and atom in self.mapped

    def _with_totals(
        self, live: jax.Array, atoms: Sequence[jax_core.Atom], values: Sequence[Any], flags: Sequence[bool]
    ) -> list[Any]:
        def total(atom: jax_core.Atom, value: Any) -> Total:
            aval = jax_core.aval_of(atom)
            if isinstance(value, Total):
                return value
            if analysis.is_zero(atom, self.zeros):
                return Total(aval)
            value = arrays.conform(value, aval)
            return totals.over_lanes(live, value) if self._is_mapped(atom) else totals.of_shared(live, value)

        return [total(atom, x) if flag else x for atom, x, flag in zip(atoms, values, flags)]

    def _move(self, eqn: Eqn, summed: list[bool]) -> _Move | None:
        kind, mapped = table.kind(eqn), list(map(self._is_mapped, eqn.invars))
        if kind in table.CALLS:
            return self._into_call(eqn, mapped, summed)
        if kind is Kind.SCAN:
            return self._into_scan(eqn, mapped, summed)
        if kind is Kind.COND and not mapped[0] and interpreter.can_open(eqn):
            return self._into_cond(eqn, mapped, summed)
        if kind is Kind.SHARD_MAP:
            return self._into_shard_map(eqn, mapped, summed)
        if eqn.primitive in _NESTED and _GAINS[eqn.primitive](eqn, summed):
            return self._into_nested(eqn, summed)
        if not self.by_lane.isdisjoint(eqn.outvars):
            return None
        addition = _as_addition(eqn, mapped, self.zeros)
        return addition or self._as_contraction(eqn, mapped) or _through_linear(eqn, mapped)

    def _as_contraction(self, eqn: Eqn, mapped: list[bool]) -> _Move | None:
        """A product of two of a lane's own values contracts over the lanes. Both are masked, as 0 * NaN is NaN."""
        if mapped != [True, True] or not totals.can_contract(eqn):
            return None
        if not self.hazardous:
            self.masked.update(set(jaxprs.variables(eqn.invars)) - set(self.jaxpr.jaxpr.invars))

        def run(live: jax.Array, values: list[Any]) -> list[Total]:
            factors = [x if var in self.masked else totals.masked(live, x) for x, var in zip(values, eqn.invars)]
            return [totals.contracted(eqn, *factors)]

        return _Move([False, False], run)

    def _into_call(self, eqn: Eqn, mapped: list[bool], summed: list[bool]) -> _Move:
        plan = _Summation(jaxprs.children(eqn)[0], mapped, summed, hazardous=self.hazardous)

        def run(live: jax.Array, values: list[Any]) -> list[Any]:
            if eqn.params.get("differentiated") and eqn.params["prevent_cse"]:
                # As `jax.checkpoint` lowers: XLA must not merge the recomputation with the first run.
                own = [not isinstance(x, Total) for x in values]
                values = arrays.place(lax.optimization_barrier(arrays.pick(values, own)), own, values)
            return plan.run(live, values)

        return _Move(plan.takes_total, run)

    def _into_cond(self, eqn: Eqn, mapped: list[bool], summed: list[bool]) -> _Move:
        def run(live: jax.Array, values: list[Any]) -> list[Any]:
            def opened(branch: Jaxpr) -> Callable[..., list[Any]]:
                plan = _Summation(branch, mapped[1:], summed, hazardous=self.hazardous)
                return lambda *args: _dense(plan.run(live, args))

            return _as_totals(interpreter.reopen(eqn, values, opened), summed)

        return _Move([False] * len(mapped), run)

    def _into_shard_map(self, eqn: Eqn, mapped: list[bool], summed: list[bool]) -> _Move:
        plan = _Summation(jaxprs.children(eqn)[0], mapped, summed, hazardous=self.hazardous)
        with_live = eqn.replace(params=eqn.params | {"in_specs": (jax.P(), *eqn.params["in_specs"])})

        def run(live: jax.Array, values: list[Any]) -> list[Any]:
            body = lambda live, *args: _dense(plan.run(live, args))
            return _as_totals(interpreter.reopen(with_live, [live, *values], lambda _: body), summed)

        return _Move([False] * len(mapped), run)

    def _into_scan(self, eqn: Eqn, mapped: list[bool], summed: list[bool]) -> _Move:
        """A carry that the body only adds to is carried as a total. So is what the body stacks."""
        (body,), (fixed, carried) = jaxprs.children(eqn), jax_core.scan_counts(eqn)
        mapped, stacked = analysis.scan_dependents(eqn, mapped), summed[carried:]

        def one_step(by_lane: list[bool]) -> tuple[list[bool], _Summation]:
            plan = _Summation(body, mapped, [*(not flag for flag in by_lane), *stacked], hazardous=self.hazardous)
            return [var in plan.by_lane for var in body.jaxpr.invars[fixed : fixed + carried]], plan

        _, plan = fixed_points.over_trips([not flag for flag in summed[:carried]], one_step)
        summed = list(plan.summed)
        takes_total = [fixed <= i < fixed + carried and summed[i - fixed] for i in range(len(mapped))]

        def run(live: jax.Array, values: list[Any]) -> list[Any]:
            step = lambda *args: _dense(plan.run(live, _as_totals(args, takes_total)))
            return _as_totals(interpreter.reopen(eqn, _dense(values), lambda _: step), summed)

        return _Move(takes_total, run)

    def _into_nested(self, eqn: Eqn, summed: list[bool]) -> _Move:
        def run(live: jax.Array, values: list[Any]) -> list[Any]:
            outs = _as_totals(_NESTED[eqn.primitive](eqn, live, values, summed), summed)
            if not self.hazardous:
                return outs
            # What follows might hang on made-up results, so padding gets its true ones from a second call.
            own = [not flag for flag in summed]
            return arrays.place(arrays.pick(interpreter.bind(eqn, values), own), own, outs)

        return _Move([False] * len(eqn.invars), run)


def _dense(values: Sequence[Any]) -> list[Any]:
    return [x.dense() if isinstance(x, Total) else x for x in values]


def _as_totals(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [totals.known(x) if flag else x for x, flag in zip(values, flags)]


def _as_addition(eqn: Eqn, mapped: list[bool], zeros: set[Var]) -> _Move | None:
    kind, aval = table.kind(eqn), jax_core.aval_of(eqn.outvars[0])
    addition = additions.of(eqn, zeros)
    if addition is None or (kind is not Kind.ADD and any(aval.sharding.spec)):
        return None
    if kind not in table.WRITES or not any(mapped[2:] if kind is Kind.UPDATE_SLICE else mapped[1:2]):
        return _Move(addition.takes_total, lambda _, values: [addition.run(values)])

    # Each lane writes to a place of its own, so their updates cannot be summed first.
    def add_for_each_lane(live: jax.Array, values: list[Any]) -> list[Total]:
        write = dataclasses.replace(writes.of(eqn, values[1:]), adds=True).only_if(live)
        return [values[0] + Total(aval, adders=(write.apply_for_all_lanes,))]

    return _Move([i == 0 for i in range(len(mapped))], add_for_each_lane)


def _through_linear(eqn: Eqn, mapped: list[bool]) -> _Move | None:
    inexact = [arrays.is_inexact(atom.aval) for atom in eqn.invars]
    linear = table.of(eqn).linear
    if linear is Linear.ALL:
        takes_total = inexact
    elif linear is Linear.FIRST or (linear is Linear.EACH and sum(mapped) == 1):
        takes_total = [flag and (i == 0 if linear is Linear.FIRST else mapped[i]) for i, flag in enumerate(inexact)]
    else:
        return None
    if any(is_mapped and not is_total for is_mapped, is_total in zip(mapped, takes_total)):
        return None
    has_factor = inexact != takes_total

    def run(live: jax.Array, values: list[Any]) -> list[Any]:
        # The totals are in a wide dtype, so the other operands and the result must be too.
        operands = [totals.widened(x) if flag else x for x, flag in zip(_dense(values), inexact)]
        outs = interpreter.bind(totals.with_wide_result(eqn), operands)
        # With no live lane the total is zero, but a shared factor may be infinite.
        guard: Callable[[Any], Total] = functools.partial(totals.if_any, live) if has_factor else totals.known
        return list(map(guard, outs))

    return _Move(takes_total, run)
