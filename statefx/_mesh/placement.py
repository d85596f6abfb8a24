"""Where the lanes and the operands of one site lie on a mesh."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from jax.interpreters import mlir

from statefx._compat import jax_lowering
from statefx._compat.jax_core import Aval
from statefx._jaxpr import arrays


@dataclasses.dataclass(frozen=True)
class Placement:
    """Inside a `shard_map` a site sees one device's share, so manual axes do not show here."""

    lane_axes: frozenset[Hashable] = frozenset()  # The explicit mesh axes that split the lanes.
    lane_devices: int = 1  # How many devices those are.
    spans_lane_axes: bool = False  # A shared operand, or one lane's value, is split over such an axis too.
    is_automatic: bool = False  # The compiler decides, after lowering, how values are split.
    has_split_operands: bool = False  # Over any explicit axis.

    @property
    def is_partitioned(self) -> bool:
        return self.is_automatic or self.has_split_operands

    @property
    def keeps_lanes_local(self) -> bool:
        """Whether each device can pick among its own lanes, and so none moves to another device."""
        return not self.is_automatic and not self.spans_lane_axes


def of(ctx: mlir.LoweringRuleContext, lane_entries: Iterable[Any], one_lane: Sequence[Aval]) -> Placement:
    """`lane_entries` has the entry of a PartitionSpec for each lane axis, and `one_lane` the types in one lane."""
    index, *operands = jax_lowering.operand_avals(ctx)
    axes = frozenset(name for entry in lane_entries for name in arrays.mesh_names(entry))
    within = (name for aval in one_lane for entry in aval.sharding.spec for name in arrays.mesh_names(entry))
    return Placement(
        lane_axes=axes,
        lane_devices=math.prod(index.sharding.mesh.shape[axis] for axis in axes),
        spans_lane_axes=bool(axes) and not axes.isdisjoint(within),
        is_automatic=jax_lowering.hides_shardings(ctx),
        has_split_operands=any(any(aval.sharding.spec) for aval in operands),
    )
