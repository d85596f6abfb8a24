"""Orders equations so that the selects on one predicate stand together.

    a = where(p, x, 0)            c = f(y)
    c = f(y)              ->      a, d = where(p, (x, c), (0, 1))
    d = where(p, c, 1)            e = g(a)
    e = g(a)                      h = where(p, e, 2)
    h = where(p, e, 2)

`h` needs the result of the first group, so it starts a second one.
"""

import collections
import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import Var

from statefx._compat.jax_core import Eqn
from statefx._jaxpr import jaxprs
from statefx._rewrite.predicates import ScalarSelect


class Group(NamedTuple):
    """Selects on one predicate, none of which needs another."""

    predicate: Var
    eqns: list[Eqn]
    cases: list[list[Var]]  # For each value of the predicate, the result of each equation.

    @property
    def outvars(self) -> list[Var]:
        return [eqn.outvars[0] for eqn in self.eqns]


def grouped(eqns: Sequence[Eqn], selects: Mapping[Var, ScalarSelect]) -> list[Eqn | Group]:
    """The equations in an order that can run. A select waits for as long as anything else can go on."""
    chosen = {i: selects[eqn.outvars[0]] for i, eqn in enumerate(eqns) if eqn.outvars and eqn.outvars[0] in selects}
    keys = {i: (select.predicate, len(select.cases)) for i, select in chosen.items()}
    graph = jaxprs.sorter(eqns, {i: select.predicate for i, select in chosen.items()})

    plain: list[int] = []  # A heap of the other equations that can run.
    waiting: dict[tuple[Var, int], list[int]] = collections.defaultdict(list)  # The selects that can run.
    earliest: list[int] = []  # A heap of the same.
    blocked = collections.Counter(keys.values())
    complete: collections.deque[tuple[Var, int]] = collections.deque()
    done: set[int] = set()

    def release(i: int) -> None:
        if i not in keys:
            heapq.heappush(plain, i)
            return
        waiting[keys[i]].append(i)
        heapq.heappush(earliest, i)
        blocked[keys[i]] -= 1
        if not blocked[keys[i]]:
            complete.append(keys[i])

    def next_group() -> list[int]:
        """A whole group if there is one. Otherwise some group has to be split, and it is the earliest."""
        if complete:
            return sorted(waiting.pop(complete.popleft()))
        while earliest[0] in done:
            heapq.heappop(earliest)
        return sorted(waiting.pop(keys[earliest[0]]))

    order: list[Eqn | Group] = []
    while graph.is_active():
        for i in graph.get_ready():
            release(i)
        if plain:
            step = [heapq.heappop(plain)]
            order.append(eqns[step[0]])
        else:
            step = next_group()
            cases = [list(case) for case in zip(*(chosen[i].cases for i in step))]
            order.append(Group(chosen[step[0]].predicate, [eqns[i] for i in step], cases))
        done.update(step)
        graph.done(*step)
    return order
