"""Jaxprs, their types and their effects, where JAX keeps them private or 0.10 and 0.12 differ."""

import contextlib
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import jax
import numpy as np
from jax._src import checkify, config, literals
from jax._src import core as private_core
from jax._src.interpreters import batching
from jax._src.interpreters import partial_eval as private_pe
from jax._src.lax.lax import _convert_element_type
from jax._src.state import discharge
from jax._src.state.types import RefEffect
from jax.extend import core, linear_util
from jax.interpreters import partial_eval as pe
from jax.typing import DTypeLike

Jaxpr: TypeAlias = core.ClosedJaxpr  # A jaxpr with its constants. JAX 0.12 makes the two classes one.
Eqn: TypeAlias = core.JaxprEqn
Atom: TypeAlias = core.Var | core.Literal
Aval: TypeAlias = jax.core.ShapedArray  # A Ref's type, the one other that statefx meets, has the same attributes.
PyTree: TypeAlias = Any  # Python's types cannot say this, so the name does.

HAS_LOCAL_REFS = private_core.internal_mutable_array_effect  # The effect of a jaxpr that makes a Ref.

# Older XLA copies a buffer that a conditional updates in place, unless the conditional has
# two branches and the first leaves the buffer alone: https://github.com/jax-ml/jax/issues/39449. JAX 0.12 ends that.
CONDITIONALS_COPY = jax.__version_info__ < (0, 12)
# Older XLA merges a dynamic slice of a dynamic slice into one, and forgets to clamp the starts. JAX 0.12 ends that.
SLICES_MERGE_UNCLAMPED = jax.__version_info__ < (0, 12)
# A `shard_map` over some axes gathers its operands along the explicit ones that it leaves. JAX 0.11 ends that.
PARTIAL_MAPS_GATHER = jax.__version_info__ < (0, 11)
# XLA for a CPU makes one kernel of nested loops only if the outer one, too, touches few bytes.
FUSES_ONLY_SMALL_LOOPS = jax.__version_info__ < (0, 12)


def aval_of(atom: Atom) -> Aval:
    """`atom.aval`, which JAX annotates with a base class that has no shape."""
    return cast(Aval, atom.aval)


def trace_open(fun: Callable[..., Sequence[Any]], avals: Sequence[Aval], what: str) -> tuple[Jaxpr, list[Any]]:
    """Traces `fun` with no cache. What it closes over is returned, and leads the jaxpr's inputs."""
    jaxpr, consts = _trace(fun, avals, what)
    return core.ClosedJaxpr(private_pe.convert_constvars_jaxpr(jaxpr), ()), list(consts)


def trace(fun: Callable[..., Sequence[Any]], avals: Sequence[Aval]) -> Jaxpr:
    """Traces a function of flat arrays, with no cache."""
    return core.ClosedJaxpr(*_trace(fun, avals, "a function of statefx's"))


def _trace(fun: Callable[..., Sequence[Any]], avals: Sequence[Aval], what: str) -> tuple[Any, Any]:
    info = core.DebugInfo("statefx", what, None, None)
    wrapped = linear_util.wrap_init(lambda *args: list(fun(*args)), debug_info=info)
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, list(avals))
    return jaxpr, consts


def is_jaxpr(value: object) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def is_literal_array(value: object) -> bool:
    """Whether a value is what JAX makes of a NumPy array while tracing."""
    return isinstance(value, literals.TypedNdArray)


def closed(jaxpr: Any) -> Jaxpr:
    if isinstance(jaxpr, core.ClosedJaxpr):
        return jaxpr
    # Equinox keeps jaxprs in parameters and their constants elsewhere. Such a one can be read, but not run.
    return core.ClosedJaxpr(jaxpr, [None] * len(jaxpr.constvars))


def with_body(jaxpr: Any, **fields: Any) -> Any:
    """Replaces `eqns`, `outvars` and the like in an open or a closed jaxpr."""
    if isinstance(jaxpr, core.Jaxpr):
        return jaxpr.replace(**fields)
    return core.ClosedJaxpr(jaxpr.jaxpr.replace(**fields), jaxpr.consts)


def with_inputs(jaxpr: Jaxpr, invars: Sequence[core.Var]) -> Jaxpr:
    return with_body(jaxpr, invars=invars, debug_info=jaxpr.jaxpr.debug_info._replace(arg_names=None))


def with_signature(jaxpr: Jaxpr, invars: Sequence[Atom], outvars: Sequence[Atom], **fields: Any) -> Jaxpr:
    info = jaxpr.jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    return with_body(jaxpr, invars=list(invars), outvars=list(outvars), debug_info=info, **fields)


def dce(jaxpr: Jaxpr, outputs: Sequence[bool], keep: bool | Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Drops unwanted outputs, and unused inputs that are not in `keep`."""
    pruned, used = pe.dce_jaxpr(jaxpr.jaxpr, list(outputs), instantiate=keep)
    return core.ClosedJaxpr(pruned, jaxpr.consts), used


def unzip(jaxpr: Jaxpr, unknown_in: Sequence[bool], unknown_out: Sequence[bool]) -> tuple[Jaxpr, Jaxpr]:
    """Splits a jaxpr into `known inputs -> known outputs, residuals` and `residuals, unknown inputs -> the rest`."""
    return private_pe.partial_eval_jaxpr_nounits(jaxpr, list(unknown_in), list(unknown_out))[:2]


def discharged(jaxpr: Jaxpr, *, inputs: bool) -> Jaxpr:
    """The jaxpr with values in place of the Refs that it makes, and of its Ref `inputs`, whose last values it gives."""
    return discharge.discharge_state(jaxpr, should_discharge=inputs)


def batch(jaxpr: Jaxpr, axis: Any, in_axes: Sequence[Any], out_axes: Sequence[Any] | None = None) -> Any:
    """The jaxpr under a `vmap` that is under way, and which of its outputs are batched."""
    if out_axes is None:
        out_axes = [batching.zero_if_mapped] * len(jaxpr.out_avals)
    return batching.batch_jaxpr_axes(jaxpr, axis, in_axes, out_axes)


def scan(*args: Any, **options: Any) -> Any:
    """`lax.scan` as the table knows it. Under `jax_scan3`, JAX 0.12.2 drops one that stacks nothing."""
    with config.scan3(False):
        return jax.lax.scan(*args, **options)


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
    effects.discard(HAS_LOCAL_REFS)
    return {e.replace(e.input + 1) if isinstance(e, RefEffect) else e for e in effects}


def is_observable(effect: object) -> bool:
    return not isinstance(effect, private_core.NamedAxisEffect | private_core.InternalMutableArrayEffect)


def is_ref_effect(effect: object) -> bool:
    return isinstance(effect, RefEffect)


def is_check_effect(effect: object) -> bool:
    return isinstance(effect, checkify.ErrorEffect)


def own_axes(eqn: Eqn) -> set[Hashable]:
    """The named axes over which an equation itself communicates, or whose index it reads."""
    if eqn.primitive is private_core.pvary_p or any(map(is_jaxpr, eqn.params.values())) or "branches" in eqn.params:
        return set(eqn.params.get("manual_axes", ())) if "experts" in eqn.params else set()
    # `ppermute` and `pbroadcast` declare no effect.
    named = eqn.params.get("axis_name", ())
    declared = {effect.name for effect in eqn.effects if isinstance(effect, private_core.NamedAxisEffect)}
    return declared.union(named if isinstance(named, tuple | list) else [named])


def effect_axes(jaxpr: Jaxpr) -> set[Hashable]:
    """The named axes that a jaxpr declares it uses."""
    return {effect.name for effect in jaxpr.effects if isinstance(effect, private_core.NamedAxisEffect)}


def axis_effects(axes: Sequence[Hashable]) -> set[Any]:
    """The effects of a collective over these axes."""
    return set(map(private_core.NamedAxisEffect, axes))


def bound_axes(eqn: Eqn) -> set[Hashable]:
    """The axis names of the `shard_map`s, `pmap`s and `vmap`s around an equation and around this trace."""
    with surroundings(eqn):
        return set(private_core.get_axis_env().axis_sizes) - {private_core.no_axis_name}


def vmapped_mesh_axes() -> frozenset[Hashable]:
    """The explicit mesh axes that split the lanes of the `vmap`s under way."""
    return private_core.get_axis_env().explicit_mesh_axis_names


def vmap_name(axis: Any) -> Hashable | None:
    """The `axis_name` of a `vmap` that is under way."""
    return None if axis.name is private_core.no_axis_name else axis.name


def with_axes(sizes: Sequence[tuple[Hashable, int]]) -> contextlib.AbstractContextManager[Any]:
    """Lets what is traced in this context name these axes."""
    return private_core.extend_axis_env_nd(sizes) if sizes else contextlib.nullcontext()


def checks_varying() -> bool:
    """Whether types tell along which axes of a `shard_map` a value differs."""
    return config._check_vma.value


def varying(aval: Aval) -> frozenset[Hashable]:
    """The `shard_map` axes over which a value differs."""
    return aval.mat.varying if isinstance(aval, jax.core.ShapedArray) else frozenset()


def with_varying(aval: Aval, axes: frozenset[Hashable]) -> Aval:
    if axes == aval.mat.varying:
        return aval
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())  # A literal's type has no mesh.
    return aval.update(sharding=sharding, manual_axis_type=aval.mat.update(varying=axes))


def with_weak_type(x: Any, dtype: DTypeLike, weak: bool) -> Any:
    return _convert_element_type(x, np.dtype(dtype), weak_type=weak)


@contextlib.contextmanager
def surroundings(eqn: Eqn) -> Iterator[None]:
    """The mesh under which an equation was traced, and the axes of the `shard_map`s around it."""
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        with private_core.extend_axis_env_nd([(axis, mesh.shape[axis]) for axis in mesh.manual_axes]):
            yield


def context_with_mesh(context: Any, mesh: Any) -> Any:
    """An equation's `ctx`, with another mesh."""
    with context.manager, jax.sharding.use_abstract_mesh(mesh):
        return core.new_jaxpr_eqn([], [], core.primitives.copy_p, {}, set()).ctx


def argument_names(jaxpr: Jaxpr) -> Sequence[str]:
    """JAX's own names for the inputs, which compiled programs carry too."""
    return jaxpr.jaxpr.debug_info.safe_arg_names(len(jaxpr.in_avals))


def frames(eqn: Eqn) -> Iterator[tuple[str, int]]:
    """File and line of each call that led to an equation, innermost first."""
    stack = eqn.source_info.traceback
    calls: Sequence[Any] = stack.frames if stack is not None else ()
    for frame in calls:
        yield frame.file_name, frame.line_num


def is_tracing_lax_control_flow() -> bool:
    """Whether the caller is in a `lax.cond`, `switch` or `while_loop`. JAX's traces do not say, so the stack must."""
    calls = (
        (frame.f_code.co_filename.replace("\\", "/"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)
    )
    return any(
        file.endswith("control_flow/conditionals.py")
        or (file.endswith("control_flow/loops.py") and name == "while_loop")
        for file, name in calls
    )


def made_in_lax_cond(eqn: Eqn) -> bool:
    return any(file.replace("\\", "/").endswith("control_flow/conditionals.py") for file, _ in frames(eqn))


def buffer_of(ref: Any) -> jax.Array:
    """The array behind a Ref, outside any trace. `ref[...]` would copy it."""
    return ref._refs._buf
