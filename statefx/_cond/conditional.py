"""One conditional between tracing and lowering."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval, Jaxpr
from statefx._cost.steering import CallSite
from statefx._jaxpr import analysis, arrays, jaxprs
from statefx._lanes import totals
from statefx._lanes.operation import Batched


class Experts(NamedTuple):
    """Makes a conditional a `dispatch`: the index picks an expert, and the first branch serves them all."""

    number: int
    bytes_each: int
    operand: int | None  # The operand that is the index again, by which the branch finds its weights.
    largest_share: float | None = None


class Port(NamedTuple):
    """An operand or a result: its type in one lane, and its axis at each level of lanes."""

    aval: Aval
    axes: tuple[int | None, ...]
    is_index: bool = False

    @property
    def is_mapped(self) -> bool:
        return any(axis is not None for axis in self.axes)

    def tangent(self) -> "Port":
        return Port(self.aval.to_tangent_aval(), self.axes)

    def cotangent(self) -> "Port":
        return Port(self.aval.to_ct_aval(), self.axes)


@dataclasses.dataclass(frozen=True)
class Conditional(Batched):
    """The parameters of the branch primitive. Each branch computes one lane, and takes all the operands."""

    branches: tuple[Jaxpr, ...]
    site: CallSite
    role: str = "forward"  # Or the derivatives taken so far: "tangent", "backward", "backward.tangent"...
    experts: Experts | None = None
    # This many last results are saved for a backward pass. Lanes whose branch gives zeros there never read them.
    saved: int = 0

    @property
    def in_avals(self) -> list[Aval]:
        return self.branches[0].in_avals

    @property
    def out_avals(self) -> list[Aval]:
        return self.branches[0].out_avals

    @property
    def inputs(self) -> list[Port]:
        index = self.experts and self.experts.operand
        return [
            Port(aval, tuple(level.in_axes[i] for level in self.lanes), i == index)
            for i, aval in enumerate(self.in_avals)
        ]

    @property
    def outputs(self) -> list[Port]:
        return [Port(aval, tuple(level.out_axes[j] for level in self.lanes)) for j, aval in enumerate(self.out_avals)]

    def rewired(self, branches: Sequence[Jaxpr], inputs: Sequence[Port], outputs: Sequence[Port]) -> Self:
        """The conditional on the same index, with other branches, operands and results."""
        lanes = tuple(
            level._replace(in_axes=tuple(p.axes[n] for p in inputs), out_axes=tuple(p.axes[n] for p in outputs))
            for n, level in enumerate(self.lanes)
        )
        index = next((i for i, port in enumerate(inputs) if port.is_index), None)
        experts = self.experts and self.experts._replace(operand=index)
        return self.replace(branches=tuple(branches), lanes=lanes, experts=experts)

    def with_wide_sums(self, summed: Sequence[bool]) -> Self:
        """The conditional with its `summed` results in a dtype in which many lanes can be added."""
        avals = [totals.accumulator(aval) if flag else aval for aval, flag in zip(self.out_avals, summed)]
        if avals == self.out_avals:
            return self

        def widened(branch: Jaxpr, *operands: jax.Array) -> list[jax.Array]:
            return arrays.conform_all(jaxprs.run(branch, *operands), avals)

        branches = (jax_core.trace(functools.partial(widened, branch), self.in_avals) for branch in self.branches)
        return self.replace(branches=tuple(branches))

    @property
    def rates(self) -> tuple[float, ...]:
        """How often each branch is taken. Lowering may add a branch for the padding of an outer pass."""
        return self.site.rates + (0.0,) * (len(self.branches) - len(self.site.rates))

    @property
    def has_uneven_rates(self) -> bool:
        """Even rates are the default, and say nothing about the share of lanes that take a branch."""
        return max(self.site.rates) - min(self.site.rates) > 1e-6

    def branch_of(self, index: jax.Array) -> jax.Array:
        """In a `dispatch`, an index past the experts picks the branch of zeros that `nesting` adds for padding."""
        return index if self.experts is None else index >= self.experts.number

    def role_after(self, step: str) -> str:
        if step == "backward" and self.role.endswith("tangent"):
            return self.role.removesuffix("tangent") + step
        return step if self.role == "forward" else f"{self.role}.{step}"

    @property
    def primal_role(self) -> str:
        """The role of the part that needs no tangents."""
        return "forward" if self.role == "tangent" else self.role.removesuffix(".tangent")

    def hazard(self) -> str | None:
        return next(filter(None, map(analysis.hazard, self.branches)), None)

    def routes_gradients(self) -> bool:
        """Whether this is the gradient of a reset: each branch hands cotangents on, or drops them."""
        return self.role.endswith("backward") and all(map(analysis.only_routes, self.branches))

    def aliases(self) -> list[int | None]:
        """For each output, an operand that it may overwrite: one that some branch keeps or updates in place."""
        aliases: list[int | None] = [None] * len(self.out_avals)
        taken = set()
        for branch in self.branches:
            for j, i in enumerate(analysis.sources(branch, updated=True)):
                if i is None or i in taken or aliases[j] is not None:
                    continue
                axes = [(level.in_axes[i], level.out_axes[j]) for level in self.lanes]
                if all(given is not None and given == made for given, made in axes):
                    aliases[j] = i
                    taken.add(i)
        return aliases
