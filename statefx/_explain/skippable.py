"""Ranks the plain conditionals, selects and batched loops of a step by the work that could be skipped.

By now `vmap` has done its work. A `lax.cond` or a `jnp.where` on one lane's scalar is a select whose predicate has
one element for each lane, and a `lax.while_loop` has a test with one result for each lane.
"""

import collections
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import Var

from statefx._compat import jax_binding, jax_core
from statefx._compat.jax_core import Eqn, Jaxpr, aval_of
from statefx._cost import platforms, work
from statefx._cost.work import Work
from statefx._explain import report
from statefx._jaxpr import arrays, interpreter, jaxprs, source, table
from statefx._jaxpr.table import Kind
from statefx._rewrite import equinox_loops, needs, opened_calls, predicates, survey, wrapper

_USE = "Use statefx.{}. If the code is not yours, wrap the function in statefx.rewrite, inside any vmap."
_MOVE = (
    "statefx.rewrite is outside the vmap that batches this, where it can gain nothing. Put it inside: "
    "jax.vmap(statefx.rewrite(fun))."
)
_LEFT = (
    "statefx.rewrite left this as it was: it lies in a derivative rule or under many other selects, or holds a "
    "collective, a Ref, a check or a draw from an rbg key. Move that out, or use statefx.{} there."
)


@dataclasses.dataclass(frozen=True)
class _Context:
    """What lies around an equation."""

    vmaps: int = 0  # Those that may have batched it.
    vmaps_in_rewrite: int | None = None  # Those of them inside the nearest `rewrite`, if there is one.
    repeats: float = 1
    line: str = "unknown"

    def at(self, eqn: Eqn) -> "_Context":
        vmaps, in_rewrite = self.vmaps, self.vmaps_in_rewrite
        for scope in jax_binding.scopes(eqn):
            if scope == jax_binding.VMAP_SCOPE:
                vmaps += 1
                in_rewrite = None if in_rewrite is None else in_rewrite + 1
            elif scope == f"jit({wrapper.JIT_NAME})":
                in_rewrite = 0
        return dataclasses.replace(self, vmaps=vmaps, vmaps_in_rewrite=in_rewrite)

    def within(self, eqn: Eqn) -> "_Context":
        here = self.at(eqn)
        return _Context(
            vmaps=here.vmaps - len(eqn.params.get("lanes", ())),  # statefx's own bodies are written for one lane.
            vmaps_in_rewrite=0 if eqn.params.get("name") == wrapper.JIT_NAME else here.vmaps_in_rewrite,
            repeats=self.repeats * work.repeats(eqn),
            line=source.of(eqn, self.line),
        )


class _Found(NamedTuple):
    finding: report.Skippable
    effort: float


def ranked(jaxpr: Jaxpr) -> list[report.Skippable]:
    """The most work first. The sites of one kind on one line count as one."""
    by_line: dict[tuple[str, str], list[_Found]] = collections.defaultdict(list)
    for found in _search(jaxpr, _Context(), survey.Survey()):
        by_line[found.finding.source, found.finding.kind].append(found)
    groups = sorted(by_line.values(), key=lambda group: -sum(found.effort for found in group))
    return [dataclasses.replace(group[0].finding, flops=sum(f.finding.flops for f in group)) for group in groups]


def _search(jaxpr: Jaxpr, context: _Context, facts: survey.Survey) -> Iterator[_Found]:
    flat = opened_calls.spliced(jaxpr, facts.should_inline)
    yield from _selects(flat, context, facts)
    for eqn in flat.eqns:
        if table.kind(eqn) is Kind.WHILE:
            yield from _loop(eqn, context)
        # What `rewrite` cannot open, such as the inside of a linear solve, the user can do nothing about.
        for body in jaxprs.children(eqn) if interpreter.can_open(eqn) else ():
            yield from _search(body, context.within(eqn), facts)


def _selects(flat: Jaxpr, context: _Context, facts: survey.Survey) -> Iterator[_Found]:
    def is_scalar_in_a_lane(predicate: Var, eqn: Eqn) -> bool:
        return sum(size != 1 for size in aval_of(predicate).shape) <= context.at(eqn).vmaps

    selects = predicates.selects(flat, is_scalar_in_a_lane)
    one_sided = needs.one_sided_work(flat, selects, facts.can_skip, _cost)
    groups: dict[Var, list[Eqn]] = collections.defaultdict(list)
    for eqn in flat.eqns:
        if eqn.outvars and eqn.outvars[0] in selects:
            groups[selects[eqn.outvars[0]].predicate].append(eqn)

    for predicate, eqns in groups.items():
        eqn = predicates.largest(eqns)
        sides = (one_sided.get(needs.Side(predicate, value), Work()) for value in range(len(eqn.invars) - 1))
        # Some side has to run, so at best it is the cheapest.
        skippable = sum(sorted(sides, key=lambda side: side.rank)[1:], Work())
        lanes, here = arrays.size(aval_of(predicate)), context.at(eqn)
        total = skippable * here.repeats
        if not survey.is_worth_skipping(total) or skippable.rank < platforms.NOMINAL.lane_move_flops * lanes:
            continue
        if source.is_ours(eqn):
            continue
        if here.vmaps_in_rewrite == 0 and not survey.is_worth_skipping(skippable * (1 / lanes)):
            continue  # `rewrite` saw it, and found it too cheap.
        kind = "cond" if jax_core.made_in_lax_cond(eqn) else "select"
        yield _Found(_finding(eqn, here, kind, lanes, total.flops), total.effort)


def _cost(eqn: Eqn) -> Work:
    """Selects are left out. A batched `lax.cond` puts one on each operand, and XLA removes those."""
    return Work() if table.kind(eqn) is Kind.SELECT else work.of_eqn(eqn)


def _loop(eqn: Eqn, context: _Context) -> Iterator[_Found]:
    test = eqn.params["cond_jaxpr"]
    lanes = max(arrays.size(test.out_avals[0]), equinox_loops.lanes_tied(test))
    if lanes > 1 and not source.is_ours(eqn):
        trip = work.of_jaxpr(eqn.params["body_jaxpr"]) * context.repeats
        finding = _finding(eqn, context.at(eqn), "while", lanes, trip.flops)
        yield _Found(finding, trip.effort * work.repeats(eqn))


def _finding(eqn: Eqn, here: _Context, kind: str, lanes: int, flops: float) -> report.Skippable:
    misplaced = lanes > 1 and bool(here.vmaps_in_rewrite)
    remedy = _MOVE if misplaced else _USE if here.vmaps_in_rewrite is None else _LEFT
    remedy = remedy.format("while_loop" if kind == "while" else "cond")
    return report.Skippable(source.of(eqn, here.line), kind, lanes if lanes > 1 else None, flops, misplaced, remedy)
