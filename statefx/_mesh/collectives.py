"""Finds the collectives in a branch or a loop's body, and refuses those that only some devices or lanes would reach."""

from collections.abc import Collection, Hashable, Iterator

import jax
from jax.interpreters import ad

from statefx._compat import jax_binding, jax_core
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import jaxprs, source, table
from statefx._jaxpr.table import Kind


def uses_of(jaxpr: Jaxpr, axes: Collection[Hashable]) -> Iterator[Eqn]:
    """The collectives, and `axis_index`, over any of these named axes."""
    if not axes:
        return iter(())
    return (eqn for eqn in jaxprs.distinct_eqns(jaxpr) if not jax_core.own_axes(eqn).isdisjoint(axes))


def axes_of(jaxpr: Jaxpr) -> set[Hashable]:
    """The named axes, of devices or of a `vmap`, over which the jaxpr communicates."""
    waiting = (eqn for eqn in jaxprs.distinct_eqns(jaxpr) if table.kind(eqn) is not Kind.AXIS_INDEX)
    return {axis for eqn in waiting for axis in jax_core.own_axes(eqn) if not isinstance(axis, int)}


def between_devices(jaxpr: Jaxpr, axes: Collection[Hashable]) -> Iterator[Eqn]:
    """The equations that wait for other devices along any of these mesh axes."""
    return (eqn for eqn in uses_of(jaxpr, axes) if table.kind(eqn) is not Kind.AXIS_INDEX)


def refuse_between_devices(jaxpr: Jaxpr, axes: Collection[Hashable], what: str, predicate: str) -> None:
    """`what` names the branch or the body, and `predicate` what steers it, which may differ along `axes`."""
    for eqn in between_devices(jaxpr, axes):
        axis = min(jax_core.own_axes(eqn).intersection(axes), key=str)
        proof = ""
        if not jax_core.checks_varying():
            proof = (
                " Under pmap and check_vma=False JAX does not track which values are equal, so do that right at the "
                "call, inside jit, even if it is equal already."
            )
        raise ValueError(
            f"{what} calls the collective {eqn.primitive.name} at {source.of(eqn, 'a line inside it')}, but "
            f"{predicate} may differ between the devices of mesh axis {axis!r}, so it would wait for devices that "
            f"never come. Move the collective out, or make {predicate} the same on those devices with "
            f"jax.lax.pmax(..., {axis!r}).{proof}"
        )


def refuse_between_lanes(jaxpr: Jaxpr, axes: Collection[Hashable], what: str, predicate: str) -> None:
    """Likewise, for the names of the `vmap`s that batch `predicate`."""
    for eqn in uses_of(jaxpr, axes):
        axis = min(jax_core.own_axes(eqn).intersection(axes), key=str)
        raise ValueError(
            f"{what} calls {eqn.primitive.name} over the axis {axis!r} of a vmap that batches {predicate}, so only "
            f"some lanes would reach that collective. Call it before or after, or make {predicate} the same for all "
            f"lanes with jax.lax.pmax(..., {axis!r})."
        )


def is_in_rule(call: Eqn) -> bool:
    """Whether an equation has a custom derivative rule that uses an axis of a `shard_map`, `pmap` or `vmap` around it.

    JAX traces a rule only when it differentiates, so this differentiates the function.
    """
    if table.kind(call) not in table.CUSTOM_RULES:
        return False
    axes = jax_core.bound_axes(call)
    if not axes:
        return False

    def derivative(*operands: jax.Array) -> list[jax.Array]:
        fun = lambda *xs: jax_binding.bind(call, xs)
        if table.kind(call) is Kind.CUSTOM_JVP:
            # Its transpose only adds the sums that `casts` takes out of a branch.
            return jax.tree.leaves(jax.jvp(fun, operands, tuple(map(_tangent_like, operands))))
        outs, pull_back = jax.vjp(fun, *operands)
        return [*outs, *pull_back(list(map(_tangent_like, outs)))]

    try:
        with jax_core.surroundings(call):
            traced = jax_core.trace(derivative, list(map(jax_core.aval_of, call.invars)))
    except Exception:  # Some rules exist to raise. What cannot be traced cannot run a collective.
        return False
    return any(uses_of(traced, axes))


def _tangent_like(x: jax.Array) -> jax.Array:
    return ad.zeros_like_aval(jax.typeof(x).to_tangent_aval())
