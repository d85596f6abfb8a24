"""A function with a custom derivative is row-wise only if its rule is too.

The rule is Python that was written for the batch, and may close over its shape. So it is traced on the batch, and made
into code for one lane like any other jaxpr. A backward rule has two more things to prove. The cotangent of a shared
weight must be a plain sum over the lanes, and not one that is then clipped or scaled by a maximum. And a lane whose
cotangent is zero must add nothing, since a lane that is skipped cannot.

    dw = einsum("btd,bte->de", x, g)        `dw` is wanted as (SUM, SUM), so `x` and `g` are as (Place(0), Place(1))
    dw = clip(einsum(...), -1, 1)           `clip` is not linear, and so has no step for a result that is a sum
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.custom_derivatives import SymbolicZero

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn, Jaxpr, aval_of
from statefx._jaxpr import analysis, arrays, interpreter, jaxprs, source, table
from statefx._jaxpr.arrays import pick, place
from statefx._jaxpr.interpreter import Values
from statefx._jaxpr.table import Kind
from statefx._rows import layouts
from statefx._rows.constants import Constants
from statefx._rows.layouts import SUM, WHOLE, Layout
from statefx._rows.parts import Code
from statefx._rows.steps import Layouts, Step

if TYPE_CHECKING:
    from statefx._rows.analysis import Analysis


def with_rule(eqn: Eqn, primal: Code, rows: "Analysis", proves_now: bool) -> Step | None:
    """The step for a custom function whose own code is `primal`. `rows` analyses its rule."""
    rule = (_Forward if table.kind(eqn) is Kind.CUSTOM_JVP else _Backward)(eqn, primal, rows)
    if not any(rule.inexact):
        return Step(primal.ins, primal.outs, lambda values: primal(*values))
    if not proves_now:
        rule.ins = [rows.shared if layout is None else layout for layout in primal.ins]
    elif rule.code(rule.inexact) is None:
        return None
    return Step(rule.ins, primal.outs, lambda values: list(rule.function()(*values)))


def is_narrow_cast(eqn: Eqn) -> bool:
    """Whether an equation casts to or from a float of 8 bits or fewer, and so rounds a cotangent coarsely."""
    avals = map(aval_of, [*eqn.invars, *eqn.outvars]) if table.kind(eqn) is Kind.CONVERT else ()
    return any(arrays.is_inexact(aval) and aval.dtype.itemsize < 2 for aval in avals)


def may_run_twice(eqn: Eqn) -> bool:
    """Whether the gradients through two copies of an equation add up to the gradient through one."""
    return not any(table.kind(each) is Kind.CUSTOM_VJP or is_narrow_cast(each) for each in jaxprs.with_inner(eqn))


class _Rule:
    def __init__(self, eqn: Eqn, primal: Code, rows: "Analysis") -> None:
        self.eqn, self.primal, self.rows = eqn, primal, rows
        self.ins = list(primal.ins)  # It grows by what only the rule reads.
        self.in_avals, self.out_avals = ([aval_of(x) for x in atoms] for atoms in (eqn.invars, eqn.outvars))
        closed_over = eqn.params.get("num_consts", 0)
        self.inexact = tuple(i >= closed_over and arrays.is_inexact(aval) for i, aval in enumerate(self.in_avals))
        self.differentiable = [own is not None and arrays.is_inexact(a) for own, a in zip(primal.outs, self.out_avals)]
        self.code = functools.cache(self._code)

    def _code(self, perturbed: tuple[bool, ...]) -> Any:
        raise NotImplementedError

    def checked_code(self, perturbed: tuple[bool, ...]) -> Any:
        known = list(self.ins)
        if (code := self.code(perturbed)) is None or self.ins != known:
            raise ValueError(
                f"This derivative of the custom rule at {source.of(self.eqn)} mixes lanes, but the function has "
                "already been run on only some. Use jnp.where for this derivative, in place of the mask."
            )
        return code

    def traced(self, fun: Callable[..., Values], avals: Sequence[Any]) -> Jaxpr | None:
        try:
            with jax_core.surroundings(self.eqn):
                jaxpr = jax_core.trace(fun, [*self.in_avals, *avals])
        except Exception:  # Many rules only raise, to forbid a derivative that the program may never take.
            return None
        closes_over_tracers = any(isinstance(x, jax.core.Tracer) for x in jaxpr.consts)
        return None if closes_over_tracers or analysis.calls_out(jaxpr) else jaxpr

    def of_perturbed(self, perturbed: Sequence[bool], args: Sequence[Any]) -> Callable[..., tuple[Values, Values]]:
        def fun(*xs: Any) -> tuple[Values, Values]:
            outs = interpreter.bind(self.eqn, place(xs, perturbed, args))
            return pick(outs, self.differentiable), outs

        return fun

    def agrees(self, needs: Layouts, positions: Sequence[int]) -> bool:
        """Notes that the operands at some positions are needed in these layouts, and tells whether they can be."""
        for i, need in zip(positions, needs, strict=True):
            joined = layouts.joined(self.ins[i], need)
            if joined is WHOLE or (joined is not None and SUM in joined):
                return False
            self.ins[i] = joined
        return True


class _Forward(_Rule):
    """A `custom_jvp`. Its code is `(*operands, *tangents) -> (*results, *tangents)`."""

    def _code(self, perturbed: tuple[bool, ...]) -> Code | None:
        count = len(perturbed)

        def push(*args: Any) -> Values:
            fun = self.of_perturbed(perturbed, args[:count])
            _, tangents, outs = jax.jvp(fun, pick(args[:count], perturbed), list(args[count:]), has_aux=True)
            return [*outs, *tangents]

        jaxpr = self.traced(push, [aval.to_tangent_aval() for aval in pick(self.in_avals, perturbed)])
        code = jaxpr and self.rows.code(jaxpr, [*self.primal.outs, *pick(self.primal.outs, self.differentiable)])
        return code if code and self.agrees(code.ins, [*range(count), *arrays.positions(perturbed)]) else None

    def function(self) -> Callable[..., Values]:
        def jvp(args: Sequence[Any], tangents: Sequence[Any]) -> tuple[Values, Values]:
            flags = zip(self.inexact, self.ins, tangents)
            perturbed = tuple(flag and own is not None and type(t) is not SymbolicZero for flag, own, t in flags)
            results = self.checked_code(perturbed)(*args, *pick(tangents, perturbed))
            outs = _typed(results[: len(self.out_avals)], self.out_avals, self.primal.outs)
            zeros = [SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in outs]
            return outs, place(results[len(outs) :], self.differentiable, zeros)

        fun = jax.custom_jvp(lambda *args: _typed(self.primal(*args), self.out_avals, self.primal.outs))
        fun.defjvp(jvp, symbolic_zeros=True)
        return fun


class _Backward(_Rule):
    """A `custom_vjp`. Both of its codes take `(*operands, *cotangents)`: one gives the results, one the cotangents."""

    def _code(self, perturbed: tuple[bool, ...]) -> tuple[Code, Code] | None:
        count, results = len(perturbed), len(self.out_avals)

        def pull(*args: Any) -> Values:
            fun = self.of_perturbed(perturbed, args[:count])
            _, pull_back, outs = jax.vjp(fun, *pick(args[:count], perturbed), has_aux=True)
            return [*outs, *pull_back(list(args[count:]))]

        given = [_of_cotangent(layout) for layout in pick(self.primal.outs, self.differentiable)]
        jaxpr = self.traced(pull, [aval.to_ct_aval() for aval in pick(self.out_avals, self.differentiable)])
        if jaxpr is None:
            return None
        flat, is_cotangent = self.rows.flat(jaxpr), [False] * count + [True] * len(given)
        if not all(_zero_outputs(flat, is_cotangent)[results:]):
            return None
        # An operand that the function does not read is taken to be shared, unless its cotangent is plainly zero.
        reached = [not flag for flag in analysis.zero_outputs(flat)[results:]]
        positions = pick(arrays.positions(perturbed), reached)
        own = [self.rows.shared if self.ins[i] is None else self.ins[i] for i in positions]
        wanted = place(map(_of_cotangent, own), reached, [None] * len(reached))
        forward = self.rows.code(jaxpr, [*self.primal.outs, *[None] * len(wanted)])
        backward = self.rows.code(jaxpr, [*[None] * results, *wanted], is_cotangent)
        if not (forward and backward and all(need in (None, own) for need, own in zip(backward.ins[count:], given))):
            return None
        needs = [*own, *forward.ins[:count], *backward.ins[:count]]
        return (forward, backward) if self.agrees(needs, [*positions, *range(count), *range(count)]) else None

    def function(self) -> Callable[..., Values]:
        count = len(self.out_avals)

        def forward(*args: Any) -> tuple[Values, Sequence[Any]]:
            outs = self.checked_code(self.inexact)[0](*args, *[None] * sum(self.differentiable))
            return _typed(outs[:count], self.out_avals, self.primal.outs), args

        def backward(args: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
            code = self.checked_code(self.inexact)[1]
            results = zip(code(*args, *pick(cotangents, self.differentiable))[count:], code.outs[count:])
            return tuple(place((None if own is None else x for x, own in results), self.inexact, [None] * len(args)))

        fun = jax.custom_vjp(lambda *args: _typed(self.primal(*args), self.out_avals, self.primal.outs))
        fun.defvjp(forward, backward)
        return fun


def _typed(values: Values, avals: Sequence[Any], outs: Layouts) -> Values:
    """JAX requires a function and its rule to give the very same types."""
    triples = zip(values, avals, outs)
    return [x if own is None else arrays.conform(x, layouts.lane_aval(aval, own)) for x, aval, own in triples]


def _of_cotangent(layout: Any) -> Layout:
    """Lanes that share a value each have a term of its cotangent."""
    return tuple(SUM if entry is None else entry for entry in layout)


def _zero_outputs(jaxpr: Jaxpr, zero_inputs: Sequence[bool]) -> list[bool]:
    constants, zeros = Constants(jaxpr), set(pick(jaxpr.jaxpr.invars, zero_inputs))
    for eqn in jaxpr.eqns:
        if constants.gives_zero(eqn, [analysis.is_zero(atom, zeros) for atom in eqn.invars]):
            zeros.update(eqn.outvars)
    return [analysis.is_zero(atom, zeros) for atom in jaxpr.jaxpr.outvars]
