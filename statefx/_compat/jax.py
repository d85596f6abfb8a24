"""What statefx needs from JAX that is private, or differs between 0.10 and 0.12."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import checkify, distributed, literals, sharding_impls
from jax._src import core as private_core
from jax._src.interpreters import ad, batching, mlir
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.lax import _convert_element_type
from jax._src.state import discharge
from jax._src.state.types import RefEffect
from jax.extend import core, linear_util

Jaxpr = Any  # A ClosedJaxpr, which 0.12 merges with Jaxpr.
Eqn = Any
Aval = Any

# Older XLA copies a buffer that a conditional updates in place, unless the conditional has
# two branches and the first leaves the buffer alone.
CONDITIONALS_COPY = jax.__version_info__ < (0, 12)

_cond_p = core.primitives.cond_p


def trace_open(fun: Callable[..., Sequence[Any]], avals: Sequence[Aval], what: str) -> tuple[Jaxpr, list[Any]]:
    """Traces `fun` with no cache. What it closes over is returned, and leads the jaxpr's inputs."""
    jaxpr, consts = _trace(fun, avals, what)
    return core.ClosedJaxpr(pe.convert_constvars_jaxpr(jaxpr), ()), list(consts)


def trace(fun: Callable[..., Sequence[Any]], avals: Sequence[Aval]) -> Jaxpr:
    """Traces a function of flat arrays, with no cache."""
    return core.ClosedJaxpr(*_trace(fun, avals, "a branch"))


def _trace(fun: Callable[..., Sequence[Any]], avals: Sequence[Aval], what: str) -> tuple[Any, Any]:
    info = core.DebugInfo("statefx", what, None, None)
    wrapped = linear_util.wrap_init(lambda *args: list(fun(*args)), debug_info=info)
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, list(avals))
    return jaxpr, consts


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def is_literal_array(value: Any) -> bool:
    """Whether a value is what JAX makes of a NumPy array while tracing."""
    return isinstance(value, literals.TypedNdArray)


def closed(jaxpr: Any) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, ())


def with_body(jaxpr: Any, **fields: Any) -> Any:
    """Replaces `eqns`, `outvars` and the like in an open or a closed jaxpr."""
    if isinstance(jaxpr, core.Jaxpr):
        return jaxpr.replace(**fields)
    return core.ClosedJaxpr(jaxpr.jaxpr.replace(**fields), jaxpr.consts)


def with_inputs(jaxpr: Jaxpr, invars: Sequence[Any]) -> Jaxpr:
    return with_body(jaxpr, invars=invars, debug_info=jaxpr.jaxpr.debug_info._replace(arg_names=None))


def dce(jaxpr: Jaxpr, outputs: Sequence[bool], keep: bool | Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Drops unwanted outputs, and unused inputs that are not in `keep`."""
    pruned, used = pe.dce_jaxpr(jaxpr.jaxpr, list(outputs), instantiate=keep)
    return core.ClosedJaxpr(pruned, jaxpr.consts), used


def unzip(jaxpr: Jaxpr, late_in: Sequence[bool], late_out: Sequence[bool]) -> tuple[Jaxpr, Jaxpr]:
    """Splits a jaxpr into `early(inputs) -> outputs, residuals` and `late(residuals, inputs)`."""
    early, late, _, _ = pe.partial_eval_jaxpr_nounits(jaxpr, list(late_in), list(late_out))
    return early, late


def batch(jaxpr: Jaxpr, axis: Any, in_axes: Sequence[Any], out_axes: Sequence[Any] | None = None) -> Any:
    """The jaxpr under a `vmap` that is under way, and which of its outputs are batched."""
    if out_axes is None:
        out_axes = [batching.zero_if_mapped] * len(jaxpr.out_avals)
    return batching.batch_jaxpr_axes(jaxpr, axis, in_axes, out_axes)


def scan_counts(eqn: Eqn) -> tuple[int, int]:
    """How many constants and carries a scan has."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def caller_effects(branches: Sequence[Jaxpr]) -> set[Any]:
    """The effects of a conditional whose index precedes the branches' operands."""
    effects = {effect for branch in branches for effect in private_core.positional_effects(branch)}
    # Refs that live and die in a branch are discharged when it is lowered.
    effects.discard(private_core.internal_mutable_array_effect)
    return {e.replace(e.input + 1) if isinstance(e, RefEffect) else e for e in effects}


def is_observable(effect: Any) -> bool:
    return not isinstance(effect, private_core.NamedAxisEffect | private_core.InternalMutableArrayEffect)


def is_ref_effect(effect: Any) -> bool:
    return isinstance(effect, RefEffect)


def is_check_effect(effect: Any) -> bool:
    return isinstance(effect, checkify.ErrorEffect)


def named_axes(effects: Any) -> set[Any]:
    return {effect.name for effect in effects if isinstance(effect, private_core.NamedAxisEffect)}


def varying(aval: Aval) -> frozenset[Any]:
    """The `shard_map` axes over which a value differs."""
    return aval.mat.varying if isinstance(aval, jax.core.ShapedArray) else frozenset()


def with_varying(aval: Aval, axes: frozenset[Any]) -> Aval:
    if axes == aval.mat.varying:
        return aval
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())  # A literal's type has no mesh.
    return aval.update(sharding=sharding, manual_axis_type=aval.mat.update(varying=axes))


def with_weak_type(x: Any, dtype: Any, weak: bool) -> Any:
    return _convert_element_type(x, np.dtype(dtype), weak_type=weak)


def register_dce(primitive: Any, rule: Callable[[list[bool], Eqn], Any]) -> None:
    # 0.12 passes the live inputs between these two arguments.
    pe.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def borrow_cond_rules(primitive: Any) -> None:
    """Lends `lax.cond`'s rules for Refs and checkify to a primitive with `branches` and `lanes`."""

    def as_cond(rule: Callable[..., Any]) -> Callable[..., Any]:
        def borrowed(*args: Any, branches: Sequence[Jaxpr], **_: Any) -> Any:
            at = len(args) - len(branches[0].in_avals) - 1
            index = jax.lax.convert_element_type(args[at], np.int32)
            return rule(*args[:at], index, *args[at + 1 :], branches=branches)

        return borrowed

    def check(*args: Any, **params: Any) -> Any:
        if params["lanes"]:
            return checkify.default_checkify_rule(primitive, *args, **params)
        return as_cond(checkify.error_checks[_cond_p])(*args, **params)

    def has_refs(params: dict[str, Any]) -> bool:
        return any(map(is_ref_effect, caller_effects(params["branches"])))

    def linearize(*args: Any, **params: Any) -> Any:
        if has_refs(params):
            return as_cond(ad.primitive_linearizations[_cond_p])(*args, **params)
        return ad.fallback_linearize_rule(primitive, *args, **params)

    own_jvp = ad.primitive_jvps[primitive]

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        if has_refs(params):
            primals = [jax.lax.convert_element_type(primals[0], np.int32), *primals[1:]]
            return ad.primitive_jvps[_cond_p](primals, tangents, branches=params["branches"])
        return own_jvp(primals, tangents, **params)

    rules = getattr(discharge, "_partial_discharge_rules", discharge._discharge_rules)
    rules[primitive] = as_cond(rules[_cond_p])
    checkify.error_checks[primitive] = check
    ad.primitive_linearizations[primitive] = linearize
    ad.primitive_jvps[primitive] = jvp


def lower_jaxpr(ctx: Any, *args: Any, body: Jaxpr) -> Any:
    """A lowering rule that emits `body` in line."""
    consts = [
        mlir.ir_constant(value, const_lowering=ctx.const_lowering, aval=var.aval)
        for value, var in zip(body.consts, body.jaxpr.constvars)
    ]
    outs, tokens = mlir.jaxpr_subcomp(
        ctx.module_context,
        body.jaxpr,
        ctx.name_stack,
        ctx.tokens_in,
        consts,
        *args,
        dim_var_values=ctx.dim_var_values,
        const_lowering=ctx.const_lowering,
        outer_traceback=ctx.traceback,
    )
    ctx.set_tokens_out(tokens)
    return outs


def module_store(ctx: Any) -> dict[Any, Any]:
    """A dict that lives as long as the module that is being lowered."""
    return ctx.module_context.cached_primitive_lowerings.setdefault("statefx", {})


def is_export(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def local_device(ctx: Any) -> Any:
    """A device of this process of the kind that is being compiled for, or None."""
    backend = ctx.module_context.backend
    if backend is None or len(ctx.module_context.platforms) != 1:
        return None
    try:
        devices = jax.local_devices(backend=ctx.module_context.platforms[0])
    except RuntimeError:
        return None
    return devices[0] if devices and devices[0].client is backend else None


def hides_shardings(ctx: Any) -> bool:
    """Whether the compiler, after lowering, decides how values are split between devices."""
    context = ctx.module_context.axis_context
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = ctx.avals_in[0].sharding.mesh
    if not mesh.empty:
        return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    if isinstance(context, sharding_impls.ShardingContext):
        return context.num_devices > 1
    return any(size > 1 and axis not in context.manual_axes for axis, size in context.mesh.shape.items())


def first_published(key: str, value: str) -> str:
    """The value that the first process of a distributed run gave for `key`. Never waits for a peer."""
    client = distributed.global_state.client
    if client is None:
        return value
    try:
        client.key_value_set(key, value, allow_overwrite=False)
    except jax.errors.JaxRuntimeError:
        return client.blocking_key_value_get(key, 10_000)
    return value


def argument_names(jaxpr: Jaxpr) -> Sequence[str]:
    """JAX's own names for the inputs, which compiled programs carry too."""
    return jaxpr.jaxpr.debug_info.safe_arg_names(len(jaxpr.in_avals))


def frames(eqn: Eqn) -> Iterator[tuple[str, int]]:
    """File and line of each call that led to an equation, innermost first."""
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback is not None else ():
        yield frame.file_name, frame.line_num


def made_in_lax_cond(eqn: Eqn) -> bool:
    return any(file.replace("\\", "/").endswith("control_flow/conditionals.py") for file, _ in frames(eqn))


def traced_fill(x: Any) -> Any:
    """The scalar that a value under `jit` was broadcast from, or None."""
    dtypes = []
    while isinstance(x, pe.DynamicJaxprTracer):
        dtypes.append(x.dtype)
        if isinstance(x.val, core.Literal):
            value = np.asarray(x.val.val)
            for dtype in reversed(dtypes):
                value = value.astype(dtype)
            return value
        if x.parent is None or x.parent.primitive.name not in ("broadcast_in_dim", "convert_element_type"):
            break
        x = x.parent.in_tracers[0]
    return None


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
