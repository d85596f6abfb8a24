"""How the operands and results of a primitive lie in the lanes of the `vmap`s around it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax

from statefx._compat import jax_core, jax_settings
from statefx._compat.jax_core import Aval, Jaxpr
from statefx._cost.steering import CallSite
from statefx._jaxpr import arrays
from statefx._mesh import collectives

T = TypeVar("T")

# Names the vmaps that lowering adds, so that rules can tell them from the user's.
LANES = "statefx_lanes"

Axes = Sequence[int | None]  # For each value, where a `vmap` has its lanes. None if they share it.


class Level(NamedTuple):
    """One `vmap` that batches the index. An output with no axis is summed over the lanes."""

    size: int
    in_axes: tuple[int | None, ...]
    out_axes: tuple[int | None, ...]
    mesh_axis: Any = None  # The explicit mesh axes that split the lanes between devices.
    name: Hashable | None = None  # The `axis_name` of the `vmap`.

    @property
    def in_mapped(self) -> list[bool]:
        return [axis is not None for axis in self.in_axes]

    @property
    def out_mapped(self) -> list[bool]:
        return [axis is not None for axis in self.out_axes]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batched:
    """The parameters of a primitive that keeps its code as written for one lane, whatever batches it.

    The primitive's first argument, the index, is one scalar for each lane that steers that lane: the branch
    to take, or whether to loop. Its axes are the levels, in order. The other arguments are the operands.
    """

    lanes: tuple[Level, ...] = ()  # Outermost first.

    @property
    def in_avals(self) -> list[Aval]:
        """The types of one lane's operands."""
        raise NotImplementedError

    @property
    def out_avals(self) -> list[Aval]:
        """The types of one lane's results."""
        raise NotImplementedError

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    @property
    def lane_count(self) -> int:
        return math.prod(level.size for level in self.lanes)

    def operand_avals(self) -> list[Aval]:
        return self._with_lanes(self.in_avals, [level.in_axes for level in self.lanes])

    def result_avals(self) -> list[Aval]:
        return self._with_lanes(self.out_avals, [level.out_axes for level in self.lanes])

    def _with_lanes(self, avals: list[Aval], axes: list[tuple[int | None, ...]]) -> list[Aval]:
        for level, positions in zip(self.lanes[::-1], axes[::-1]):
            avals = [arrays.with_lanes(a, level.size, i, level.mesh_axis) for a, i in zip(avals, positions)]
        return avals


# Computes a primitive's results in plain JAX, from its parameters (a `Batched`), its index and its operands.
Lowering = Callable[[Any, jax.Array, Sequence[jax.Array]], list[jax.Array]]


def name_of(axis: Any) -> Hashable | None:
    """The `axis_name` that the user gave to a `vmap` that is under way."""
    return None if axis.name == LANES else jax_core.vmap_name(axis)


@contextlib.contextmanager
def call_context(site: CallSite, lanes: Sequence[Level]) -> Iterator[None]:
    """JAX's settings as they were at the user's call, and the axis names that the code of one lane could use there."""
    named = [(level.name, level.size) for level in lanes if level.name is not None]
    with jax_settings.restored(site.settings), jax_core.with_axes(named):
        yield


def in_call_context(rule: Callable[..., T]) -> Callable[..., T]:
    """Runs a rule in the `call_context` of the parameters, or of the equation, that it is given last."""

    @functools.wraps(rule)
    def wrapped(*args: Any, **params: Any) -> T:
        own = params or args[-1].params
        with call_context(own["site"], own["lanes"]):
            return rule(*args, **params)

    return wrapped


def refuse_collectives(
    bodies: Sequence[Jaxpr], site: CallSite, lanes: Sequence[Level], what: str, steering: str
) -> None:
    """Raises if only some devices or lanes would reach a collective.

    Every binding of a primitive asks, so this also sees what a derivative rule adds after the user's call.
    """
    names = [level.name for level in lanes if level.name is not None]
    for body in bodies:
        collectives.refuse_between_devices(body, site.differs_along, f"{what} at {site.source}", steering)
        collectives.refuse_between_lanes(body, names, f"{what} at {site.source}", steering)
