"""A `dispatch` whose index is an array. It computes what a `switch` over the experts would.

The function is traced once, on the whole batch and one expert's weights. All that reads those weights has to be
row-wise, and becomes the code for one lane. The rest runs on the batch, once for all experts.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn, aval_of
from statefx._cost.call_sites import Masking
from statefx._jaxpr import analysis, arrays, fragments, jaxprs, source, table
from statefx._jaxpr.interpreter import Values
from statefx._mesh import devices
from statefx._rows import batching, layouts
from statefx._rows.analysis import Analysis
from statefx._rows.split import Split
from statefx._state import lane_sites, types
from statefx._state.caller import Caller
from statefx._state.lane_sites import Lanes
from statefx._state.purity import Pure
from statefx._state.router import as_arrays
from statefx._state.traces import Flat

# From a lane's index, a function of an expert's weights and the lane's values, and those values, to the results.
OneLane = Callable[[jax.Array, Callable[..., Values], Values, Masking], Values]


def run(index: Any, fun: Callable[..., Any], stacked: Any, operands: tuple[Any, ...], one_lane: OneLane) -> Any:
    lanes, given = Lanes(jnp.shape(index)), as_arrays(operands, Pure())
    rows = Analysis(lanes.sizes, devices.differing_axes(index))
    with lanes.explaining_shapes():
        jaxpr, args, output = _traced(index, fun, stacked, operands, given)
    # The gradient of a dispatch recomputes all of its code, so a checkpoint in it has nothing left to do.
    jaxpr = fragments.spliced(jaxpr, lambda eqn: table.kind(eqn) in table.CALLS)
    is_array = list(map(types.is_array, output.leaves))
    weights = jaxpr.jaxpr.invars[len(args) :]

    labels = lambda: arrays.pick(output.labels("output"), is_array)
    lanes.check_results(jaxpr, [*args, *weights], jaxpr.jaxpr.outvars, given, labels, "fun")
    for j, aval in enumerate(jaxpr.out_avals):
        if not lanes.fits(aval.shape):
            raise lanes.misfit(labels()[j], "fun", aval.shape)
    split = Split(rows, jaxpr, [lanes.layout(aval.shape) for aval in jaxpr.out_avals], args, pinned=set(weights))
    if (eqn := split.stuck or _repeats_the_batch(split, args, given, lanes)) is not None:
        raise ValueError(
            f"fun would have to run every expert on every token: {eqn.primitive.name} at "
            f"{source.of(eqn, source.caller())} depends on an expert's weights, and it or its derivative mixes tokens, "
            "has an effect or is unknown to statefx. Move it out of fun. If each token can run by itself, pass a "
            "scalar index and put jax.vmap around the call."
        )

    batch, part = split.before_last_part(None, None, args), split.last_part()
    own = [each for each in part.inputs if set(weights).isdisjoint(jaxprs.variables([each.atom]))]
    avals = list(map(lanes.spread_type, jaxpr.out_avals))

    def one_expert(expert: Any, *values: Any) -> Values:
        by_atom = dict(zip(map(id, weights), jax.tree.leaves(expert)))
        known = dict(zip((each.key for each in own), values))
        inputs = [known[each.key] if each.key in known else by_atom[id(each.atom)] for each in part.inputs]
        return list(map(lanes.widened, batching.run_bare(part, inputs), part.outputs, avals))

    results = batching.each_lane(
        lambda index, values: one_lane(index, one_expert, values, lane_sites.masking([split])),
        jnp.reshape(index, lanes.sizes),
        [(batch[each.atom], each.layout) for each in own],
        [part],
    )
    return output.treedef.unflatten(arrays.place(map(lanes.as_result, results, avals), is_array, output.leaves))


def _traced(
    index: Any, fun: Callable[..., Any], stacked: Any, operands: tuple[Any, ...], given: Flat
) -> tuple[jax_core.Jaxpr, Values, Flat]:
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


def _repeats_the_batch(split: Split, args: Values, operands: Flat, lanes: Lanes) -> Eqn | None:
    """A step in which each lane would go over all the tokens, as for a statistic of the expert's activations."""
    given = filter(types.is_array, operands.leaves)
    tokens = {id(x): arrays.size(jax.typeof(x)) for x in given if layouts.places(lanes.layout(x.shape))}
    flags = [id(x) in tokens for x in args] + [False] * (len(split.jaxpr.in_avals) - len(args))
    from_tokens, least = analysis.dependents(split.jaxpr, flags), max(tokens.values(), default=0)
    for eqn, step in split.steps.items():
        for atom, layout in zip(eqn.invars, step.ins):
            is_shared = layout is not None and layouts.is_shared(layout) and jaxprs.variables([atom])
            if is_shared and atom in from_tokens and arrays.size(aval_of(atom)) >= least:
                return eqn
    return None
