"""Keeps `custom_jvp` rules through the second derivative of a `lax.scan`, on the JAX versions that drop them.

When an old JAX differentiates a scan it hoists what is the same at each step by partial evaluation, which replaces each
`custom_jvp` function by its body. A rule that calls its own function, as that of `lax.custom_root` does, so loses the
rule for the next derivative. Partial evaluation cannot open the primitive here, and every other rule looks through it.
The hoisting came with https://github.com/jax-ml/jax/pull/28748. From JAX 0.12 it keeps the rules.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from statefx._compat import jax_binding, jax_core, jax_rules, jax_transforms
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import analysis, arrays, interpreter, jaxprs, table
from statefx._jaxpr.table import Kind

T = TypeVar("T")

_DROPS_RULES = jax.__version_info__ < (0, 12)


def with_rules_kept(scan: Callable[[], T]) -> T:
    """Calls `scan`, a function that calls `lax.scan`, with each `custom_jvp` in it guarded."""
    if not _DROPS_RULES or jax.config.jax_disable_jit:
        return scan()
    trees = []

    def flat() -> list[Any]:
        leaves, treedef = jax.tree.flatten(scan())
        trees.append(treedef)
        return leaves

    jaxpr, consts = jax_core.trace_open(flat, (), "scan")
    return trees[0].unflatten(map(jax.numpy.asarray, jaxprs.run(_guarded(jaxpr), *consts)))


def _guarded(jaxpr: Jaxpr) -> Jaxpr:
    def guard(eqn: Eqn) -> list[Eqn]:
        if table.kind(eqn) is not Kind.CUSTOM_JVP or any(map(jax_core.is_observable, eqn.effects)):
            return [eqn]
        with jax_core.surroundings(eqn):
            call = jax_core.trace(lambda *xs: interpreter.bind(eqn, xs), list(map(jax_core.aval_of, eqn.invars)))
        return [eqn.replace(primitive=_guard_p, params={"call": call})]

    return interpreter.edit(jaxpr, guard) if analysis.contains(jaxpr, [Kind.CUSTOM_JVP]) else jaxpr


def _run(*args: Any, call: Jaxpr) -> list[Any]:
    return jaxprs.run(call, *args)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Jaxpr) -> tuple[list[Any], list[Any]]:
    given = [type(tangent) is not ad.Zero for tangent in tangents]
    pushed, has_tangent = jax_transforms.jvp(call, given, [False] * len(call.out_avals))
    results = jaxprs.run(_guarded(pushed), *primals, *arrays.pick(tangents, given))
    count, zeros = len(has_tangent), [ad.Zero(aval.to_tangent_aval()) for aval in call.out_avals]
    return results[:count], arrays.place(results[count:], has_tangent, zeros)


def _transpose(cotangents: Sequence[Any], *args: Any, call: Jaxpr) -> list[Any]:
    """A rule has applied its function to tangents. Being linear, the function needs no rule any more."""
    (eqn,) = call.eqns
    (body,) = jaxprs.children(eqn)
    return jax_transforms.backward_pass(body, args, cotangents)


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[int | None], *, call: Jaxpr) -> tuple[list[Any], Any]:
    batched, out_dims = jax_binding.batch_freely(call, axis, dims)
    return jaxprs.run(_guarded(batched), *args), out_dims


_guard_p = Primitive("statefx_custom_jvp")
_guard_p.multiple_results = True
_guard_p.def_impl(_run)
_guard_p.def_effectful_abstract_eval(lambda *_, call: (call.out_avals, call.effects))
mlir.register_lowering(_guard_p, mlir.lower_fun(_run))
ad.primitive_jvps[_guard_p] = _jvp
ad.primitive_transposes[_guard_p] = _transpose
batching.fancy_primitive_batchers[_guard_p] = _batch
jax_rules.register_checkify(_guard_p, _run)
