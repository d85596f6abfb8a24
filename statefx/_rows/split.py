"""Splits a jaxpr into the work that runs on the whole batch, and the row-wise work that only some lanes need.

Going back from the outputs, each value gets a `Need`. An equation is row-wise if all that read it want the same rows,
and its rule allows that. Any other equation needs its operands whole, and so does all that comes before it.

    keys, values = project(x)                   whole: attention reads them for every query
    y = x + attend(project(x), keys, values)    whole, but for the last addition
    keep = bernoulli(key, y.shape)              whole: the numbers depend on the shape
    z = y + keep * mlp(y)                       row-wise

A scan, a checkpoint or a `shard_map` that is only partly row-wise is *opened*: it runs on the batch, and its body is
split in turn. Row-wise work before such an equation forms an earlier stage, which is a conditional of its own:

    h = mlp(x)                                  stage 1, row-wise; its dead lanes get zeros
    h = scan(layer_with_dropout, h)             stage 0, opened
    y = x + h                                   stage 0, row-wise

Work that lanes share stays on the batch. Only inside an equation that is row-wise as a whole does it go with the lanes.
"""

import collections
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
from jax.extend.core import Literal, Var

from statefx._compat import jax_binding, jax_core
from statefx._compat.jax_core import Atom, Eqn, Jaxpr, aval_of
from statefx._jaxpr import analysis as dataflow
from statefx._jaxpr import arrays, interpreter, jaxprs, table
from statefx._jaxpr.interpreter import Values
from statefx._jaxpr.table import Kind
from statefx._rows import layouts, nests, parts, shards
from statefx._rows.analysis import Analysis, is_pure
from statefx._rows.layouts import WHOLE, Layout, Need
from statefx._rows.parts import Part, Rows
from statefx._rows.steps import Layouts, Step

# From the live lanes, a part and its inputs, to its outputs for the batch. They are zero on the other lanes.
Site = Callable[[jax.Array, Part, Values], Values]

_OPENED = {Kind.CALL, Kind.SCAN, Kind.CHECKPOINT, Kind.COND, Kind.BRANCH}
_RELABELS = {Kind.BROADCAST, Kind.REARRANGE, Kind.VARY}


class Opened(NamedTuple):
    """An equation that runs on the batch, but needs only the live rows of some operands."""

    ins: Sequence[Need]
    run: Callable[..., Values]  # Takes the operands, then `live` and `site`.
    bodies: Sequence["Split"] = ()


class Split:
    """How each equation of one jaxpr runs: in `steps` for one lane, `opened`, or `whole`.

    Args:
        analysis: Knows the shape of the lanes, and how an equation runs on one of them.
        jaxpr: Must have its calls of jitted functions inlined.
        needs: For each output, how much of it must be right.
        args: The inputs, if they are known. Constants among them can show that an index counts the rows.
        pinned: For `dispatch`: inputs that exist only inside a lane, as an expert's weights do. What reads them is all
            row-wise, or else it is `stuck`.
        zero: For `rewrite`: values that are zero on the dead lanes, so that their live rows give all of them.
        guards: For `rewrite`: equations that are known to read only the live rows of some operands.
    """

    def __init__(
        self,
        analysis: Analysis,
        jaxpr: Jaxpr,
        needs: Sequence[Need],
        args: Sequence[Any] = (),
        *,
        pinned: Collection[Var] = (),
        zero: Mapping[Var, Layout] = {},
        guards: Mapping[Eqn, Sequence[Need]] = {},
    ) -> None:
        self.analysis, self.jaxpr, self.needs = analysis, jaxpr, needs
        reached = dataflow.dependents(jaxpr, [var in pinned for var in jaxpr.jaxpr.invars]) if pinned else ()
        self._setting = analysis.setting(jaxpr, args)._replace(pinned=reached)
        self._step = functools.partial(analysis.step, self._setting)
        self._zero, self._guards = zero, guards
        self.steps: dict[Eqn, Step] = {}
        self.opened: dict[Eqn, Opened] = {}
        self.whole: list[Eqn] = []  # From the last to the first.
        self.stuck: Eqn | None = None
        self.wanted: dict[Var, Need] = {}
        # Stages count back from 0. In each, the work on the batch comes first, and then the row-wise work.
        self.stage_of: dict[Eqn, int] = {}
        self._readers: dict[Var, list[Eqn]] = collections.defaultdict(list)
        self._walk_back()

    # Deciding.

    def _walk_back(self) -> None:
        self._want(self.jaxpr.jaxpr.outvars, self.needs)
        next_effect = 0
        for eqn in reversed(self.jaxpr.eqns):
            outs = [self._zero.get(var, WHOLE) if need is WHOLE else need for var, need in self._wanted_of(eqn)]
            has_effects = _has_effects(eqn)
            if all(need is None for need in outs) and not has_effects:
                continue
            ins = self._decide(eqn, outs)
            self._want(eqn.invars, ins)
            readers = (reader for var in eqn.outvars for reader in self._readers[var])
            # Row-wise work comes last in a stage, so a reader on the batch puts it in the stage before.
            is_later = lambda reader: eqn in self.steps and reader not in self.steps  # noqa: B023
            stages = (self.stage_of[each] + 1 if is_later(each) else self.stage_of[each] for each in readers)
            self.stage_of[eqn] = max(stages, default=0)
            if has_effects:
                self.stage_of[eqn] = next_effect = max(self.stage_of[eqn], next_effect)
            for var in jaxprs.variables(arrays.pick(eqn.invars, [need is not None for need in ins])):
                self._readers[var].append(eqn)

    def _wanted_of(self, eqn: Eqn) -> list[tuple[Var, Need]]:
        return [(var, self.wanted.get(var)) for var in eqn.outvars]

    def _want(self, atoms: Sequence[Atom], needs: Sequence[Need]) -> None:
        for atom, need in zip(atoms, needs, strict=True):
            if not isinstance(atom, Literal):
                self.wanted[atom] = layouts.joined(self.wanted.get(atom), need)

    def _decide(self, eqn: Eqn, outs: list[Need]) -> Sequence[Need]:
        """Records how the equation runs, and returns what it needs of its operands."""
        is_pinned = self._setting.pins(eqn)
        wanted = [need for need in outs if need is not None]
        # Work that several lanes share is done once, on the batch, unless it cannot be.
        is_own = [need is not WHOLE and (is_pinned or layouts.is_full(need)) for need in wanted]
        may_be_step = bool(is_own) and all(is_own) and (is_pinned or eqn not in self._on_batch)
        if may_be_step and (step := self._step(eqn, cast(Layouts, outs))):
            self.steps[eqn] = step
            return step.ins
        if is_pinned:
            self.stuck = self.stuck or eqn
        elif eqn in self._guards:
            self.opened[eqn] = Opened(self._guards[eqn], lambda values, **_: interpreter.bind(eqn, values))
        elif any(is_own) and not self._setting.pinned and (opened := self._open(eqn, outs)):
            self.opened[eqn] = opened
        if eqn in self.opened:
            return self.opened[eqn].ins
        self.whole.append(eqn)
        return [WHOLE] * len(eqn.invars)

    @functools.cached_property
    def _on_batch(self) -> set[Eqn]:
        """Row-wise equations that are better left on the batch.

        Turning random bits into a dropout mask is fused with drawing them, and leaves less to fetch and to save. A
        sharding that is put on an input tells the compiler where the lanes lie.
        """
        found, inputs = set(), set(self.jaxpr.jaxpr.invars)
        noise: set[Var] = set()
        for eqn in self.jaxpr.eqns:
            large = [atom for atom in jaxprs.variables(eqn.invars) if arrays.size(atom.aval) > 1]
            is_drawn = table.kind(eqn) is Kind.RANDOM and not large
            if is_drawn or (large and noise.issuperset(large) and table.kind(eqn) in table.FUSED):
                noise.update(eqn.outvars)
                found.add(eqn)
            elif _is_sharding(eqn) and inputs.issuperset(large):
                found.add(eqn)
        return found

    def _open(self, eqn: Eqn, outs: Sequence[Need]) -> Opened | None:
        nest, kind = nests.of(eqn), table.kind(eqn)
        if nest is None or eqn.params.get("lanes") or not interpreter.can_open(eqn) or not is_pure(eqn):
            return None
        if jax_core.checks_varying() and any(
            need not in (None, WHOLE) and not self.analysis.differs_along <= jax_core.varying(aval_of(var))
            for var, need in zip(eqn.outvars, outs)
        ):
            return None  # Each device would fill other rows of a value that all are to agree on.
        opened = self._open_shards(eqn, outs) if kind is Kind.SHARD_MAP else None
        opened = self._open_nest(eqn, nest, outs) if kind in _OPENED else opened
        return opened if opened and any(body.skips_work() for body in opened.bodies) else None

    def _open_nest(self, eqn: Eqn, nest: nests.Nest, outs: Sequence[Need]) -> Opened:
        needs: dict[nests.Port, Need] = {nests.STEERING: WHOLE}
        for end, need in zip(nest.results, outs):
            if need is not None and need is not WHOLE:
                is_inside = all(place.dim not in end.outer_dims for place in layouts.places(need))
                need = layouts.without_dims(need, end.outer_dims) if is_inside else WHOLE
            needs[end.port] = layouts.joined(needs.get(end.port), need)
        bodies: dict[Any, Split] = {}

        def inputs_for(body: Jaxpr, wanted: list[Need]) -> Sequence[Need]:
            if body.jaxpr not in bodies or bodies[body.jaxpr].needs != wanted:
                bodies[body.jaxpr] = Split(self.analysis, self.analysis.flat(body), wanted)
            return bodies[body.jaxpr].input_needs()

        def outside(end: nests.End) -> Need:
            need = needs.get(end.port)
            return need if need is None or need is WHOLE else layouts.with_dims(need, end.outer_dims)

        def run(values: Values, live: jax.Array, site: Site) -> Values:
            masked = lambda body: functools.partial(bodies[body.jaxpr].on_batch, site, live)
            return interpreter.reopen(eqn, values, masked)

        needs = nest.settled(needs, inputs_for)
        return Opened(list(map(outside, nest.operands)), run, list(bodies.values()))

    def _open_shards(self, eqn: Eqn, outs: Sequence[Need]) -> Opened | None:
        by_rows = {j: need for j, need in enumerate(outs) if need is not None and need is not WHOLE}
        shares = shards.Shares.of(eqn, self.analysis.lanes, *next(iter(by_rows.items())))
        if shares is None:
            return None
        fits = lambda spec, atom, layout: shares.fits(spec, aval_of(atom).shape, layout)
        inside = {j: shares.local(x) for j, x in by_rows.items() if fits(eqn.params["out_specs"][j], eqn.outvars[j], x)}
        splitting = (name for names in shares.axes for name in names)
        # Without types that tell, any axis of the `shard_map` has to be taken for one along which devices differ.
        differing = splitting if eqn.params["check_vma"] else eqn.params["newly_manual_axes"]
        local = Analysis(shares.local_lanes, self.analysis.differs_along.union(differing))
        with shards.inside(eqn):
            needs = [inside.get(j, None if need is None else WHOLE) for j, need in enumerate(outs)]
            body = Split(local, local.flat(jaxprs.children(eqn)[0]), needs)

        def outside(spec: jax.P, atom: Atom, need: Need) -> Need:
            if need is None or need is WHOLE:
                return need
            layout = shares.whole(need)
            return layout if layouts.is_full(layout) and fits(spec, atom, layout) else WHOLE

        ins = list(map(outside, eqn.params["in_specs"], eqn.invars, body.input_needs()))
        run = lambda values, live, site: shares.mapped(eqn, functools.partial(body.on_batch, site), live, values)
        return Opened(ins, run, [body])

    # What was decided.

    def input_needs(self) -> list[Need]:
        return list(map(self.wanted.get, self.jaxpr.jaxpr.invars))

    def skips_work(self) -> bool:
        return any(table.of(eqn).effort != 0 for eqn in self.steps) or any(x.bodies for x in self.opened.values())

    def part(self, stage: int, outputs: Sequence[Rows]) -> Part:
        """The row-wise work of a stage. It repeats what only relabels a value, which would otherwise be copied."""

        def step_of(eqn: Eqn, outs: Layouts) -> Step | None:
            if eqn in self.steps:
                return self.steps[eqn] if self.stage_of[eqn] == stage else None
            is_free = table.kind(eqn) in _RELABELS or (table.kind(eqn) is Kind.SLICE and outs == [self.analysis.shared])
            return self._step(eqn, outs) if is_free and not _is_sharding(eqn) else None

        return parts.giving(outputs, self.jaxpr.eqns, step_of)

    def stage_part(self, stage: int, eqns: Sequence[Eqn]) -> Part:
        """The row-wise work of a stage, with an output for each value that is returned or is read outside that work."""
        returned = set(jaxprs.variables(self.jaxpr.jaxpr.outvars))
        is_outside = lambda reader: reader not in self.steps or self.stage_of[reader] != stage
        outputs = [
            Rows(var, layout)
            for eqn in filter(self.steps.__contains__, eqns)
            for var, layout in zip(eqn.outvars, self.steps[eqn].outs)
            if layout is not None and (var in returned or any(map(is_outside, self._readers[var])))
        ]
        return self.part(stage, outputs)

    def last_part(self) -> Part:
        """The row-wise work of stage 0, which computes the jaxpr's outputs that are not needed whole."""
        pairs = zip(self.jaxpr.jaxpr.outvars, self.needs)
        return self.part(0, [Rows(atom, need) for atom, need in pairs if need is not None and need is not WHOLE])

    # Running.

    def before_last_part(self, site: Any, live: jax.Array | None, args: Sequence[Any]) -> "Batch":
        """Runs everything but the row-wise work of stage 0. `site` and `live` matter only if an equation is opened."""
        batch = Batch(self.jaxpr, args)
        for stage, eqns in self.stages():
            self.run_on_batch(eqns, batch, site, live)
            if stage:
                self.run_rows(stage, eqns, batch, site, live)
        return batch

    def on_batch(self, site: Site, live: jax.Array, *args: Any) -> Values:
        """The outputs. Each is right as far as it is needed."""
        batch = self.before_last_part(site, live, args)
        self.run_rows(0, [eqn for eqn in self.jaxpr.eqns if self.stage_of.get(eqn) == 0], batch, site, live)
        return arrays.conform_all(list(map(batch.or_zeros, self.jaxpr.jaxpr.outvars)), self.jaxpr.out_avals)

    def stages(self) -> Iterator[tuple[int, list[Eqn]]]:
        by_stage = collections.defaultdict(list)
        for eqn in filter(self.stage_of.__contains__, self.jaxpr.eqns):
            by_stage[self.stage_of[eqn]].append(eqn)
        return iter(sorted(by_stage.items(), reverse=True))

    def run_on_batch(self, eqns: Sequence[Eqn], batch: "Batch", site: Site, live: Any) -> None:
        for eqn in eqns:
            if eqn in self.opened:
                batch.run(eqn, functools.partial(self.opened[eqn].run, live=live, site=site))
            elif eqn not in self.steps:
                batch.run(eqn)

    def run_rows(self, stage: int, eqns: Sequence[Eqn], batch: "Batch", site: Site, live: Any) -> None:
        if (part := self.stage_part(stage, eqns)).outputs:
            results = site(live, part, [batch[rows.atom] for rows in part.inputs])
            batch.update(zip((rows.atom for rows in part.outputs), results))

    def in_full(self, batch: "Batch", atoms: Sequence[Atom]) -> Values:
        """Further values, on all lanes. This repeats row-wise work, which the compiler drops if nothing reads them."""
        is_whole = {var for eqn in self.whole for var in eqn.outvars}
        is_whole.update(var for eqn in self.opened for var in eqn.outvars if self.wanted.get(var) is WHOLE)
        again, missing, eqns = batch.copy(), set(jaxprs.variables(atoms)) - is_whole, []
        for eqn in reversed(self.jaxpr.eqns):
            if not missing.isdisjoint(eqn.outvars):
                missing.update(set(jaxprs.variables(eqn.invars)) - is_whole)
                eqns.append(eqn)
        for eqn in reversed(eqns):
            again.run(eqn)
        return [again[atom] for atom in atoms]


class Batch:
    """The values of a jaxpr that have been computed for the batch."""

    def __init__(self, jaxpr: Jaxpr, args: Sequence[Any]) -> None:
        self._jaxpr = jaxpr
        self._values = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], [*jaxpr.consts, *args]))

    def __getitem__(self, atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else self._values[atom]

    def or_zeros(self, atom: Atom) -> Any:
        """Zeros stand in for a value that nothing needs."""
        return self[atom] if isinstance(atom, Literal) or atom in self._values else arrays.zeros(aval_of(atom))

    def update(self, values: Any) -> None:
        self._values.update(values)

    def copy(self) -> "Batch":
        other = Batch(self._jaxpr, ())
        other.update(self._values)
        return other

    def run(self, eqn: Eqn, fun: Callable[[Values], Values] | None = None) -> None:
        with jax_binding.as_if_at(eqn):
            values = list(map(self.or_zeros, eqn.invars))
            self.update(zip(eqn.outvars, interpreter.bind(eqn, values) if fun is None else fun(values)))


def _has_effects(eqn: Eqn) -> bool:
    """Naming a mesh axis counts as an effect in JAX, but need not keep its turn."""
    takes_refs = not all(isinstance(atom.aval, jax.core.ShapedArray) for atom in eqn.invars)
    return takes_refs or any(map(jax_core.is_observable, eqn.effects))


def _is_sharding(eqn: Eqn) -> bool:
    return eqn.primitive.name in (table.RESHARD, "sharding_constraint")
