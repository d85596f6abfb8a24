"""A `dispatch` whose index is an array. It computes what a `switch` over the experts would.

The function is traced once, on the whole batch and one expert's weights. All that reads those weights has to be
row-wise, and becomes the code for one lane. The rest runs on the batch, once for all experts.
"""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from statefx._compat import jax_binding, jax_core
from statefx._compat.jax_core import Eqn, Jaxpr, aval_of
from statefx._cost.call_sites import Masking
from statefx._jaxpr import analysis, arrays, fragments, interpreter, jaxprs, source, table
from statefx._jaxpr.interpreter import Values
from statefx._mesh import devices
from statefx._rows import batching, derivatives, layouts
from statefx._rows.analysis import Analysis
from statefx._rows.parts import Rows
from statefx._rows.split import Split
from statefx._state import lane_sites, types
from statefx._state.caller import Caller
from statefx._state.lane_sites import Lanes
from statefx._state.purity import Pure
from statefx._state.router import as_arrays
from statefx._state.traces import Flat

# From a lane's index, a function of an expert's weights and the lane's values, the stacked weights and those values,
# to the results.
OneLane = Callable[[jax.Array, Callable[..., Values], Values, Values, Masking], Values]


def run(index: Any, fun: Callable[..., Any], stacked: Any, operands: tuple[Any, ...], one_lane: OneLane) -> Any:
    lanes, given = Lanes(jnp.shape(index)), as_arrays(operands, Pure())
    rows = Analysis(lanes.sizes, devices.differing_axes(index))
    with lanes.explaining_shapes():
        jaxpr, args, output = _traced(index, fun, stacked, operands, given)
    # The gradient of a dispatch recomputes all of its code, so a checkpoint in it has nothing left to do.
    jaxpr = fragments.spliced(jaxpr, lambda eqn: table.kind(eqn) in table.CALLS)
    is_array = list(map(types.is_array, output.leaves))

    labels = lambda: arrays.pick(output.labels("output"), is_array)
    stacks = jax.tree.leaves(stacked)
    lanes.check_results(jaxpr, [*args, *jaxpr.jaxpr.invars[len(args) :]], jaxpr.jaxpr.outvars, given, labels, "fun")
    for j, aval in enumerate(jaxpr.out_avals):
        if not lanes.fits(aval.shape):
            raise lanes.misfit(labels()[j], "fun", aval.shape)

    with_lanes = {id(x) for x in given.leaves if types.is_array(x) and layouts.places(lanes.layout(x.shape))}
    tokens = [var for var, x in zip(jaxpr.jaxpr.invars, args) if id(x) in with_lanes]
    jaxpr, stacks = _with_prepared_weights(rows, jaxpr, args, stacks, tokens)
    weights = jaxpr.jaxpr.invars[len(args) :]
    split = Split(rows, jaxpr, [lanes.layout(aval.shape) for aval in jaxpr.out_avals], args, pinned=set(weights))
    if (eqn := split.stuck or _repeats_the_batch(split, tokens)) is not None:
        raise ValueError(
            f"fun would have to run every expert on every token: {eqn.primitive.name} at "
            f"{source.of(eqn, source.caller())} depends on an expert's weights, and it or its derivative mixes tokens, "
            "holds a random draw or an effect, or is unknown to statefx. Move that out of it. If each token can run by "
            "itself, pass a scalar index and put jax.vmap around the call."
        )
    results = _each_token(index, lanes, split, args, stacks, one_lane)
    return output.treedef.unflatten(arrays.place(results, is_array, output.leaves))


def _each_token(index: Any, lanes: Lanes, split: Split, args: Values, stacks: Values, one_lane: OneLane) -> Values:
    batch, part = split.before_last_part(None, None, args), split.last_part()
    weights = {id(var): i for i, var in enumerate(split.jaxpr.jaxpr.invars[len(args) :])}
    inputs = [(batch[each.atom], each.layout) for each in part.inputs if id(each.atom) not in weights]
    avals, count = list(map(lanes.spread_type, split.jaxpr.out_avals)), len(inputs)
    if any(id(each.atom) in weights and layouts.places(each.layout) for each in part.inputs):
        # An expert has a row for each position, as in a table of them, so a lane has to know its own.
        everywhere = tuple(layouts.Place(d, size) for d, size in enumerate(lanes.sizes))
        inputs += [(positions, everywhere) for positions in jnp.indices(lanes.sizes)]

    def one_expert(expert: Values, *values: Any) -> Values:
        given = iter(values[:count])

        def read(each: Rows) -> Any:
            if id(each.atom) not in weights:
                return next(given)
            weight = expert[weights[id(each.atom)]]
            return batching.own_part(weight, each.layout, values[count:]) if layouts.places(each.layout) else weight

        return list(map(lanes.widened, batching.run_bare(part, list(map(read, part.inputs))), part.outputs, avals))

    lane = lambda index, values: one_lane(index, one_expert, stacks, values, lane_sites.masking([split]))
    return list(map(lanes.as_result, batching.each_lane(lane, jnp.reshape(index, lanes.sizes), inputs, [part]), avals))


def _with_prepared_weights(
    rows: Analysis, jaxpr: Jaxpr, args: Values, stacks: Values, tokens: Collection[Var]
) -> tuple[Jaxpr, Values]:
    """Work on the weights alone that a lane cannot do is done first, for all experts, and gives further stacks.

    A quantiser whose backward rule clips the weights' gradient is such work.
    """
    inputs, setting = jaxpr.jaxpr.invars, rows.setting(jaxpr, args)
    weights = set(inputs[len(args) :])
    of_weights, of_tokens = (analysis.dependents(jaxpr, [x in own for x in inputs]) for own in (weights, tokens))

    def must_come_first(eqn: Eqn) -> bool:
        operands = set(jaxprs.variables(eqn.invars))
        if operands.isdisjoint(of_weights) or not operands.isdisjoint(of_tokens) or not eqn.outvars:
            return False
        is_stored_narrow = derivatives.is_narrow_cast(eqn) and aval_of(eqn.outvars[0]).dtype.itemsize > 1
        return not (is_stored_narrow and operands <= weights) and not rows.step(
            setting, eqn, [rows.shared] * len(eqn.outvars)
        )

    first = list(filter(must_come_first, jaxpr.eqns))
    prepared = [var for eqn in first for var in eqn.outvars]
    preparing = jaxprs.needed_eqns(jaxpr, prepared)
    if not first or any(map(jaxprs.must_keep_order, preparing)):
        return jaxpr, stacks
    consts = dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts))
    prepare = jax_binding.assemble(inputs, preparing, prepared, consts)
    more = jax.vmap(lambda *expert: interpreter.run(prepare, [*args, *expert], lambda *_: None))(*stacks)
    rest = [eqn for eqn in jaxpr.eqns if eqn not in first]
    return jax_binding.assemble([*inputs, *prepared], rest, jaxpr.jaxpr.outvars, consts), [*stacks, *more]


def _traced(
    index: Any, fun: Callable[..., Any], stacked: Any, operands: tuple[Any, ...], given: Flat
) -> tuple[Jaxpr, Values, Flat]:
    """A jaxpr of what `fun` closes over and then an expert's weights; those first values; and the output's form."""
    stacks, treedef = jax.tree.flatten(stacked)
    pure, outputs = Pure(), []
    caller = Caller(pure, {"fun": fun}, (stacked, *operands))

    def flat(*weights: Any) -> Values:
        with pure.branch():
            leaves, output = jax.tree.flatten(caller.call("fun", treedef.unflatten(weights), *given.tree()))
        outputs.append(Flat([0 if types.is_array(x) else x for x in leaves], output))  # No tracer may stay behind.
        return list(filter(types.is_array, leaves))

    avals = [expert_type(leaf, index) for leaf in stacks]
    return *pure.attempt(lambda: jax_core.trace_open(flat, avals, "fun")), outputs[-1]


def expert_type(stack: Any, index: Any) -> jax_core.Aval:
    """The type of `stack[index]` for one lane, which differs between devices wherever either of the two does."""
    aval = types.type_of(stack)
    aval = jax_core.with_varying(aval, jax_core.varying(aval) | jax_core.varying(jax.typeof(index)))
    return arrays.with_shape(aval, aval.shape[1:], aval.sharding.spec.partitions[1:])


def _repeats_the_batch(split: Split, tokens: Collection[Var]) -> Eqn | None:
    """A step in which each lane would go over all the tokens, as for a statistic of the expert's activations."""
    reads = [
        (eqn, atom, layout)
        for eqn, step in split.steps.items()
        for atom, layout in zip(eqn.invars, step.ins)
        if layout is not None and jaxprs.variables([atom])
    ]
    for operand in tokens:
        reached = analysis.dependents(split.jaxpr, [var is operand for var in split.jaxpr.jaxpr.invars])
        own = [(eqn, atom, layout) for eqn, atom, layout in reads if atom in reached]
        # An operand that no lane takes a part of may be a shared one, whose size is that of the lanes by chance.
        if any(layouts.places(layout) for _, _, layout in own):
            for eqn, atom, layout in own:
                if layouts.is_shared(layout) and arrays.size(atom.aval) >= arrays.size(operand.aval):
                    return eqn
    return None
