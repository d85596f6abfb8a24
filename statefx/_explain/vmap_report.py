"""Tells what `vmap` computes once from what it computes for each lane."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from statefx._cond import lanewise
from statefx._cond.conditional import PRIMITIVE_NAME
from statefx._cost import work
from statefx._explain import text
from statefx._jaxpr import arrays, jaxprs, source
from statefx._jaxpr.compat import Jaxpr


@dataclasses.dataclass(frozen=True)
class Line:
    source: str
    once_flops: float
    per_lane_flops: float


@dataclasses.dataclass(frozen=True, repr=False)
class VmapReport:
    """A call costs `once_flops + lanes * per_lane_flops`. A conditional counts as its dearest branch."""

    lanes: int
    once_flops: float
    per_lane_flops: float
    lines: list[Line]  # The dearest first.

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def _table(self) -> tuple[list[str], text.Rows]:
        lines = [*self.lines, Line("total", self.once_flops, self.per_lane_flops)]
        rows = [(text.line(x.source), f"{x.once_flops:,.0f}", f"{x.per_lane_flops:,.0f}") for x in lines]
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

    Nothing is run, and the arguments may be `jax.ShapeDtypeStruct`s.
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
    shaped = [axis is not None or hasattr(x, "shape") for x, axis in zip(leaves, axes)]

    def flops(count: int) -> collections.Counter[str]:
        def resized(x: Any, axis: int | None) -> jax.ShapeDtypeStruct:
            shape = [count if axis is not None and d == axis % len(x.shape) else n for d, n in enumerate(x.shape)]
            return jax.ShapeDtypeStruct(shape, x.dtype)

        def mapped(*xs: Any) -> Any:
            return jax.vmap(fun, in_axes)(*treedef.unflatten(arrays.place(xs, shaped, leaves)))

        return _by_line(jax.make_jaxpr(mapped)(*map(resized, arrays.pick(leaves, shaped), arrays.pick(axes, shaped))))

    # What vmap itself does with one more lane is the answer, whatever its rules are.
    two, three = flops(2), flops(3)
    lines = [
        Line(line, max(3 * two[line] - 2 * three[line], 0), three[line] - two[line]) for line in three if three[line]
    ]
    lines.sort(key=lambda line: -(line.once_flops + lanes * line.per_lane_flops))
    return VmapReport(lanes, sum(x.once_flops for x in lines), sum(x.per_lane_flops for x in lines), lines)


def _by_line(jaxpr: Jaxpr, caller: str = "unknown") -> collections.Counter[str]:
    counts: collections.Counter[Any] = collections.Counter()
    for eqn in jaxpr.eqns:
        line = source.of(eqn, caller)
        bodies, repeats = jaxprs.children(eqn), work.repeats(eqn)
        if eqn.primitive.name == PRIMITIVE_NAME:
            bodies, repeats = lanewise.on_all_lanes(eqn), 1
        inner = [_by_line(body, line) for body in bodies]
        if eqn.primitive.name in ("cond", PRIMITIVE_NAME):
            inner = [max(inner, key=collections.Counter.total)]
        for part in inner:
            counts.update({key: value * repeats for key, value in part.items()})
        if not bodies:
            counts[line] += work.of_eqn(eqn).flops  # type: ignore[assignment]
    return counts
