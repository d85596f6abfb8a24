"""Evaluates a jaxpr with statefx's conditionals and loops in place of JAX's."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from statefx._api import arguments
from statefx._compat import jax_binding, jax_core, jax_custom_rules
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._cond import deferred_rows
from statefx._cost.call_sites import CallSite
from statefx._jaxpr import analysis, arrays, interpreter, jaxprs, scan_guard, source, table
from statefx._jaxpr.interpreter import Values
from statefx._jaxpr.table import Kind
from statefx._loop.builder import Options
from statefx._rewrite import axes, equinox_loops, lineax_solves, masked_work, selects
from statefx._rewrite.leaves import ArraysAndRest
from statefx._rewrite.survey import Survey
from statefx._state import lane_sites, pure_loops
from statefx._state.call import Call
from statefx._state.purity import Trusted
from statefx._state.router import route

# How deep the conditionals made from selects may nest. Under `vmap`, each level multiplies the code to compile.
_DEEPEST = 3
# The name of the `jit` that only keeps the trace of the user's function.
TRACE_NAME = "statefx_traced"


class Around(NamedTuple):
    """What lies around a jaxpr."""

    line: str  # The nearest line of the user's.
    strategy: str
    depth: int = 0  # The conditionals that were made from selects.
    is_loss: bool = False  # Whether it is the user's whole function, and is being differentiated.


def reachable(eqn: Eqn) -> list[Jaxpr]:
    """The jaxprs in an equation that `rewrite` can change."""
    if (body := jax_custom_rules.hijax_body(eqn)) is not None:
        return [body]
    return jaxprs.children(eqn) if interpreter.can_open(eqn) or eqn.primitive.name == table.LINEAR_SOLVE else []


def call_rewritten(around: Around, fun: Callable[..., Any], *args: Any) -> Any:
    """`fun(*args)`, rewritten. Each call has its own `Rewriter`, since a derivative rule may be traced much later."""
    given = ArraysAndRest.of(args)
    rests = []

    def flat(*leaves: Any) -> list[Any]:
        traced_args = ArraysAndRest(list(leaves), given.rest).joined()
        output = ArraysAndRest.of(fun(*traced_args))
        rests.append(output.rest)
        return output.arrays

    jaxpr, consts = jax_core.trace_open(flat, list(map(jax.typeof, given.arrays)), "a rewritten function")
    run = lambda jaxpr, values: Rewriter().run(jaxpr, around, *values)
    if [eqn.params.get("name") for eqn in jaxpr.eqns] == [TRACE_NAME]:
        results = interpreter.run(jaxpr, [*consts, *given.arrays], lambda eqn, xs: run(jaxprs.children(eqn)[0], xs))
    else:
        results = run(jaxpr, [*consts, *given.arrays])
    return ArraysAndRest(results, rests[0]).joined()


class Rewriter:
    """Rewrites one function. What it learns of a jaxpr holds for every call that shares it."""

    def __init__(self) -> None:
        self._survey = Survey()
        self._prepared: dict[Hashable, Jaxpr | None] = {}
        self._jitted: dict[Hashable, Jaxpr] = {}
        self._kept: list[Jaxpr] = []  # Keys hold the `id`s of constants, so the constants must stay alive.

    def run(self, jaxpr: Jaxpr, around: Around, *args: Any) -> Values:
        prepared = self._prepare(jaxpr, around.depth, around.is_loss)
        if prepared is None:
            return jaxprs.run(jaxpr, *args)
        return interpreter.run(prepared, args, functools.partial(self._rule, around._replace(is_loss=False)))

    def _key(self, jaxpr: Jaxpr, depth: int) -> Hashable:
        self._kept.append(jaxpr)
        return jaxpr.jaxpr, depth, *map(id, jaxpr.consts)

    def _prepare(self, jaxpr: Jaxpr, depth: int, is_loss: bool = False) -> Jaxpr | None:
        """The jaxpr with its selects grouped and its masked work set apart, or None if nothing in it is to change."""
        key = self._key(jaxpr, depth)
        if key not in self._prepared:
            grouped = selects.as_conditionals(jaxpr, self._survey) if depth < _DEEPEST else jaxpr
            grouped = masked_work.as_sites(grouped, is_loss)
            changes = any(self._is_site(eqn) or self._holds_site(eqn, depth) for eqn in grouped.eqns)
            self._prepared[key] = grouped if changes else None
        return self._prepared[key]

    def _is_site(self, eqn: Eqn) -> bool:
        if eqn.primitive in (selects.selected_p, masked_work.masked_p) or equinox_loops.is_mask(eqn):
            return True
        kind = table.kind(eqn)
        if kind not in (Kind.COND, Kind.WHILE) or not interpreter.can_open(eqn) or interpreter.is_batched_loop(eqn):
            return False
        return self._survey.is_site(eqn)

    def _holds_site(self, eqn: Eqn, depth: int) -> bool:
        """Code that is yet to be traced may hold one."""
        bodies = reachable(eqn)
        has_rules = table.kind(eqn) in table.CUSTOM_RULES or jax_custom_rules.hijax_body(eqn) is not None
        if lineax_solves.is_solve(eqn) or (has_rules and not jax_custom_rules.is_jaxs_own(bodies[0])):
            return True
        if table.kind(eqn) is Kind.SCAN and deferred_rows.waiting_rows(eqn):
            return True
        return any(self._prepare(body, depth) is not None for body in bodies)

    def _rule(self, around: Around, eqn: Eqn, values: Values) -> Values | None:
        is_site = self._is_site(eqn)
        if not is_site and not self._holds_site(eqn, around.depth):
            return None
        around = around._replace(line=source.of(eqn, around.line))
        if not is_site:
            results = self._reopened(eqn, values, around)
        elif eqn.primitive is masked_work.masked_p:
            results = _masked(eqn, values, around)
        elif equinox_loops.is_mask(eqn):
            results = equinox_loops.plain_mask(eqn, values)
        elif table.kind(eqn) is Kind.WHILE:
            results = self._loop(eqn, values, around)
        else:
            results = self._conditional(eqn, values, around)
        # What follows was traced for these very types, weak ones too.
        return arrays.conform_all(results, list(map(jax_core.aval_of, eqn.outvars)))

    def _opener(self, around: Around) -> interpreter.Opener:
        return lambda body: functools.partial(self.run, body, around)

    def _reopened(self, eqn: Eqn, values: Values, around: Around) -> Values:
        through = functools.partial(call_rewritten, around)
        if jax_custom_rules.hijax_body(eqn) is not None:
            return interpreter.bind(jax_custom_rules.with_hijax_code_called(eqn, through), values)
        if table.kind(eqn) in table.CUSTOM_RULES:
            (body,) = jaxprs.children(eqn)
            align = functools.partial(axes.batched_like, body)
            fun = lambda *args: align(args, self.run(body, around, *args))
            return jax_custom_rules.bind(eqn, values, fun, through, align)
        if lineax_solves.is_solve(eqn):
            return interpreter.bind(lineax_solves.with_solver_called(eqn, through), values)
        if table.kind(eqn) is Kind.SCAN and deferred_rows.has_large_rows(values[sum(jax_core.scan_counts(eqn)) :]):
            reopened = functools.partial(interpreter.reopen, eqn, values, self._opener(around))
            return scan_guard.with_rules_kept(lambda: deferred_rows.in_scan(reopened))
        if table.kind(eqn) is not Kind.CALL and interpreter.can_open(eqn):
            return interpreter.reopen(eqn, values, self._opener(around))

        def rewritten(body: Jaxpr) -> Jaxpr:
            """Calls that shared a body still do, so it is traced, batched and lowered once."""
            key = self._key(body, around.depth)
            if key not in self._jitted:
                self._jitted[key] = jax_core.trace(self._opener(around)(body), body.in_avals)
            return self._jitted[key]

        return interpreter.bind(interpreter.with_bodies(eqn, rewritten), values)

    def _loop(self, eqn: Eqn, values: Values, around: Around) -> Values:
        parts = interpreter.loop_parts(equinox_loops.with_own_ends(eqn), values, self._opener(around))
        options = Options(strategy=around.strategy, name=_name(eqn, "while"), source=around.line)
        return pure_loops.run(*parts, options, Trusted())

    def _conditional(self, eqn: Eqn, values: Values, around: Around) -> Values:
        from_selects = eqn.primitive is selects.selected_p
        avals = list(map(jax_core.aval_of, eqn.outvars))
        index, *operands = values
        index = jnp.reshape(index, ())

        def branch(body: Jaxpr) -> Values:
            return arrays.conform_all(
                self.run(body, around._replace(depth=around.depth + from_selects), *operands), avals
            )

        branches = [functools.partial(branch, body) for body in eqn.params["branches"]]
        must_skip = around.strategy == "select" and any(map(analysis.visible_hazard, eqn.params["branches"]))
        strategy = "cond" if must_skip else around.strategy
        call = arguments.for_switch(index, branches, strategy, None, _name(eqn, "select" if from_selects else "cond"))
        return route(dataclasses.replace(call, source=around.line), (), Trusted())


def _masked(eqn: Eqn, values: Values, around: Around) -> Values:
    found: masked_work.Found = eqn.params["found"]
    has_hazard = any(table.of(inner).hazard for step in found.split.steps for inner in jaxprs.with_inner(step))
    strategy = "cond" if around.strategy == "select" and has_hazard else around.strategy
    call = Call(
        None, (), ["skipping", "the masked work"], (), (0.5, 0.5), strategy, _name(eqn, "mask"), source=around.line
    )
    return eqn.params["run"](lane_sites.for_branch(call, 1, [found.split]), found.live(values[0]), values[1:])


def _name(eqn: Eqn, kind: str) -> str:
    """Such as "Env.step/select". It has no line number, so a plan outlasts edits elsewhere in the file."""
    nested = (jax_binding.function_at(eqn, source.of(eqn)) or "").split(".<locals>.")
    named = [name for name in nested if name and not name.startswith("<")]
    return f"{named[-1] if named else 'rewrite'}/{kind}"


def is_rewritten(site: CallSite) -> bool:
    """Whether a site has a name that `_name` gives."""
    return (site.name or "").endswith(("/cond", "/mask", "/select", "/while"))
