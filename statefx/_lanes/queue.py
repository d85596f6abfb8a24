"""Sorts lanes into groups, and works through a group in the passes of a schedule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from statefx._compat import jax_core
from statefx._cost.schedule import Pass
from statefx._jaxpr import arrays

# From which places of a pass are live, their lanes and the outputs so far, to the new outputs.
RunPass = Callable[[jax.Array, jax.Array, list[jax.Array]], list[jax.Array]]


class Queue:
    """The lanes in the order of their groups, which are numbered from 0 to at most `groups`."""

    def __init__(self, group: jax.Array, groups: int) -> None:
        """If `group` is boolean, only the lanes for which it is false are listed."""
        self.length = len(group)
        lanes = lax.iota(jnp.int32, self.length)
        self._bits = self.length.bit_length()
        if groups.bit_length() + self._bits < 32:
            # One key holds both numbers: XLA sorts a single array of integers ten times faster than a pair.
            sort = lambda: lax.sort(group.astype(jnp.int32) << self._bits | lanes, is_stable=False)
            keys = lax.platform_dependent(cpu=lambda: _listed(~group), default=sort) if group.dtype == bool else sort()
            self._groups = self._lanes = keys
        else:
            self._groups, self._lanes = lax.sort(
                [group.astype(jnp.int32), arrays.vary(lanes, jax_core.varying(jax.typeof(group)))]
            )
            self._bits = 0

    def group_at(self, place: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(self._groups, place, 0, False, allow_negative_indices=False) >> self._bits

    def lanes_at(self, places: jax.Array) -> jax.Array:
        keys = self._lanes.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return keys & (1 << self._bits) - 1 if self._bits else keys

    def drain(
        self, start: Any, end: jax.Array, passes: Sequence[Pass], run: RunPass, outs: list[jax.Array]
    ) -> list[jax.Array]:
        """Runs the lanes from place `start` up to `end`. The last pass is padded with the last of them."""

        def has_work(above: int, carry: tuple[jax.Array, list[jax.Array]]) -> jax.Array:
            return end - carry[0] > above

        def one_pass(size: int, carry: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
            at, outs = carry
            places = at + lax.iota(jnp.int32, size)
            return at + size, run(places < end, self.lanes_at(jnp.minimum(places, end - 1)), outs)

        carry = arrays.vary(jnp.asarray(start, jnp.int32), jax_core.varying(jax.typeof(end))), outs
        for size, above in passes:
            carry = lax.while_loop(functools.partial(has_work, above), functools.partial(one_pass, size), carry)
        return carry[1]


def _listed(wanted: jax.Array) -> jax.Array:
    """The wanted lanes, in order, and then any. A CPU runs this loop as one kernel, far faster than a sort."""

    def visit(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        lane, count, found = state
        is_wanted = lax.dynamic_index_in_dim(wanted, lane, 0, False, allow_negative_indices=False)
        found = lax.dynamic_update_index_in_dim(found, lane, count, 0, allow_negative_indices=False)
        return lane + 1, count + is_wanted.astype(jnp.int32), found

    found = jnp.zeros_like(wanted, jnp.int32)
    zero = jnp.zeros_like(found, shape=())
    return lax.while_loop(lambda state: state[0] < len(wanted), visit, (zero, zero, found))[2]
