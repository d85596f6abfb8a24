"""Binding an equation again, as `jax.core.eval_jaxpr` does."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax._src import core as private_core
from jax._src import source_info_util
from jax.extend import linear_util

from statefx._jaxpr.compat import Eqn, Jaxpr

last_used = private_core.last_used
clean_up_dead_vars = private_core.clean_up_dead_vars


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


def like(original: Jaxpr, jaxpr: Jaxpr) -> Jaxpr:
    """A closed jaxpr in the form, open or closed, in which an equation held `original`."""
    return jaxpr if isinstance(original, type(jaxpr)) else jaxpr.jaxpr
