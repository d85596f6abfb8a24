"""A rough count of what a jaxpr computes and moves on one device."""

import dataclasses
import math
from typing import Any

from statefx._jaxpr import analysis, jaxprs
from statefx._jaxpr.arrays import local_nbytes as nbytes
from statefx._jaxpr.arrays import local_size as size
from statefx._jaxpr.compat import Eqn, Jaxpr

# Below this, an array is not worth a finding or a change of plan.
LARGE = 1 << 20
# From this size on, a copy costs more than the means of avoiding it.
IN_PLACE = 1 << 16
# Up to this, a value shared by some lanes of nested vmaps is cheap to copy to each.
SPREADABLE = 1 << 11

_WHILE_TRIPS = 16  # A guess: the count is known only at run time.
_ELEMENTWISE = 8  # An elementwise operation takes as long as this many FLOPs of a matrix product.
_READS = frozenset({"slice", "dynamic_slice", "gather"})
_FREE = analysis.REARRANGES | {"stop_gradient", "iota", "random_wrap", "random_unwrap", "pad", "concatenate"}
_SLOW = dict.fromkeys(
    ["exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc", "erf_inv", "rsqrt", "sqrt"], 8
) | dict.fromkeys(
    ["sin", "cos", "tan", "atan2", "pow", "lgamma", "digamma", "igamma", "random_bits", "random_split", "sort"], 64
)
_FACTORISATIONS = frozenset({"cholesky", "lu", "qr", "eigh", "eig", "svd", "triangular_solve"})


@dataclasses.dataclass(frozen=True)
class Work:
    flops: float = 0.0
    effort: float = 0.0  # The FLOPs of a matrix product that would take as long.
    bytes: float = 0.0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.flops + other.flops, self.effort + other.effort, self.bytes + other.bytes)

    def __mul__(self, factor: float) -> "Work":
        return Work(self.flops * factor, self.effort * factor, self.bytes * factor)

    @property
    def is_expensive(self) -> bool:
        return self.flops >= 1e6 or self.bytes >= LARGE


def of_jaxpr(jaxpr: Jaxpr) -> Work:
    """Takes elementwise chains to be fused: they move only the jaxpr's own inputs and outputs."""
    boundary = {*jaxpr.jaxpr.invars, *jaxprs.variables(jaxpr.jaxpr.outvars)}
    total = Work()
    for eqn in jaxpr.eqns:
        work = of_eqn(eqn)
        if not work.bytes and not jaxprs.children(eqn):
            touched = boundary.intersection(jaxprs.variables([*eqn.invars, *eqn.outvars]))
            boundary -= touched
            work += Work(bytes=sum(nbytes(var.aval) for var in touched))
        total += work
    return total


def repeats(eqn: Eqn) -> float:
    """How often an equation runs its jaxprs."""
    if eqn.primitive.name == "statefx_branch":
        count: Any = math.prod(level.size for level in eqn.params["lanes"])
    else:
        count = {"scan": eqn.params.get("length"), "while": _WHILE_TRIPS}.get(eqn.primitive.name, 1)
    return count if isinstance(count, int) else 1


def of_eqn(eqn: Eqn) -> Work:
    name = eqn.primitive.name
    if inner := [of_jaxpr(child) for child in jaxprs.children(eqn)]:
        if name in ("cond", "statefx_branch"):
            inner = [max(inner, key=lambda work: work.effort + work.bytes)]
        return sum(inner, Work()) * repeats(eqn)
    ins, outs = [v.aval for v in eqn.invars], [v.aval for v in eqn.outvars]
    if name in _FREE or not outs:
        return Work()
    if name in _READS:
        return Work(bytes=2 * nbytes(outs[0]))
    if name in analysis.UPDATES:
        return Work(bytes=2 * sum(map(nbytes, ins[1:])))
    if flops := _matrix_flops(eqn, ins, outs[0]):
        return Work(flops, flops, sum(map(nbytes, ins + outs)))
    elements = max(map(size, ins + outs))
    return Work(elements, elements * _ELEMENTWISE * _SLOW.get(name, 1))


def _matrix_flops(eqn: Eqn, ins: list[Any], out: Any) -> float:
    name = eqn.primitive.name
    if not all(isinstance(d, int) for aval in ins for d in getattr(aval, "shape", ())):
        return 0
    if name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return 2 * size(out) * math.prod(ins[0].shape[d] for d in contracted)
    if name == "conv_general_dilated":
        features = ins[1].shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        return 2 * size(out) * size(ins[1]) / max(features, 1)
    if name in _FACTORISATIONS:
        return 4 * size(ins[-1]) * ins[0].shape[-1]
    return 5 * size(out) * math.log2(size(out) + 1) if name == "fft" else 0
