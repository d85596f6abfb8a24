"""Steps that run together, as a function of one lane."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from statefx._compat import jax_binding
from statefx._compat.jax_core import Atom, Aval, Eqn, Jaxpr, aval_of
from statefx._jaxpr import analysis
from statefx._jaxpr.interpreter import Values
from statefx._rows import layouts, steps
from statefx._rows.layouts import Layout
from statefx._rows.steps import Step


class Rows(NamedTuple):
    """A value of a jaxpr, and where the lanes lie in it."""

    atom: Atom
    layout: Layout

    @property
    def aval(self) -> Aval:
        return aval_of(self.atom)

    @property
    def key(self) -> tuple[int, Layout]:
        return id(self.atom), self.layout  # A literal cannot be hashed.


class Part(NamedTuple):
    """Some row-wise equations of a jaxpr, which can be called on one lane's slices of their inputs."""

    steps: Sequence[tuple[Eqn, Step]]
    inputs: Sequence[Rows]
    outputs: Sequence[Rows]

    def __call__(self, *values: Any) -> Values:
        """From one lane's part of each input, to its part of each output."""
        env = {rows.key: x for rows, x in zip(self.inputs, values, strict=True)}

        def read(atom: Atom, layout: Layout | None) -> Any:
            if layout is None:
                return steps.placeholder(aval_of(atom))
            return env[key] if (key := Rows(atom, layout).key) in env else atom.val  # type: ignore[union-attr]

        for eqn, step in self.steps:
            with jax_binding.as_if_at(eqn):
                results = step.run(list(map(read, eqn.invars, step.ins)))
            env.update(((id(var), own), x) for var, own, x in zip(eqn.outvars, step.outs, results) if own is not None)
        return [read(*rows) for rows in self.outputs]

    def values(self) -> Iterator[Rows]:
        """All that it reads and computes."""
        yield from self.inputs
        for eqn, step in self.steps:
            yield from (Rows(var, layout) for var, layout in zip(eqn.outvars, step.outs) if layout is not None)


def giving(outputs: Sequence[Rows], eqns: Sequence[Eqn], step_of: Callable[[Eqn, steps.Layouts], Step | None]) -> Part:
    """The steps that some outputs need. Where `step_of(eqn, layouts of its results)` has none, those are inputs."""
    wanted: dict[int, dict[Layout, Rows]] = {}
    found: list[tuple[Eqn, Step]] = []

    def want(rows: Rows) -> None:
        if not (isinstance(rows.atom, Literal) and _is_alike_in_all_lanes(rows)):
            wanted.setdefault(id(rows.atom), {})[rows.layout] = rows

    for rows in outputs:
        want(rows)
    for eqn in reversed(eqns):
        own = [list(wanted.get(id(var), ())) for var in eqn.outvars]
        # An equation runs once for each layout of its result, as for a constant that is broadcast and used twice.
        for turn in range(max(map(len, own), default=0)):
            outs = [each[turn] if turn < len(each) else None for each in own]
            if (step := step_of(eqn, outs)) is None:
                continue
            found.append((eqn, step))
            for var, layout in zip(eqn.outvars, outs):
                if layout is not None:
                    del wanted[id(var)][layout]
            for atom, layout in zip(eqn.invars, step.ins):
                if layout is not None:
                    want(Rows(atom, layout))
    return Part(found[::-1], [rows for each in wanted.values() for rows in each.values()], outputs)


def _is_alike_in_all_lanes(literal: Rows) -> bool:
    """Only zero is also its own sum over the lanes."""
    is_zero = analysis.is_zero(literal.atom, set())
    return layouts.is_shared(literal.layout) or (is_zero and not layouts.places(literal.layout))


class Code(NamedTuple):
    """All of a jaxpr for one lane. Like a step, it takes and gives a placeholder for what is not read."""

    jaxpr: Jaxpr
    part: Part
    ins: steps.Layouts
    outs: steps.Layouts

    def __call__(self, *args: Any) -> Values:
        body = self.jaxpr.jaxpr
        given: dict[Atom, Any] = dict(zip([*body.constvars, *body.invars], [*self.jaxpr.consts, *args], strict=True))
        results = iter(self.part(*(given[rows.atom] for rows in self.part.inputs)))
        avals = self.jaxpr.out_avals
        return [steps.placeholder(aval) if own is None else next(results) for aval, own in zip(avals, self.outs)]


def as_code(jaxpr: Jaxpr, part: Part, outs: steps.Layouts) -> Code | None:
    """None unless the part reads only the jaxpr's inputs, each in one layout, and constants that all lanes share."""
    ins: dict[Atom, Layout | None] = dict.fromkeys(jaxpr.jaxpr.invars)
    for atom, layout in part.inputs:
        if isinstance(atom, Literal) or not (atom in ins or atom in jaxpr.jaxpr.constvars):
            return None
        if atom in ins and ins[atom] is None:
            ins[atom] = layout
        elif atom in ins or not layouts.is_shared(layout):
            return None
    return Code(jaxpr, part, list(ins.values()), outs)
