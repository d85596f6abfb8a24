"""Looks inside the tracers of `jit` and `vmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core as private_core
from jax._src.interpreters import batching
from jax._src.interpreters.ad import LinearizeTrace, LinearizeTracer
from jax._src.interpreters.partial_eval import DynamicJaxprTrace
from jax.extend import core
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

CONSTANT, UNKNOWN = object(), object()


def maker(x: Any) -> Any:
    """The equation that made a value of the present `jit` trace, or None."""
    is_ours = isinstance(x, pe.DynamicJaxprTracer) and x._trace is private_core.trace_ctx.trace
    return x.parent if is_ours else None


def is_differentiating() -> bool:
    """Whether the caller runs straight under `grad`, or under a `vmap` that does."""
    trace = private_core.trace_ctx.trace
    while isinstance(trace, batching.BatchTrace):
        trace = trace.parent_trace
    return isinstance(trace, ad.JVPTrace | LinearizeTrace)


def staging_trace() -> Any:
    """The trace of the `jit` that directly holds the `grad` that the caller runs under, or None."""
    parent = getattr(private_core.trace_ctx.trace, "parent_trace", None)
    return parent if is_differentiating() and isinstance(parent, DynamicJaxprTrace) else None


def unwrapped(x: Any) -> Any:
    """What is under the tracers of `vmap` and of differentiation, and under those that stand for a constant."""
    while True:
        if isinstance(x, batching.BatchTracer):
            x = x.val
        elif isinstance(x, ad.JVPTracer | LinearizeTracer):
            x = x.primal
        elif isinstance(x, pe.DynamicJaxprTracer) and x.parent is None and x.get_const() is not None:
            x = x.get_const()
        else:
            return x


def origin(x: Any) -> Any:
    """The equation that made a value under `jit`, with tracers as its `invars`; or else CONSTANT or UNKNOWN."""
    x = unwrapped(x)
    if isinstance(x, pe.DynamicJaxprTracer) and x.parent is not None:
        return x.parent
    return UNKNOWN if isinstance(x, jax.core.Tracer | jax.Ref) else CONSTANT


def position_in_origin(x: Any) -> int:
    """Which result of its `origin` a value is."""
    x = unwrapped(x)
    return x.parent.outvars.index(x.val)


def traced_value(x: Any) -> Any:
    """The scalar that a traced value was broadcast from, or the constant array that it is. Otherwise None."""
    if (fill := traced_fill(x)) is not None:
        return fill
    while isinstance(x, pe.DynamicJaxprTracer):
        x = x.get_const()
    return None if isinstance(x, jax.core.Tracer) else x


def traced_fill(x: Any) -> Any:
    """The scalar that a value under `jit` was broadcast from, or None."""
    dtypes = []
    while isinstance(x, pe.DynamicJaxprTracer):
        dtypes.append(x.dtype)
        if isinstance(x.val, core.Literal):
            value = np.asarray(x.val.val)
            for dtype in reversed(dtypes):
                value = value.astype(dtype)
            return None if value.ndim else value
        if x.parent is None or x.parent.primitive not in (jax.lax.broadcast_in_dim_p, jax.lax.convert_element_type_p):
            break
        x = x.parent.in_tracers[0]
    return None


def traced_constant(x: Any, limit: int) -> Any:
    """A value under `jit`, computed now, if that takes no input and no array over `limit` bytes. Else None."""
    values: dict[Any, Any] = {}

    def compute(x: Any) -> Any:
        if not isinstance(x, jax.core.Tracer):
            return x
        if not isinstance(x, pe.DynamicJaxprTracer):
            return None
        if (known := x.get_const()) is not None:
            return compute(known)
        if x.val not in values and (eqn := x.parent) is not None and not eqn.effects:
            values.update(dict.fromkeys(eqn.outvars))
            is_small = all(_nbytes(var.aval) <= limit for var in eqn.outvars)
            if is_small and all(arg is not None for arg in map(compute, eqn.in_tracers)):
                values.update(zip(eqn.outvars, _apply(eqn, list(map(compute, eqn.in_tracers)))))
        return values.get(x.val)

    with jax.ensure_compile_time_eval():
        return compute(x)


def _nbytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize


def _apply(eqn: Any, args: Sequence[Any]) -> list[Any]:
    inputs = [core.Var(tracer.aval) for tracer in eqn.in_tracers]
    alone = core.new_jaxpr_eqn(inputs, eqn.outvars, eqn.primitive, eqn.params, eqn.effects)
    info = core.DebugInfo("statefx", "a constant", None, None)
    return jax.core.eval_jaxpr(core.Jaxpr((), inputs, eqn.outvars, [alone], debug_info=info), (), *args)


class _MustStayBatched(batching.BatchTracer):
    """A batched value that gives its own error if `vmap` is told that it is not batched."""

    __slots__ = ["message"]
    message: str


def _leave_vmap(leave: Callable[..., Any], size: int, x: Any, axis: Any) -> Any:
    if axis is None:
        raise ValueError(x.message)
    return leave(size, _plain(x), axis)


def _plain(x: Any) -> Any:
    return batching.BatchTracer(x._trace, x.val, x.batch_dim, x.source_info)


batching.from_elt_handlers[_MustStayBatched] = _leave_vmap


def explain_if_shared(new: Any, old: Any, message: Callable[[], str]) -> Any:
    """Marks `new`, if it is batched where `old` was not, so that `out_axes=None` raises `message`."""
    if not isinstance(new, batching.BatchTracer) or new.batch_dim is None:
        return new
    was_batched = isinstance(old, batching.BatchTracer) and old._trace is new._trace
    if was_batched and old.batch_dim is not None and not isinstance(old, _MustStayBatched):
        return new
    marked = _MustStayBatched(new._trace, new.val, new.batch_dim, new.source_info)
    marked.message = message()
    return marked
