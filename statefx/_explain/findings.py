"""What a step's jaxpr shows, whether or not it uses statefx."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statefx._cond import lanewise
from statefx._cond.conditional import PRIMITIVE_NAME
from statefx._cost import work
from statefx._explain import report
from statefx._jaxpr import arrays, compat, jaxprs, source
from statefx._jaxpr.compat import Aval, Jaxpr

_KEEPS = {
    "dynamic_update_slice",
    "scatter",
    "scatter-add",
    "scatter-sub",
    "scatter-mul",
    "scatter-min",
    "scatter-max",
    "select_n",
    "copy",
    "reshape",
    "sharding_constraint",
    "reshard",
    "optimization_barrier",
}


def shape_of(aval: Aval) -> str:
    return f"{aval.dtype}[{','.join(map(str, aval.shape))}]"


def wastes_work(total: work.Work, lanes: int) -> bool:
    """Whether skipping would pay: much work in all, and more than a few operations for each lane."""
    return total.is_expensive and (total.flops >= 256 * lanes or total.bytes >= 4096 * lanes)


def _all_jaxprs(jaxpr: Jaxpr, batched: Collection[Any] = (), repeats: float = 1) -> Iterator[tuple[Jaxpr, float]]:
    """The branches of the `batched` sites are given as they will be lowered, under `vmap`."""
    yield jaxpr, repeats
    for eqn in jaxpr.eqns:
        children, times = jaxprs.children(eqn), work.repeats(eqn)
        if eqn.primitive.name == PRIMITIVE_NAME and eqn.params["site"] in batched:
            children, times = lanewise.on_all_lanes(eqn), 1
        for child in children:
            yield from _all_jaxprs(child, batched, repeats * times)


def selects(jaxpr: Jaxpr, batched: Collection[Any]) -> list[report.Select]:
    """A batched `lax.cond` compares its index with each branch, runs them all, and selects by the index."""
    found: dict[str, report.Select] = {}
    for body, repeats in _all_jaxprs(jaxpr, batched):
        producers = jaxprs.producers(body)
        for end, eqn in enumerate(body.eqns):
            if eqn.primitive.name != "select_n" or compat.aval_of(eqn.invars[0]).dtype != jnp.int32:
                continue
            if not jaxprs.variables(eqn.invars[:1]) or not compat.made_in_lax_cond(eqn):
                continue
            index = eqn.invars[0]
            if index in producers and producers[index].primitive.name == "broadcast_in_dim":
                index = producers[index].invars[0]
            start = next(
                (i for i, e in enumerate(body.eqns[:end]) if e.primitive.name == "eq" and e.invars[0] is index), end
            )
            inside = (e for e in body.eqns[start:end] if e.primitive.name != "select_n")
            total = sum(map(work.of_eqn, inside), work.Work()) * repeats
            lanes, line = arrays.size(index.aval), source.of(eqn)
            if line not in found or total.flops > found[line].flops:
                found[line] = report.Select(line, lanes, total.flops, wastes_work(total, int(lanes * repeats)))
    return sorted(found.values(), key=lambda select: -select.flops)


def returned(jaxpr: Jaxpr, positions: Sequence[int]) -> dict[int, bool]:
    """Which of these inputs become an output of their type, and whether by being mostly kept."""
    flows = _flows(jaxpr, [{i: True} if i in positions else {} for i in range(len(jaxpr.in_avals))])
    found: dict[int, bool] = {}
    for flow, aval in zip(flows, jaxpr.out_avals):
        _merge(found, {i: kept for i, kept in flow.items() if shape_of(jaxpr.in_avals[i]) == shape_of(aval)})
    return found


def _merge(into: dict[int, bool], flow: dict[int, bool]) -> None:
    into.update({i: kept or into.get(i, False) for i, kept in flow.items()})


def _flows(jaxpr: Jaxpr, inputs: Sequence[dict[int, bool]]) -> list[dict[int, bool]]:
    """For each output, the arguments that it descends from through values of one size."""
    flows = dict(zip(jaxpr.jaxpr.invars, inputs))

    def read(atom: Any) -> dict[int, bool]:
        return flows.get(atom, {}) if jaxprs.variables([atom]) else {}

    for eqn in jaxpr.eqns:
        ins = list(map(read, eqn.invars))
        if not any(ins):
            continue
        outs: list[dict[int, bool]] = [{} for _ in eqn.outvars]
        bodies = [body for body in jaxprs.children(eqn) if len(body.out_avals) == len(outs)]
        for body in bodies:  # Each takes the last operands: an index or a loop's test comes first.
            for out, flow in zip(outs, _flows(body, ins[len(ins) - len(body.in_avals) :])):
                _merge(out, flow)
        if not bodies and eqn.primitive.name not in ("dot_general", "conv_general_dilated"):
            for out, var in zip(outs, eqn.outvars):
                for flow, operand in zip(ins, eqn.invars):
                    if arrays.nbytes(operand.aval) == arrays.nbytes(var.aval):
                        _merge(out, {i: kept and eqn.primitive.name in _KEEPS for i, kept in flow.items()})
        flows.update(zip(eqn.outvars, outs))
    return list(map(read, jaxpr.jaxpr.outvars))


def constants(jaxpr: Jaxpr) -> list[report.Array]:
    remedy = (
        "Pass it as an argument, or let statefx.hoist_constants do so. Where it must stay hidden, "
        "statefx.constant stops the compiler from folding it."
    )
    found = {}
    for body, _ in _all_jaxprs(jaxpr):
        for var, value in zip(body.jaxpr.constvars, body.consts):
            if arrays.nbytes(var.aval) >= work.LARGE and isinstance(var.aval, jax.core.ShapedArray):
                line = next((source.of(eqn) for eqn in body.eqns if any(v is var for v in eqn.invars)), "unknown")
                found[id(value)] = report.Array(line, shape_of(compat.aval_of(var)), arrays.nbytes(var.aval), remedy)
    return sorted(found.values(), key=lambda array: -array.bytes)


def residuals(jaxpr: Jaxpr) -> list[report.Array]:
    """What one scan stacks for another that runs the other way."""
    remedy = "Put the loop's body under jax.checkpoint, so that only its carry is saved at each step."
    found = []
    for body, _ in _all_jaxprs(jaxpr):
        scans = [eqn for eqn in body.eqns if eqn.primitive.name == "scan"]
        for eqn in scans:
            opposite = (other for other in scans if other.params["reverse"] != eqn.params["reverse"])
            consumed = {var for other in opposite for var in jaxprs.variables(other.invars)}
            (step,), (_, carries) = jaxprs.children(eqn), compat.scan_counts(eqn)
            producers = jaxprs.producers(step)
            for var, inner in list(zip(eqn.outvars, step.jaxpr.outvars))[carries:]:
                if var in consumed and arrays.nbytes(var.aval) >= work.IN_PLACE:
                    maker = producers.get(inner, eqn) if jaxprs.variables([inner]) else eqn
                    found.append(
                        report.Array(source.of(maker), shape_of(compat.aval_of(var)), arrays.nbytes(var.aval), remedy)
                    )
    return sorted(found, key=lambda array: -array.bytes)
