"""Runs an optimizer only if a predicate holds, with no buffers of its own for the updates.

Optax's interface wants updates on every step. A branch that returned zeros would have to write them all out, into
a second tree the size of the model. So the gradients' buffers carry the updates out of the conditional, and the
zeros are chosen afterwards:

    carried = inner(gradients) if pred else gradients  # In place, and no work at all unless pred.
    updates = where(pred, carried, 0)                  # XLA fuses this into the caller's `params + updates`.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from statefx._api import conditionals
from statefx._api.arguments import Strategy
from statefx._compat import jax_core
from statefx._compat.jax_core import Aval
from statefx._jaxpr import arrays
from statefx._mesh import collectives, devices
from statefx.optax import _state_types
from statefx.optax._state_types import is_float0


class Outcome(NamedTuple):
    updates: optax.Updates  # Zeros, if the optimizer did not run.
    state: optax.OptState
    unused: optax.Updates  # The gradients if it did not run, and zeros if it did.


def update_when(
    pred: jax.Array,
    update: Callable[[optax.Updates, optax.OptState], tuple[optax.Updates, optax.OptState]],
    gradients: optax.Updates,
    state: optax.OptState,
    *,
    strategy: Strategy,
    rate: float,
    name: str,
) -> Outcome:
    """`update(gradients, state)` if `pred`. XLA copies `gradients` if anything else reads them afterwards."""
    jaxpr, (update_types, state_types) = _state_types.traced(lambda: update(gradients, state))
    zeros = jax.tree.map(_zeros, update_types)
    can_carry = _fits(update_types, gradients)
    # A collective waits for every device, so all run the optimizer if one must, and the others drop the result.
    peers = _differing(pred, collectives.axes_of(jaxpr))

    def run(carrier: optax.Updates, old_state: optax.OptState) -> tuple[optax.Updates, optax.OptState]:
        updates, new_state = update(gradients, state)
        new = _state_types.converted(updates, jax.tree.map(jax.typeof, carrier)), new_state
        return where(pred, new, (carrier, old_state)) if peers else new

    carried, next_state = conditionals.when(
        anywhere(pred, peers),
        run,
        gradients if can_carry else zeros,
        _state_types.converted(state, state_types),
        strategy=strategy,
        rate=rate,
        name=name,
    )
    updates = where(pred, _state_types.converted(carried, update_types), zeros)
    # Not `reset_if`: XLA would copy the buffers, since the caller reads the updates out of them later.
    unused = zeros_if(pred, carried if can_carry else gradients)
    return Outcome(updates, next_state, unused)


def where(pred: jax.Array, if_true: optax.Updates, if_false: optax.Updates) -> optax.Updates:
    return jax.tree.map(lambda x, y: y if is_float0(y) else jnp.where(pred, x, y), if_true, if_false)


def zeros_if(pred: jax.Array, tree: optax.Updates) -> optax.Updates:
    return jax.tree.map(lambda x: x if is_float0(x) else jnp.where(pred, jnp.zeros_like(x), x), tree)


def peers_of(pred: jax.Array, update: Callable[[], object]) -> frozenset[Hashable]:
    """The axes over which `update` communicates, and along which `pred` may differ."""
    return _differing(pred, collectives.axes_of(_state_types.traced(update)[0]))


def anywhere(pred: jax.Array, axes: frozenset[Hashable]) -> jax.Array:
    """Whether `pred` holds on any device or lane along these axes."""
    return lax.pmax(jnp.asarray(pred, jnp.int32), tuple(sorted(axes, key=str))) > 0 if axes else pred


def _differing(pred: jax.Array, axes: set[Hashable]) -> frozenset[Hashable]:
    """An axis that is not the mesh's is a `vmap`'s, along which anything may differ."""
    alike = set(jax.sharding.get_abstract_mesh().manual_axes) - devices.differing_axes(pred)
    return frozenset(axes - alike)


def _zeros(aval: Aval) -> ArrayLike:
    return np.zeros(aval.shape, aval.dtype) if is_float0(aval) else arrays.zeros(aval)


def _fits(update_types: optax.Updates, gradients: optax.Updates) -> bool:
    """Whether the gradients' buffers can hold the updates with no rounding, and are split between devices alike."""
    if jax.tree.structure(update_types) != jax.tree.structure(gradients):
        return False

    def fits(update: Aval, gradient: Aval) -> bool:
        are_real = all(jnp.issubdtype(each.dtype, jnp.floating) for each in (update, gradient))
        is_exact = update.dtype == gradient.dtype or (are_real and update.dtype.itemsize < gradient.dtype.itemsize)
        return is_exact and update.shape == gradient.shape and jax_core.varying(update) == jax_core.varying(gradient)

    return all(map(fits, jax.tree.leaves(update_types), map(jax.typeof, jax.tree.leaves(gradients))))
