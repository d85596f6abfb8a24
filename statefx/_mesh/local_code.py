"""Fits code that was traced for a whole mesh to devices that each take their own path through it."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Literal, Var

from statefx._compat import jax_core
from statefx._compat.jax_core import Atom, Eqn, Jaxpr, aval_of
from statefx._jaxpr import arrays, interpreter, jaxprs, table


def without_axes(jaxpr: Jaxpr, axes: Collection[Hashable], mesh: Any = None) -> Jaxpr:
    """The jaxpr with no value split over these axes, by its type or by a constraint, and typed for any `mesh`."""
    done: dict[Any, Any] = {}
    context = functools.cache(lambda old: old if mesh is None else jax_core.context_with_mesh(old, mesh))

    def sharding(old: jax.NamedSharding) -> jax.NamedSharding:
        spec = arrays.spec_without(old.spec, axes)
        return old.update(spec=spec) if mesh is None or old.mesh.empty else jax.NamedSharding(mesh, spec)

    def atom(x: Any) -> Any:
        if not isinstance(aval := x.aval, jax.core.ShapedArray) or (new := sharding(aval.sharding)) == aval.sharding:
            return x
        aval = aval.update(sharding=new)
        return Literal(x.val, aval) if isinstance(x, Literal) else done.setdefault(x, Var(aval))

    def param(name: str, value: Any) -> Any:
        if name == "lanes":  # Of an inner conditional or loop.
            kept = (arrays.entry_without(level.mesh_axis, axes) for level in value)
            return tuple(level._replace(mesh_axis=axis, mesh=mesh or level.mesh) for level, axis in zip(value, kept))
        if name == "expert_axes":
            return tuple(axis for axis in value if axis not in axes)
        if isinstance(value, tuple) and any(map(operator.is_not, items := [param("", x) for x in value], value)):
            return getattr(value, "_make", tuple)(items)  # A solver has its jaxprs in a named tuple.
        if isinstance(value, jax.NamedSharding):
            return sharding(value)
        return body(value) if jax_core.is_jaxpr(value) else value

    def eqn(old: Eqn) -> Eqn:
        params = {name: param(name, value) for name, value in old.params.items()}
        invars, outvars = list(map(atom, old.invars)), list(map(atom, old.outvars))
        return old.replace(invars=invars, outvars=outvars, params=params, ctx=context(old.ctx))

    def body(old: Any) -> Any:
        if old not in done:
            inner = jax_core.closed(old).jaxpr
            done.update(zip(inner.constvars, inner.constvars))
            fields = {"invars": list(map(atom, inner.invars)), "outvars": list(map(atom, inner.outvars))}
            done[old] = jax_core.with_body(old, eqns=list(map(eqn, old.eqns)), **fields)
        return done[old]

    return body(jaxpr) if axes else jaxpr


def mapped_axes(jaxpr: Jaxpr) -> set[Hashable]:
    """The mesh axes that the jaxpr takes over itself, by a `shard_map` or by sharded experts."""
    named = ("newly_manual_axes", "expert_axes")
    return {axis for eqn in jaxprs.distinct_eqns(jaxpr) for name in named for axis in eqn.params.get(name, ())}


def without_shifts(jaxpr: Jaxpr, mesh: Any, devices: int) -> Jaxpr:
    """Keeps the compiler from splitting, over an automatic axis of `devices`, a dimension along which elements shift.

    It would move them with a collective permute. Unlike other collectives that waits for every device of the program,
    and so would hang in a branch or a trip that some do not take.
    """

    def constrain(before: Atom, after: Var, whole: Collection[int], like: Eqn) -> list[Eqn]:
        spec = jax.P(*(None if d in whole else jax.P.UNCONSTRAINED for d in range(aval_of(after).ndim)))
        pin = lambda x: [lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))]
        (eqn,) = jax_core.trace(pin, [aval_of(after)]).eqns
        return [eqn.replace(invars=[before], outvars=[after], source_info=like.source_info)]

    def edit(eqn: Eqn) -> list[Eqn]:
        if eqn.primitive.name not in table.SHIFTS or _keeps_shards(eqn, devices):
            return [eqn]
        shapes = [aval_of(x).shape for x in (*eqn.invars, *eqn.outvars) if aval_of(x).shape]
        changed = [d for d, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1]
        is_plain = changed and len(set(map(len, shapes))) == 1 and table.kind(eqn) in table.CUTS
        whole = changed if is_plain else range(max(map(len, shapes), default=0))
        fresh = {x: Var(x.aval) for x in jaxprs.variables([*eqn.invars, *eqn.outvars]) if aval_of(x).shape}
        inner: Callable[[Any], list[Any]] = lambda atoms: [
            x if isinstance(x, Literal) else fresh.get(x, x) for x in atoms
        ]
        before = [each for x in fresh if x not in eqn.outvars for each in constrain(x, fresh[x], whole, eqn)]
        after = [each for x in fresh if x in eqn.outvars for each in constrain(fresh[x], x, whole, eqn)]
        return [*before, eqn.replace(invars=inner(eqn.invars), outvars=inner(eqn.outvars)), *after]

    return interpreter.edit(jaxpr, edit)


def _keeps_shards(eqn: Eqn, devices: int) -> bool:
    """Whether this is a reshape that leaves each device its own elements, as splitting features into heads does."""
    if eqn.primitive.name != table.RESHAPE:
        return False
    old, new = ([size for size in aval_of(x).shape if size != 1] for x in (eqn.invars[0], eqn.outvars[0]))
    while old and new and old[0] == new[0]:
        del old[0], new[0]
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    return not old or (1 in (len(old), len(new)) and math.gcd(old[0], new[0]) % devices == 0)
