"""A conditional whose predicate is an array. It computes what `jnp.where` would, and skips the row-wise work.

A *lane* is one element of the mask, and work is *row-wise* if a lane's result needs only that lane's inputs. Each
function has been traced on the whole batch. What is not row-wise runs at once, outside the conditional, and that
includes all state and effects. The rest becomes a branch of a scalar conditional under `vmap`:

    y = when(mask, lambda x: x + dropout(mlp(x)), x)

    keep = bernoulli(key, x.shape)
    y = vmap(vmap(lambda m, x, keep: cond(m, lambda: x + keep * mlp(x), lambda: x)))(mask, x, keep)
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from statefx._compat import jax_core
from statefx._compat.jax_core import Atom, Aval, Jaxpr
from statefx._jaxpr import arrays, jaxprs, source
from statefx._jaxpr.interpreter import Values
from statefx._mesh import devices
from statefx._rows import batching, derivatives
from statefx._rows.analysis import Analysis
from statefx._rows.layouts import WHOLE, Need
from statefx._rows.parts import Part
from statefx._rows.split import Split
from statefx._state import junction, lane_sites, traces, types
from statefx._state.call import Call
from statefx._state.lane_sites import Lanes
from statefx._state.store import Key
from statefx._state.traces import WRITTEN, Computed, Flat, Traced


class _Branch(NamedTuple):
    """What is left of a function once its work on the batch is done."""

    output: Flat
    part: Part  # It gives the arrays of the output.
    inputs: Values


class Masked:
    """Takes the functions of one call in order, and then joins them."""

    def __init__(self, call: Call, operands: Flat, names: Sequence[str] | None) -> None:
        self._call = dataclasses.replace(call, source=call.source or source.caller())
        self._operands, self._names = operands, names
        self.lanes = Lanes(np.shape(call.index))
        self._analysis = Analysis(self.lanes.sizes, devices.differing_axes(call.index))
        self._branches: dict[int, _Branch] = {}
        self._splits: list[Split] = []

    def add(self, b: int, traced: Traced, output: Flat, before: Mapping[Key, Flat]) -> dict[Key, Any]:
        """Runs a function's work on the batch, and returns the state that it writes. `before` has the old values."""
        leaves = [*output.leaves, *(x for key in before for x in traced.trees[WRITTEN, key].leaves)]
        jaxpr, args = _with_outputs(traced, list(filter(types.is_array, leaves)))
        jaxpr, is_array = self._analysis.flat(jaxpr), list(map(types.is_array, output.leaves))
        labels = lambda: arrays.pick(self._names or output.labels("output"), is_array)
        results, written = jaxpr.jaxpr.outvars[: sum(is_array)], jaxpr.jaxpr.outvars[sum(is_array) :]
        self.lanes.check_results(jaxpr, args, results, self._operands, labels, self._call.labels[b])

        # The output has to be right only on the lanes that take this branch. The split works backwards from that.
        needs: list[Need] = [self.lanes.layout(jax_core.aval_of(atom).shape) for atom in results]
        needs += _needs_of_state(traced, before, jaxpr, written)
        split = Split(self._analysis, jaxpr, needs, args)
        self._splits.append(split)
        # Row-wise work in or before a scan or a checkpoint gets conditionals of its own, which `site` binds. The
        # row-wise work at the end is kept for `joined`, where all functions share one conditional.
        site = lane_sites.for_branch(self._call, b, [split])
        batch = split.before_last_part(site, self._live(b) if split.opened else None, args)
        part = split.last_part()
        self._branches[b] = _Branch(output, part, [batch[rows.atom] for rows in part.inputs])
        state = iter(split.in_full(batch, written))
        return {key: _with_arrays(traced.trees[WRITTEN, key], state).tree() for key in before}

    def _live(self, b: int) -> jax.Array:
        """Which lanes take branch `b`."""
        index = jnp.reshape(self._call.index, self.lanes.sizes)
        return index == b if index.dtype != bool else index if b else ~index

    def joined(self, names: Callable[[], Iterator[tuple[str, Any]]]) -> Flat:
        """Chooses each lane's output. The caller has checked that the functions' outputs have one structure."""
        branches = [self._branches[b] for b in range(len(self._branches))]
        outputs = [branch.output for branch in branches]
        entry = junction.Result("output", outputs, None, self._names)
        is_array = list(map(types.is_array, outputs[0].leaves))
        leaves = list(zip(*(output.leaves for output in outputs)))
        for i, values in enumerate(leaves):
            junction.check_same_unless_arrays(self._call, values, functools.partial(entry.label, i))
        fits = lambda x: self.lanes.fits(types.type_of(x).shape)
        # The weights of a module that all branches return have no lanes, and need no choosing.
        is_chosen = [flag and all(map(fits, each)) for flag, each in zip(is_array, leaves)]
        avals = [self._joined_type(leaves[i], functools.partial(entry.label, i)) for i in arrays.positions(is_chosen)]
        for i in arrays.positions(flag and not chosen for flag, chosen in zip(is_array, is_chosen)):
            self._refuse_differing(leaves[i], entry.label(i))

        labels = arrays.pick(entry.labels(), is_chosen)
        chosen = self._conditional(branches, arrays.pick(is_chosen, is_array), avals, labels, names)
        return Flat(arrays.place(chosen, is_chosen, outputs[0].leaves), outputs[0].treedef)

    def _conditional(
        self,
        branches: Sequence[_Branch],
        is_result: Sequence[bool],
        avals: Sequence[Aval],
        labels: Sequence[str],
        names: Callable[[], Iterator[tuple[str, Any]]],
    ) -> Values:
        """Binds the parts as the branches of one conditional, whose results are some of their outputs."""
        # An array that several branches read is one operand, so that a result can reuse its buffer.
        operands = {(id(x), rows.layout): x for each in branches for x, rows in zip(each.inputs, each.part.inputs)}

        def run(branch: _Branch, given: Mapping[Any, Any]) -> Values:
            own = [given[id(x), rows.layout] for x, rows in zip(branch.inputs, branch.part.inputs)]
            results = arrays.pick(zip(batching.run_bare(branch.part, own), branch.part.outputs), is_result)
            return [self.lanes.widened(x, rows, aval) for (x, rows), aval in zip(results, avals)]

        def lane_names(given: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
            known = {id(x): name for name, x in names()}
            return ((known[key], x) for (key, _), x in given.items() if key in known)

        def one_lane(index: jax.Array, values: Values) -> Values:
            given = dict(zip(operands, values))
            call = dataclasses.replace(self._call, index=index, masking=lane_sites.masking(self._splits))
            funs = (functools.partial(run, branch, given) for branch in branches)
            traced = list(map(lane_sites.branch, funs, call.labels))
            return lane_sites.join(call, traced, labels, functools.partial(lane_names, given))

        index = jnp.reshape(self._call.index, self.lanes.sizes)
        pairs = [(x, layout) for (_, layout), x in operands.items()]
        results = batching.each_lane(one_lane, index, pairs, [branch.part for branch in branches])
        return list(map(self.lanes.as_result, results, avals))

    def _joined_type(self, values: Sequence[Any], label: Callable[[], str]) -> Aval:
        """The type that `jnp.where` would give, which promotes dtypes and broadcasts sizes of 1."""
        avals = list(map(types.type_of, values))
        lead = max(avals, key=lambda aval: (aval.ndim, any(aval.sharding.spec.partitions)))
        shapes = [self.lanes.spread(aval.shape or (1,) * lead.ndim) for aval in avals]
        for b, shape in enumerate(shapes):
            if len(shape) != len(shapes[0]) or any(len(set(sizes) - {1}) > 1 for sizes in zip(*shapes[: b + 1])):
                raise TypeError(
                    f"The branches give {label()} shapes that do not broadcast: {types.show(values[0])} in "
                    f"{self._call.labels[0]}, but {types.show(values[b])} in {self._call.labels[b]}. "
                    "Give them one shape."
                )
        shape = tuple(next(iter(set(sizes) - {1}), 1) for sizes in zip(*shapes))
        dtype, is_weak = types.promoted(values, self._call.labels, label)
        return arrays.with_shape(lead, shape, lead.sharding.spec.partitions).update(dtype=dtype, weak_type=is_weak)

    def _refuse_differing(self, values: Sequence[Any], label: str) -> None:
        for aval, branch in zip(map(types.type_of, values), self._call.labels):
            if not self.lanes.fits(aval.shape) and any(x is not values[0] for x in values):
                raise self.lanes.misfit(label, branch, aval.shape)


def _needs_of_state(traced: Traced, before: Mapping[Key, Flat], jaxpr: Jaxpr, written: Sequence[Atom]) -> list[Need]:
    """State that a function reads and updates is needed whole.

    State that it only writes, such as a sown value, is often dropped later, and so must hold back no skipping. The
    split is told that it needs none of that, and `Split.in_full` computes it apart.
    """
    read = {id(x) for x, is_read in zip(traced.consts, jaxprs.narrowed(traced.jaxpr)[1]) if is_read}
    is_carried = [
        traced.trees[WRITTEN, key].treedef == old.treedef and not read.isdisjoint(map(id, old.leaves))
        for key, old in before.items()
        for _ in filter(types.is_array, traced.trees[WRITTEN, key].leaves)
    ]
    logs = arrays.pick(written, [not flag for flag in is_carried])
    can_repeat = all(map(derivatives.may_run_twice, jaxprs.needed_eqns(jaxpr, logs)))
    return [None if can_repeat and not flag else WHOLE for flag in is_carried]


def _with_outputs(traced: Traced, leaves: Sequence[Any]) -> tuple[Jaxpr, Values]:
    """A jaxpr with these leaves for its outputs, and its arguments. A leaf from outside the trace is one of those."""
    args = {id(x): x for x in [*traced.consts, *(x for x in leaves if not isinstance(x, Computed))]}
    body = traced.jaxpr.jaxpr
    variables = dict(zip(map(id, traced.consts), body.invars))
    extra = {key: Var(types.type_of(x)) for key, x in args.items() if key not in variables}
    variables |= extra
    outputs = [body.outvars[x.position] if isinstance(x, Computed) else variables[id(x)] for x in leaves]
    jaxpr = jax_core.with_signature(traced.jaxpr, [*body.invars, *extra.values()], outputs)
    return jaxpr, [*traced.consts, *(args[key] for key in extra)]


def _with_arrays(flat: Flat, values: Iterator[Any]) -> Flat:
    """`flat` with its computed leaves filled in. `values` has an entry for every array, computed or forwarded."""

    def leaf(x: Any) -> Any:
        value = next(values) if types.is_array(x) else x
        return traces.as_array(value, x.aval) if isinstance(x, Computed) else x

    return Flat(list(map(leaf, flat.leaves)), flat.treedef)
