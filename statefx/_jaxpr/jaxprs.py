"""Running, walking and editing jaxprs."""

import graphlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Literal, Var

from statefx._compat import jax_core, jax_hijax
from statefx._compat.jax_core import Atom, Aval, Eqn, Jaxpr
from statefx._jaxpr import interpreter


def run(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *args)


def children(eqn: Eqn) -> list[Jaxpr]:
    """The jaxprs in an equation's parameters, however they are packed."""
    if (body := jax_hijax.body(eqn)) is not None:
        return [body]
    return [jax_core.closed(found) for param in eqn.params.values() for found in _jaxprs_in(param)]


def _jaxprs_in(value: object) -> Iterator[Any]:
    if jax_core.is_jaxpr(value):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _jaxprs_in(item)


def distinct_eqns(jaxpr: Jaxpr) -> Iterator[Eqn]:
    """Like `walk`, but in no order, and a jaxpr that many calls share is visited once."""
    seen, waiting = set(), [jaxpr.jaxpr]
    while waiting:
        for eqn in waiting.pop().eqns:
            yield eqn
            fresh = [child.jaxpr for child in children(eqn) if child.jaxpr not in seen]
            seen.update(fresh)
            waiting += fresh


def with_inner(eqn: Eqn) -> Iterator[Eqn]:
    """The equation, and the `distinct_eqns` inside it."""
    yield eqn
    for child in children(eqn):
        yield from distinct_eqns(child)


def walk(jaxpr: Jaxpr) -> Iterator[Eqn]:
    """Every equation, nested ones too."""
    for eqn in jaxpr.eqns:
        yield eqn
        for child in children(eqn):
            yield from walk(child)


def producers(jaxpr: Jaxpr) -> dict[Any, Eqn]:
    return {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}


def variables(atoms: Sequence[Atom]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def changed_by(eqn: Eqn) -> list[Any]:
    """The results of an equation, and the Refs that it takes, since any use of a Ref may write to it."""
    return [*eqn.outvars, *(atom for atom in eqn.invars if isinstance(atom.aval, jax.ref.AbstractRef))]


def must_keep_order(eqn: Eqn) -> bool:
    """Whether an equation must run, and in its turn. With `jax_scan3`, a scan writes its Refs and declares nothing."""
    return bool(eqn.effects) or not all(isinstance(atom.aval, jax.core.ShapedArray) for atom in eqn.invars)


def sorter(eqns: Sequence[Eqn], also_reads: Mapping[int, Var] | None = None) -> graphlib.TopologicalSorter[int]:
    """Hands out the positions of equations as they become able to run, for a caller that picks another order.

    An equation follows the makers of its operands and of what it `also_reads`. Effects keep their order.
    """
    made_by = {var: i for i, eqn in enumerate(eqns) for var in eqn.outvars}
    graph: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    last_effect: list[int] = []
    for i, eqn in enumerate(eqns):
        reads = [*eqn.invars, also_reads[i]] if also_reads and i in also_reads else eqn.invars
        graph.add(i, *(made_by[var] for var in variables(reads) if var in made_by))
        if must_keep_order(eqn):
            graph.add(i, *last_effect)
            last_effect = [i]
    graph.prepare()
    return graph


def needed_eqns(jaxpr: Jaxpr, outputs: Sequence[Atom], also: Callable[[Eqn], bool] = lambda _: False) -> list[Eqn]:
    """The equations, in order, that the outputs need, or that an equation for which `also` holds needs."""
    needed, eqns = set(variables(outputs)), []
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(changed_by(eqn)) or also(eqn):
            needed.update(variables(eqn.invars))
            eqns.append(eqn)
    return eqns[::-1]


def narrowed(jaxpr: Jaxpr) -> tuple[Jaxpr, list[bool]]:
    """The jaxpr without the inputs that it ignores, and which those that remain are.

    Each branch of a switch takes the operands of all. Tracing them all for each would be quadratic.
    """
    read = set(variables([*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.jaxpr.outvars]))
    used = [var in read for var in jaxpr.jaxpr.invars]
    if all(used):
        return jaxpr, used
    return jax_core.with_inputs(jaxpr, [var for var in jaxpr.jaxpr.invars if var in read]), used


def widened(jaxpr: Jaxpr, used: Sequence[bool], avals: Sequence[Aval]) -> Jaxpr:
    """The jaxpr with inputs of these types, of which its own are the `used` ones."""
    if all(used):
        return jaxpr
    own = iter(jaxpr.jaxpr.invars)
    return jax_core.with_inputs(
        jaxpr, [next(own) if flag else Var(aval) for flag, aval in zip(used, avals, strict=True)]
    )


def only(jaxpr: Jaxpr, positions: Sequence[int]) -> Jaxpr:
    """The part that computes some outputs, without the prints and checks that stand beside it."""
    outvars = [jaxpr.jaxpr.outvars[position] for position in positions]
    eqns = needed_eqns(jaxpr, outvars)
    effects = {effect for eqn in eqns for effect in eqn.effects} & set(jaxpr.effects)
    part = jax_core.with_body(jaxpr, eqns=eqns, outvars=outvars, effects=effects)
    if not effects:
        return part
    return interpreter.edit(part, lambda e: [e] if e.outvars or any(map(jax_core.is_ref_effect, e.effects)) else [])
