"""What a lowering rule can learn about its module, its devices and the other processes."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
from jax._src import config, distributed, xla_bridge
from jax.experimental import topologies
from jax.extend.backend import backends
from jax.interpreters import mlir

from statefx._compat import jax_binding, jax_core
from statefx._compat.jax_core import Aval, Eqn, Jaxpr, aval_of

T = TypeVar("T")


def lower_jaxpr(ctx: mlir.LoweringRuleContext, *args: Any, body: Jaxpr) -> Any:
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


def of_module(ctx: mlir.LoweringRuleContext, kind: Callable[[], T]) -> T:
    """The one `kind()` of the module that is being lowered, through which one rule tells a later one something.

    JAX gives a rule no place of its own for that. This cache lives just as long as the lowering does. A global table
    could not know when to let the module go.
    """
    cache: dict[Any, Any] = ctx.module_context.cached_primitive_lowerings
    if kind not in cache:
        cache[kind] = kind()
    return cache[kind]


def is_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def devices_of(lowered: Any) -> list[jax.Device]:
    """Those that a `jax.stages.Lowered` is for."""
    return list(lowered._lowering._device_list or jax.local_devices()[:1])


def absent_gpus(target_config: str, count: int) -> list[jax.Device] | None:
    """None without JAX's CUDA plugin."""
    jax.devices()  # JAX looks for plugins, and settles which backends there are.
    if "cuda" not in xla_bridge._topology_factories:
        if not importlib.util.find_spec("jax_plugins") or not importlib.util.find_spec("jax_plugins.xla_cuda12"):
            return None
        with config.jax_platforms("cpu"):  # Or it looks for CUDA's libraries, and gives up.
            importlib.import_module("jax_plugins.xla_cuda12").initialize()
    return topologies.get_topology_desc(platform="cuda", target_config=target_config, topology=f"1x1x{count}").devices


def is_present(device: jax.Device) -> bool:
    """Whether a device can run a program, and not only be compiled for."""
    return any(device.client is backend for backend in backends().values())


def operand_avals(ctx: mlir.LoweringRuleContext) -> Sequence[Aval]:
    """`ctx.avals_in`, which JAX annotates with a base class that has no shape."""
    return cast(Sequence[Aval], ctx.avals_in)


def manual_axes(ctx: mlir.LoweringRuleContext) -> frozenset[Any]:
    """Those of the `shard_map`s around the code that is being lowered."""
    return frozenset(getattr(ctx.module_context.axis_context, "manual_axes", ()))


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    context = ctx.module_context.axis_context
    return context.num_devices if isinstance(context, mlir.ShardingContext) else context.mesh.size


def hides_shardings(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether values may be split between devices, by their types or by the compiler."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.ShardingContext):
        return context.num_devices > 1
    return any(size > 1 and axis not in context.manual_axes for axis, size in context.mesh.shape.items())


def lower_unchecked(ctx: mlir.LoweringRuleContext, *args: Any, fun: Callable[..., Any]) -> Any:
    """A lowering rule for a function with collectives, whose operands were typed outside the `shard_map` around it."""
    context = ctx.module_context.axis_context
    assert isinstance(context, mlir.SPMDAxisContext)
    # Typed as if all axes were manual. Otherwise JAX puts a sharding constraint into the reducer of an all-reduce, and
    # XLA for a CPU aborts on that in bfloat16.
    mesh = context.mesh.abstract_mesh
    mesh = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, jax.sharding.AxisType.Manual))

    def local(aval: Any) -> Aval:
        return jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type, sharding=jax.NamedSharding(mesh, jax.P()))

    inner = ctx.replace(avals_in=list(map(local, ctx.avals_in)), avals_out=list(map(local, ctx.avals_out)))
    axes = jax_core.with_axes([(axis, mesh.shape[axis]) for axis in context.manual_axes])
    with jax.sharding.use_abstract_mesh(mesh), axes, config._check_vma(False):
        return mlir.lower_fun(fun, multiple_results=False)(inner, *args)


def traced_at(eqn: Eqn, fun: Callable[..., Sequence[Any]]) -> Jaxpr:
    """A function of an equation's operands, traced as if it stood there, which may be in an inner `shard_map`."""
    is_checked = jax_core.checks_varying() or any(jax_core.varying(aval_of(x)) for x in (*eqn.invars, *eqn.outvars))
    with jax_core.surroundings(eqn), config._check_vma(is_checked):
        return jax_core.trace(fun, list(map(aval_of, eqn.invars)))


def in_place_of(eqn: Eqn, fun: Callable[..., Sequence[Any]]) -> Eqn:
    """A call of `fun` on an equation's operands, which gives its results."""
    (call,) = traced_at(eqn, jax.jit(fun)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)


def counted_flops(eqn: Eqn) -> float:
    """The FLOPs of one equation by XLA's cost analysis, or 0 if it cannot tell."""
    if eqn.effects:
        return 0
    specs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in map(aval_of, eqn.invars)]
    try:
        costs = jax.jit(lambda *args: jax_binding.bind(eqn, args)).lower(*specs).cost_analysis()
    except Exception:  # Any primitive can come here, and many cannot be lowered alone or for this device.
        return 0
    return max((costs or {}).get("flops", 0), 0)


def can_publish() -> bool:
    """False in a job of several processes that `jax.distributed` has not joined."""
    return distributed.global_state.client is not None or jax.process_count() == 1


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
