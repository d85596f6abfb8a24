"""Makes traced branches into one conditional, over just the leaves on which they differ.

This does for statefx's primitive what `lax.switch` does before it binds `cond_p`: it gives all branches the same inputs
and the same output types. `_cond/rules.py` lists the primitive's rules, and `_cond/lowering_rule.py` lowers it.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from statefx._compat import jax_core, jax_settings
from statefx._compat.jax_core import Aval, Jaxpr, PyTree
from statefx._cond.conditional import Conditional, Port
from statefx._cost.call_sites import CallSite, digest
from statefx._cost.overrides import overrides
from statefx._jaxpr import analysis, arrays, fragments, jaxprs, source
from statefx._mesh import casts, collectives, devices
from statefx._state import types
from statefx._state.call import Call
from statefx._state.traces import Computed, Flat, Traced


class Result(NamedTuple):
    """The output, or one piece of state: its tree in each branch, all of one structure."""

    stem: str  # The prefix of its leaves' names, such as "output" or "model.count".
    values: Sequence[Flat]
    before: Flat | None  # The state's value before the conditional, or None for the output.
    names: Sequence[str] | None = None

    def labels(self) -> Sequence[str]:
        return self.names or self.values[0].labels(self.stem)

    def label(self, leaf: int) -> str:
        return self.labels()[leaf]


class _Slot(NamedTuple):
    """A leaf that depends on the branch, and so is an output of the primitive."""

    entry: int
    leaf: int
    values: Sequence[Any]
    aval: Aval


def join(
    call: Call, branches: Sequence[Traced], entries: Sequence[Result], names: Callable[[], Iterator[tuple[str, PyTree]]]
) -> list[Flat]:
    """Binds the conditional, and returns the value of each entry after it. `names` lists the state, for reports."""
    results = [Flat(list(entry.values[0].leaves), entry.values[0].treedef) for entry in entries]
    slots = [slot for e, entry in enumerate(entries) for slot in _slots(call, e, entry)]
    # In a `shard_map` the index may differ between devices. All that it chooses between must then be typed likewise.
    axes, differing = jax_core.varying(jax.typeof(call.index)), devices.differing_axes(call.index)
    # The operands are the union of what the branches close over or return unchanged.
    reads = [[*branch.consts, *_forwarded(slots, b)] for b, branch in enumerate(branches)]
    inputs = list({id(x): x for own in reads for x in own}.values())
    operands = [x if isinstance(x, jax.Ref) else arrays.vary(x, axes) for x in inputs]
    in_avals, identities = list(map(jax.typeof, operands)), list(map(id, inputs))

    def run(b: int, used: Sequence[bool], *args: Any) -> list[Any]:
        """Branch `b` as a function of the operands that it has `used`, with a result for each slot."""
        given = dict(zip(arrays.pick(identities, used), args))
        consts = (casts.retype(given[id(x)], jax.typeof(x)) for x in branches[b].consts)
        outs = jaxprs.run(branches[b].jaxpr, *consts)

        def value(x: Any, aval: Aval) -> Any:
            if types.is_scalar(x):
                x = types.as_dtype(x, aval.dtype)
            else:
                x = outs[x.position] if isinstance(x, Computed) else given[id(x)]
            return arrays.vary(arrays.conform(x, aval), axes)

        return [value(slot.values[b], slot.aval) for slot in slots]

    joined = []
    for b, label in enumerate(call.labels):
        used = list(map(set(map(id, reads[b])).__contains__, identities))
        jaxpr = jax_core.trace(functools.partial(run, b, used), arrays.pick(in_avals, used))
        _check_branch(call, jaxpr, label, differing)
        joined.append(jaxprs.widened(casts.keep_local(jaxpr, axes), used, in_avals))

    # A concrete index needs no primitive, unless `dispatch` may have set it past the last expert to mask a lane out.
    if isinstance(call.index, jax.core.Tracer) or not call.fields.get("is_clamped", True):
        site = CallSite(
            call.name,
            call.strategy,
            call.rates,
            call.source or source.caller(),
            digest(call.operation.kind + "-mask" * bool(call.masking), joined),
            overrides.value.plan,
            settings=jax_settings.current(lambda: any(map(analysis.has_64_bits, joined))),
            differs_along=differing,
            may_be_left_out=devices.may_be_left_out(),
            is_hinted=call.is_hinted,
            masking=call.masking,
        )
        cond = call.operation(branches=tuple(joined), site=site, **call.fields)
        # A `dispatch` that moves lanes along manual mesh axes need not send an operand that is replicated along them.
        moved = set(call.fields.get("manual_axes", ()))
        is_replicated = lambda x: bool(moved) and moved.isdisjoint(devices.differing_axes(x))
        ports = [Port(aval, (), x is call.index, is_replicated(x)) for aval, x in zip(in_avals, inputs)]
        cond = cond.rewired(joined, ports, cond.outputs)
        if overrides.value.recorder:
            labels = [entry.labels() for entry in entries]
            cond = _described(cond, inputs, {id(x): n for n, x in names()}, [labels[s.entry][s.leaf] for s in slots])
        outs = cond.bind(call.index, operands)
    else:
        # The index is known while tracing, so its branch simply runs here.
        taken = joined[int(call.index) if len(joined) > 1 else 0]
        outs = list(map(jnp.asarray, jaxprs.run(fragments.with_outputs(taken, taken.jaxpr.outvars), *operands)))
    for slot, out in zip(slots, outs):
        results[slot.entry].leaves[slot.leaf] = out
    return results


def _forwarded(slots: Sequence[_Slot], b: int) -> Iterator[Any]:
    """The arrays from outside that branch `b` returns unchanged. Python scalars become literals instead."""
    return (x for slot in slots if not isinstance(x := slot.values[b], Computed) and not types.is_scalar(x))


def _slots(call: Call, e: int, entry: Result) -> Iterator[_Slot]:
    """The leaves of entry `e` that must pass through the conditional. One that all branches share bypasses it."""
    same_tree = entry.before is not None and entry.before.treedef == entry.values[0].treedef
    for i, values in enumerate(zip(*(value.leaves for value in entry.values))):
        first = values[0]
        before = entry.before.leaves[i] if entry.before is not None and same_tree else None
        if all(x is first for x in values) and (first is before or isinstance(first, jax.Array)):
            continue
        label = functools.partial(entry.label, i)
        check_same_unless_arrays(call, values, label)
        if all(map(types.is_array, values)):
            yield _Slot(e, i, values, types.join(values, before, call.labels, label))


def check_same_unless_arrays(call: Call, values: Sequence[Any], label: Callable[[], str]) -> None:
    """Refuses a static leaf, such as a string, on which the branches disagree."""
    if all(map(types.is_array, values)):
        return
    first = values[0]
    for x, branch in zip(values, call.labels):
        if x is not first and (types.is_array(x) or types.is_array(first) or (x == first) is not True):
            raise TypeError(
                f"The branches give {label()} different values: {types.show(first)} in {call.labels[0]}, but "
                f"{types.show(x)} in {branch}. Only arrays and numbers can depend on the predicate."
            )


def _check_branch(call: Call, jaxpr: Jaxpr, label: str, axes: frozenset[Hashable]) -> None:
    collectives.refuse_between_devices(jaxpr, axes, label, "the predicate")
    # Only effects and loops are refused. For any other op that is unsafe to run untaken, such as an SVD, lowering
    # overrides the strategy and reports why.
    if call.strategy == "select" and (hazard := analysis.visible_hazard(jaxpr)):
        raise ValueError(
            f"strategy='select' runs every branch, but {label} has {hazard}, which must run only when that "
            "branch is taken. Use strategy='cond' or 'auto'."
        )


def _described(cond: Conditional, inputs: Sequence[Any], names: dict[int, str], writes: Sequence[str]) -> Conditional:
    """Names what is read and written. That walks the model, so it is done only for a report."""
    _, used = cond.pruned([True] * len(writes))
    reads = tuple(names.get(id(x)) or jax.typeof(x).str_short() for x in arrays.pick(inputs, used))
    return cond.replace(site=dataclasses.replace(cond.site, reads=reads, writes=tuple(writes)))
