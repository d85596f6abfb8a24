"""Fits code that was traced for a whole mesh into a `shard_map` over some of its axes."""

import functools
import operator
from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax
from jax.extend.core import Literal, Var, primitives
from jax.sharding import AbstractMesh

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval, Eqn, Jaxpr
from statefx._jaxpr import arrays, jaxprs, table
from statefx._jaxpr.table import Kind
from statefx._mesh import collectives


def without_axes(jaxpr: Jaxpr, axes: Collection[Hashable], mesh: AbstractMesh | None = None) -> Jaxpr:
    """The jaxpr with no value split over these axes, by its type or by a constraint, and typed for any `mesh`."""

    @functools.cache
    def within(old: Any) -> AbstractMesh:
        """An inner `shard_map`, or `auto_axes`, gives the other axes types of its own."""
        assert mesh is not None
        free = set(mesh.axis_names) - set(mesh.manual_axes)
        return mesh.update_axis_types({a: t for a, t in zip(old.axis_names, old.axis_types) if a in free})

    def sharding(old: jax.NamedSharding) -> jax.NamedSharding:
        spec = arrays.spec_without(old.spec, axes)
        if mesh is None or old.mesh.empty:
            return old.update(spec=spec)
        if not within(old.mesh).auto_axes:  # Nothing is left for the compiler to decide.
            spec = spec.update(partitions=[None if entry is jax.P.UNCONSTRAINED else entry for entry in spec])
        return jax.NamedSharding(within(old.mesh), spec)

    @functools.cache
    def context(old: Any) -> Any:
        with old.manager:
            return jax_core.context_with_mesh(old, within(jax.sharding.get_abstract_mesh()))

    def param(name: str, value: Any) -> Any:
        if name == "lanes":  # Of an inner conditional or loop.
            kept = (arrays.entry_without(level.mesh_axis, axes) for level in value)
            return tuple(level._replace(mesh_axis=axis, mesh=mesh or level.mesh) for level, axis in zip(value, kept))
        return tuple(axis for axis in value if axis not in axes) if name == "expert_axes" else value

    def eqn(old: Eqn) -> Eqn:
        params = {name: param(name, value) for name, value in old.params.items()}
        if mesh is not None and table.kind(old) is Kind.SHARD_MAP:
            params |= {"mesh": within(params["mesh"]), "newly_manual_axes": params["newly_manual_axes"] - set(axes)}
        if mesh is not None and old.primitive.name == table.CONSTRAINT and not mesh.auto_axes:
            # It has nothing left to say, and JAX cannot batch one on such a mesh.
            return old.replace(primitive=primitives.copy_p, params={}, ctx=context(old.ctx))
        return old.replace(params=params, ctx=old.ctx if mesh is None else context(old.ctx))

    return _with_shardings(jaxpr, sharding, eqn) if axes else jaxpr


def without_reduced(jaxpr: Jaxpr, axes: Collection[Hashable]) -> Jaxpr:
    """The jaxpr with no value typed as `reduced` over these axes."""
    made = (var.aval for eqn in jaxprs.distinct_eqns(jaxpr) for var in eqn.outvars)
    if all(aval.sharding.spec.reduced.isdisjoint(axes) for aval in (*jaxpr.in_avals, *made) if isinstance(aval, Aval)):
        return jaxpr
    return _with_shardings(jaxpr, lambda old: old.update(spec=old.spec.update(reduced=old.spec.reduced - set(axes))))


def _with_shardings(
    jaxpr: Jaxpr, sharding: Callable[[jax.NamedSharding], jax.NamedSharding], edit: Callable[[Eqn], Eqn] = lambda e: e
) -> Jaxpr:
    """The jaxpr with `sharding` applied to every type and parameter, and `edit` to every equation, at any depth."""
    done: dict[Any, Any] = {}

    def atom(x: Any) -> Any:
        if not isinstance(aval := x.aval, jax.core.ShapedArray) or (new := sharding(aval.sharding)) == aval.sharding:
            return x
        aval = aval.update(sharding=new)
        if not isinstance(x, Literal):
            return done.setdefault(x, Var(aval))
        if not jax_core.is_literal_array(x.val):
            return Literal(x.val, aval)
        own = x.val.aval  # The value carries a type too.
        return Literal(type(x.val)(x.val, own.update(sharding=sharding(own.sharding))), aval)

    def param(value: Any) -> Any:
        if isinstance(value, tuple) and any(map(operator.is_not, items := list(map(param, value)), value)):
            return getattr(value, "_make", tuple)(items)  # A solver has its jaxprs in a named tuple.
        if isinstance(value, jax.NamedSharding):
            return sharding(value)
        return body(value) if jax_core.is_jaxpr(value) else value

    def eqn(old: Eqn) -> Eqn:
        params = {name: param(value) for name, value in old.params.items()}
        return edit(
            old.replace(invars=list(map(atom, old.invars)), outvars=list(map(atom, old.outvars)), params=params)
        )

    def body(old: Any) -> Any:
        if old not in done:
            inner = jax_core.closed(old).jaxpr
            done.update(zip(inner.constvars, inner.constvars))
            fields = {"invars": list(map(atom, inner.invars)), "outvars": list(map(atom, inner.outvars))}
            done[old] = jax_core.with_body(old, eqns=list(map(eqn, old.eqns)), **fields)
        return done[old]

    return body(jaxpr)


def mapped_axes(jaxpr: Jaxpr) -> set[Hashable]:
    """The mesh axes along which the jaxpr itself gives devices different work, by a `shard_map` or sharded experts."""
    found: set[Hashable] = set()
    for eqn in jaxprs.distinct_eqns(jaxpr):
        found.update(eqn.params.get("expert_axes", ()))
        if table.kind(eqn) is Kind.SHARD_MAP:
            # By default it takes all axes, also one that it has no use for.
            specs, (body,) = [*eqn.params["in_specs"], *eqn.params["out_specs"]], jaxprs.children(eqn)
            named = {axis for spec in specs for entry in spec for axis in arrays.mesh_names(entry)}
            own = eqn.params["newly_manual_axes"]
            found.update(axis for axis in own if axis in named or any(collectives.uses_of(body, [axis])))
    return found
