"""Keeps JAX's implicit sums over devices out of a branch that only some devices of a `shard_map` take.

A replicated value that meets a device's own is cast with `pvary`, whose transpose is a `psum`:
inside a branch, it would wait for devices that never come. So operands are cast before the
conditional, where the sum is safe, and the casts inside become `retype`, which moves nothing.
"""

from typing import Any

import jax
from jax.extend.core import Primitive, Var
from jax.interpreters import ad, batching, mlir

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval, Eqn, Jaxpr
from statefx._jaxpr import interpreter, table
from statefx._jaxpr.table import Kind


def retype(x: Any, like: Aval) -> Any:
    """`x`, said to vary over the same axes as `like`."""
    have, want = jax_core.varying(jax.typeof(x)), jax_core.varying(like)
    return x if have == want else _retype_p.bind(x, add=want - have, drop=have - want)


def keep_local(jaxpr: Jaxpr, axes: frozenset[Any], kind: Kind = Kind.VARY) -> Jaxpr:
    """Replaces the casts over `axes` by `retype`; or with `Kind.SUM_DEVICES`, the sums."""

    def edit(eqn: Eqn) -> list[Eqn]:
        if table.kind(eqn) is not kind or not (local := axes.intersection(eqn.params["axes"])):
            return [eqn]
        none: frozenset[Any] = frozenset()
        params = {"add": local, "drop": none} if kind is Kind.VARY else {"add": none, "drop": local}
        rest = tuple(axis for axis in eqn.params["axes"] if axis not in local)
        middle = [Var(_retyped(jax_core.aval_of(eqn.invars[0]), **params))] if rest else eqn.outvars
        first = eqn.replace(primitive=_retype_p, params=params, outvars=middle, effects=set())
        return [first, eqn.replace(invars=[*middle], params=eqn.params | {"axes": rest})] if rest else [first]

    return interpreter.edit(jaxpr, edit) if axes else jaxpr


def _retyped(aval: Aval, *, add: frozenset[Any], drop: frozenset[Any]) -> Aval:
    return jax_core.with_varying(aval, jax_core.varying(aval) - drop | add)


_retype_p = Primitive("statefx_retype")
_retype_p.def_impl(lambda x, **_: x)
_retype_p.def_abstract_eval(_retyped)
mlir.register_lowering(_retype_p, lambda _, x, **__: [x])
batching.defvectorized(_retype_p)
ad.deflinear2(_retype_p, lambda ct, _, *, add, drop: [_retype_p.bind(ct, add=drop, drop=add)])
