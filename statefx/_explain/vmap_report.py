"""Tells what `vmap` computes once from what it computes for each lane."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from statefx._compat.jax_core import Jaxpr
from statefx._cost import work
from statefx._explain import batched_bodies, text
from statefx._jaxpr import arrays, jaxprs, source, table


@dataclasses.dataclass(frozen=True)
class Line:
    """The FLOPs of one line of source: those that all lanes share, and those of each lane."""

    source: str
    once_flops: float
    per_lane_flops: float


@dataclasses.dataclass(frozen=True, repr=False)
class VmapReport:
    """A call costs `once_flops + lanes * per_lane_flops`. A conditional counts as its most expensive branch.

    Attributes:
        lanes: The size of the mapped axis.
        once_flops: What is computed once for all lanes.
        per_lane_flops: What is computed for each.
        lines: The same for each line of source, with its `source`, most expensive first.
    """

    lanes: int
    once_flops: float
    per_lane_flops: float
    lines: list[Line]

    def to_dict(self) -> dict[str, Any]:
        """The fields, as values that JSON can hold."""
        return dataclasses.asdict(self)

    def _table(self) -> tuple[list[str], text.Rows]:
        lines = [*self.lines, Line("total", self.once_flops, self.per_lane_flops)]
        rows = [(text.location(x.source), f"{x.once_flops:,.0f}", f"{x.per_lane_flops:,.0f}") for x in lines]
        return ["line", "FLOPs once", f"FLOPs per lane (x{self.lanes})"], rows

    def __repr__(self) -> str:
        return text.table(*self._table())

    def _repr_html_(self) -> str:
        return text.html_table(*self._table())


def explain_vmap(fun: Callable[..., Any], in_axes: Any, *args: Any) -> VmapReport:
    """For `jax.vmap(fun, in_axes)(*args)`: which source lines run once, and which for each lane.

    >>> import jax.numpy as jnp, statefx
    >>> w, x = jnp.ones((8, 8)), jnp.ones((100, 8))
    >>> report = statefx.explain_vmap(lambda w, x: x @ (w @ w), (None, 0), w, x)
    >>> int(report.once_flops), int(report.per_lane_flops)
    (1024, 128)

    Nothing is run. To see a gradient or a nested `vmap`, put it inside `fun`.

    Args:
        fun: The function of one lane.
        in_axes: As for `jax.vmap`.
        *args: The arguments of the mapped function. Arrays may be `jax.ShapeDtypeStruct`s. A shared Python number
            counts as a scalar array, unless `fun` needs its value, as for a shape.

    Returns:
        A `VmapReport`, to print or to read.

    Raises:
        ValueError: If `in_axes` does not fit the arguments, maps none of them, or maps axes of different sizes.
    """
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    leaves, treedef = jax.tree.flatten(args)
    try:
        axes = treedef.flatten_up_to(jax.tree.broadcast(in_axes, args, is_leaf=lambda x: x is None))
        (lanes,) = {x.shape[axis] for x, axis in zip(leaves, axes) if axis is not None}
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(
            f"in_axes={in_axes!r} must be a tree prefix of the arguments, as for jax.vmap, "
            "and map at least one of them, over axes of one size."
        ) from error

    def trace(count: int, is_traced: Sequence[bool]) -> Jaxpr:
        def mapped(*traced: Any) -> Any:
            return jax.vmap(fun, in_axes)(*treedef.unflatten(arrays.place(traced, is_traced, leaves)))

        resized = [x if axis is None else _resized(x, axis, count) for x, axis in zip(leaves, axes)]
        return jax.make_jaxpr(mapped)(*arrays.pick(resized, is_traced))

    is_traced = [hasattr(x, "shape") for x in leaves]
    for i, x in enumerate(leaves):
        if isinstance(x, int | float | complex) and not is_traced[i]:
            is_traced[i] = True
            try:
                trace(2, is_traced)
            except Exception:  # `fun` needs the number itself. Any other error comes again below.
                is_traced[i] = False

    # What vmap itself does with one more lane is the answer, whatever its rules are.
    two, three = _by_line(trace(2, is_traced)), _by_line(trace(3, is_traced))
    lines = []
    for line, flops in three.items():
        per_lane = flops - two[line]
        if flops:
            lines.append(Line(line, max(flops - 3 * per_lane, 0), per_lane))
    lines.sort(key=lambda line: -(line.once_flops + lanes * line.per_lane_flops))
    return VmapReport(lanes, sum(x.once_flops for x in lines), sum(x.per_lane_flops for x in lines), lines)


def _resized(x: Any, axis: int, lanes: int) -> jax.ShapeDtypeStruct:
    shape = list(x.shape)
    shape[axis] = lanes
    return jax.ShapeDtypeStruct(shape, x.dtype)


def _by_line(jaxpr: Jaxpr, caller: str = "unknown") -> collections.Counter[str]:
    counts: collections.Counter[Any] = collections.Counter()
    for eqn in jaxpr.eqns:
        line = source.of(eqn, caller)
        bodies, repeats = jaxprs.children(eqn), work.repeats(eqn)
        if table.kind(eqn) is table.Kind.BRANCH:
            bodies, repeats = batched_bodies.on_all_lanes(eqn), 1
        inner = [_by_line(body, line) for body in bodies]
        if table.kind(eqn) in table.CONDITIONALS:
            inner = [max(inner, key=collections.Counter.total)]
        for part in inner:
            counts.update({key: value * repeats for key, value in part.items()})
        if not bodies:
            counts[line] += work.of_eqn(eqn).flops  # type: ignore[assignment]
    return counts
