"""Binds a function with a custom derivative again, with its rules called through a wrapper.

JAX keeps the rules as Python functions, and traces one only when it differentiates. There are two forms: today's
primitives, and the hijax objects of `jax_custom_jvp3`, `jax_custom_vjp3`, `jax_remat3` and `lax.custom_root`.
"""

import copy
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core, linear_util

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn, Jaxpr

Through = Callable[..., Any]  # Calls its first argument on the others.
Align = Callable[[Sequence[Any], Sequence[Any]], list[Any]]  # From a function's arguments and results, to the results.

# For each hijax class: the parameter with its own code, and those that are Python functions.
_HIJAX = {
    "CustomJVPTraced": ("traced", ["jvp_rule"]),
    "CustomVJPTraced": ("traced", ["fwd", "bwd"]),
    "CustomRoot": ("solve_jaxpr", ["solve", "tangent_solve"]),
    "RematTraced": ("jaxpr", []),
}


def is_jaxs_own(body: Jaxpr) -> bool:
    """Whether JAX defined the function, as it did `relu`."""
    return (body.jaxpr.debug_info.func_filename or "").startswith(os.path.dirname(jax.__file__) + os.sep)


def bind(eqn: Eqn, values: Sequence[Any], fun: Callable[..., list[Any]], through: Through, align: Align) -> list[Any]:
    """A `custom_jvp` or `custom_vjp` equation with `fun` for its function. What a rule gives for it is aligned."""
    params, inputs, outputs = eqn.primitive.get_bind_params(eqn.params), len(eqn.invars), len(eqn.outvars)
    original, rule, *backward = params["subfuns"]

    def jvp(*args: Any) -> list[Any]:
        results = through(rule.call_wrapped, *args)
        return [*align(args[:inputs], results[:outputs]), *results[outputs:]]

    def forward(*args: Any) -> list[Any]:
        results = through(rule.call_wrapped, *args)  # A flag follows each argument, and the residuals come first.
        return [*results[: len(results) - outputs], *align(args[::2], results[len(results) - outputs :])]

    def wrapped(new: Callable[..., Any], old: Any) -> Any:
        return linear_util.wrap_init(new, debug_info=old.debug_info)

    # JAX tells a backward rule that takes accumulators by its type, which a wrapper would hide.
    if backward and "Accums" not in type(backward[0].f).__name__:
        backward = [wrapped(functools.partial(through, backward[0].call_wrapped), backward[0])]
    is_jvp = eqn.primitive is core.primitives.custom_jvp_call_p
    params["subfuns"] = wrapped(fun, original), wrapped(jvp if is_jvp else forward, rule), *backward
    return list(eqn.primitive.bind(*values, **params))


def hijax_body(eqn: Eqn) -> Jaxpr | None:
    """The function's own code, if the equation is a custom rule or a checkpoint in the hijax form."""
    operation = eqn.params.get("_prim")
    if type(operation).__name__ not in _HIJAX or not type(operation).__module__.startswith("jax."):
        return None
    assert operation is not None
    code = operation.params[_HIJAX[type(operation).__name__][0]]
    return jax_core.closed(code if jax_core.is_jaxpr(code) else code.jaxpr)


def with_hijax_code_called(eqn: Eqn, through: Through) -> Eqn:
    """An equation that has a `hijax_body`, with that and its rules called `through` a wrapper."""
    old = eqn.params["_prim"]
    called = lambda fun: functools.update_wrapper(lambda *args: through(fun, *args), fun, updated=())
    code, functions = _HIJAX[type(old).__name__]
    changes: dict[str, Any] = {name: called(old.params[name]) for name in functions}
    if code == "traced":
        changes["traced"] = jax.jit(lambda *args: through(old.traced, *args)).trace(*old.traced.in_avals[0])
    elif code == "jaxpr":  # A root only reads the types of its `solve_jaxpr`.
        body = jax_core.closed(old.jaxpr)
        changes["jaxpr"] = jax_core.trace(called(core.jaxpr_as_fun(body)), body.in_avals)
    new = copy.copy(old)
    vars(new).update(changes, params=old.params | changes)
    return eqn.replace(params=eqn.params | {"_prim": new})
