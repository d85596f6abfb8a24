"""Compiles a traced step with stand-ins for its callbacks.

They are put in while lowering, so the jaxpr stays the real step's, and so do the keys and the candidates of its
conditionals. Dropping a callback instead would let XLA drop the work that feeds it too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import callback, debugging
from jax.interpreters import mlir

from statefx._compat.jax_core import Eqn


def _io_callback(ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
    zeros = [np.zeros(aval.shape, aval.dtype) for aval in params["result_avals"]]
    return callback.io_callback_lowering(ctx, *args, **params | {"callback": lambda *_: zeros})


def _debug_callback(ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
    return debugging.debug_callback_lowering(ctx, *args, **params | {"callback": lambda *_: ()})


def _debug_print(ctx: mlir.LoweringRuleContext, *args: Any, ordered: bool, partitioned: bool, **_: Any) -> Any:
    effect = debugging.ordered_debug_effect if ordered else debugging.debug_effect
    return _debug_callback(ctx, *args, effect=effect, partitioned=partitioned)


_STAND_INS: dict[Any, Any] = {
    callback.io_callback_p: _io_callback,
    debugging.debug_callback_p: _debug_callback,
    debugging.debug_print_p: _debug_print,
    debugging.inspect_sharding_p: lambda *_, **__: [],  # Its callback would fire while XLA compiles.
}


def has_stand_in(eqn: Eqn) -> bool:
    """Whether `compile_silently` replaces the equation by one that does nothing and returns zeros."""
    return eqn.primitive in _STAND_INS


def compile_silently(traced: jax.stages.Traced) -> jax.stages.Compiled:
    rules: Any = tuple(_STAND_INS.items())
    return traced.lower(_private_parameters=mlir.LoweringParameters(override_lowering_rules=rules)).compile()


def is_jit(fun: Callable[..., Any]) -> bool:
    """Whether this is the result of `jax.jit`, or has been given its attributes."""
    return hasattr(fun, "_jit_info")


def dynamic_arguments(jitted: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Leaves out the static arguments, which a compiled function does not take."""
    static = {i + len(args) if i < 0 else i for i in jitted._jit_info.static_argnums}
    named = {name: x for name, x in kwargs.items() if name not in jitted._jit_info.static_argnames}
    return [x for i, x in enumerate(args) if i not in static], named
