"""The shardings that a module states: those of its arguments, and the constraints near a value."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.mlir import ir

_FARTHEST = 100  # Operations to look back over, so that lowering stays linear in the size of a step.


class Stated(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[tuple[str, ...], ...]  # For each dimension, the mesh axes that split it.
    is_integral: bool  # Such as tokens and masks are, and weights are not.
    mesh: tuple[tuple[str, int], ...]


def of_arguments(module: ir.Module) -> list[Stated]:
    main = ir.SymbolTable(module.operation)["main"]
    if "arg_attrs" not in main.attributes:
        return []
    found = map(_stated, main.regions[0].blocks[0].arguments, map(str, main.attributes["arg_attrs"]))
    return list(dict.fromkeys(filter(None, found)))


def behind(values: Sequence[ir.Value]) -> Iterator[Stated]:
    """The constraints on what these values are computed from, nearest first."""
    waiting = collections.deque(values)
    seen: set[ir.Operation] = set()
    while waiting and len(seen) < _FARTHEST:
        if isinstance(value := waiting.popleft(), ir.OpResult) and (op := value.owner.operation) not in seen:
            seen.add(op)
            if op.name == "sdy.sharding_constraint" and (stated := _stated(value, str(op.attributes["sharding"]))):
                yield stated
            waiting += op.operands


def _stated(value: ir.Value, attribute: str) -> Stated | None:
    """Reads `#sdy.sharding<mesh<["x"=2]>, [{"x"}, {}]>`. A dimension with a `?` is left to the compiler."""
    match = re.search(r"#sdy\.sharding<mesh<\[(.*?)\].*?>, \[(.*?)\]", attribute)
    if match is None or not isinstance(value.type, ir.RankedTensorType):
        return None
    dims = re.findall(r"\{(.*?)\}", match[2])
    if "?" in match[2] and '"' not in match[2]:
        return None
    mesh = tuple((name, int(size)) for name, size in re.findall(r'"(.*?)"=(\d+)', match[1]))
    axes = tuple(tuple(re.findall(r'"(.*?)"', dim)) for dim in dims)
    return Stated(tuple(value.type.shape), axes, isinstance(value.type.element_type, ir.IntegerType), mesh)
