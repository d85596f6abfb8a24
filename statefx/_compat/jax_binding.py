"""Binding an equation again, as `jax.core.eval_jaxpr` does, and moving it with its line and name scopes."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jax._src.interpreters import batching
from jax._src.sharding_impls import UnspecifiedValue
from jax._src.source_info_util import Transform
from jax.extend import core, linear_util, source_info_util
from jax.extend.core import Var

from statefx._compat.jax_core import Atom, Eqn, Jaxpr

VMAP_SCOPE, JVP_SCOPE, TRANSPOSE_SCOPE = "vmap()", "jvp()", "transpose()"


@contextlib.contextmanager
def as_if_at(eqn: Eqn) -> Iterator[None]:
    """What is traced in this context gets the equation's source line, name scope, mesh and metadata."""
    scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=scope), eqn.ctx.manager:
        yield


def bind(eqn: Eqn, values: Sequence[Any]) -> list[Any]:
    out = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def bind_custom_call(eqn: Eqn, values: Sequence[Any], fun: Callable[..., list[Any]]) -> list[Any]:
    """Binds a `custom_jvp` or `custom_vjp` call with another function and the same rules."""
    params = eqn.primitive.get_bind_params(eqn.params)
    original, *rules = params["subfuns"]
    params["subfuns"] = (linear_util.wrap_init(fun, debug_info=original.debug_info), *rules)
    return list(eqn.primitive.bind(*values, **params))


def batch_freely(jaxpr: Jaxpr, axis: Any, in_axes: Sequence[int | None]) -> tuple[Jaxpr, Sequence[int | None]]:
    """The jaxpr under a `vmap` that is under way, and the axis on which the batch happens to end up in each output."""
    return batching.batch_jaxpr2(jaxpr, axis, tuple(in_axes))


def like(original: Jaxpr, jaxpr: Jaxpr) -> Jaxpr:
    """A closed jaxpr in the form, open or closed, in which an equation held `original`."""
    return jaxpr if isinstance(original, type(jaxpr)) else jaxpr.jaxpr


def assemble(invars: Sequence[Var], eqns: Sequence[Eqn], outvars: Sequence[Atom], consts: Mapping[Any, Any]) -> Jaxpr:
    """A jaxpr to interpret. It is not fit to be a primitive's parameter, since its effects are not worked out."""
    info = core.DebugInfo("statefx", "rewrite", None, None)
    return core.ClosedJaxpr(core.Jaxpr(list(consts), invars, outvars, eqns, debug_info=info), list(consts.values()))


def place_in_call(eqn: Eqn, call: Eqn, own_line: bool) -> Any:
    """The `source_info` for an equation that is taken out of the body of `call`."""
    name = call.params.get("name", call.primitive.name)
    scope = call.source_info.name_stack.extend(f"jit({name})") + eqn.source_info.name_stack
    return (eqn if own_line else call).source_info.replace(name_stack=scope)


def only_calls(eqn: Eqn) -> bool:
    """Whether an equation is a `jit` that asks for no sharding, layout or compiler option."""
    if eqn.primitive is not core.primitives.jit_p or eqn.params["compiler_options_kvs"]:
        return False
    shardings = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    layouts = *eqn.params["in_layouts"], *eqn.params["out_layouts"]
    return all(isinstance(sharding, UnspecifiedValue) for sharding in shardings) and not any(layouts)


def scopes(eqn: Eqn) -> list[str]:
    """The name scopes and transforms between the jaxpr that holds an equation and the equation, outermost first."""
    entries = eqn.source_info.name_stack.stack
    return [f"{entry.name}()" if isinstance(entry, Transform) else entry.name for entry in entries]


def function_at(eqn: Eqn, line: str) -> str | None:
    """The qualified name of the function at `line`, as "file:number", among the calls that led to an equation."""
    traceback = eqn.source_info.traceback
    frames: Sequence[Any] = traceback.frames if traceback is not None else ()
    return next((frame.function_name for frame in frames if f"{frame.file_name}:{frame.line_num}" == line), None)


def frames_around_vmap(eqn: Eqn) -> Iterator[tuple[str, int]]:
    """`jax_core.frames`, from the call of the innermost `vmap` outwards. Empty if the equation was not made in one."""
    traceback = eqn.source_info.traceback
    frames: Sequence[Any] = traceback.frames if traceback is not None else ()
    for frame in itertools.dropwhile(lambda frame: not frame.function_name.endswith("vmap_f"), frames):
        yield frame.file_name, frame.line_num
