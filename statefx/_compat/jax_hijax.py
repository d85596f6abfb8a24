"""Looks into the hijax primitives that JAX itself is made of.

Such an equation holds a Python object, which gives its ordinary equations only when it is lowered. Some functions of
`jax.numpy` are built so, such as `searchsorted`. Under `jax_custom_jvp3`, `jax_custom_vjp3` and `jax_remat3`, so are
custom derivatives and `checkpoint`. Any other hijax primitive may have rules that its equations do not show, so it
stays unknown.
"""

import functools
from typing import Any

import jax
from jax.extend.core import Var

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval, Eqn, Jaxpr

# The ordinary primitive that each of these classes replaces.
_REPLACED = {
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "checkpoint",
    "CheckpointName": "name",
    "CheckpointNameFwd": "name",
}


def _operation(eqn: Eqn) -> Any:
    """The object that an equation applies, if it is one of JAX's own."""
    if eqn.primitive.name != "call_hi_primitive":
        return None
    operation = eqn.params["_prim"]
    return operation if type(operation).__module__.startswith("jax._src.") else None


def is_numpy_function(eqn: Eqn) -> bool:
    return type(_operation(eqn)).__module__.startswith("jax._src.numpy.")


def replaced(eqn: Eqn) -> str | None:
    """The name of the ordinary primitive that a hijax equation stands for, or None."""
    name = _REPLACED.get(type(_operation(eqn)).__name__)
    return name if name == "name" or (name and body(eqn) is not None) else None


def body(eqn: Eqn) -> Jaxpr | None:
    """The code of a hijax equation, with an input for each operand. None if it is not known."""
    if (operation := _operation(eqn)) is None:
        return None
    if is_numpy_function(eqn):
        with jax_core.surroundings(eqn):
            avals = tuple(map(jax_core.aval_of, eqn.invars))
            return _expansion(eqn.primitive, operation, avals, jax.sharding.get_abstract_mesh())
    if _REPLACED.get(type(operation).__name__) in (None, "name"):
        return None
    code = operation.traced.jaxpr if "traced" in operation.params else operation.jaxpr
    if hasattr(operation, "drop_fwd_consts") and (unread := jax.tree.leaves(operation.in_avals[1])):
        # The forward rule of a `custom_vjp` may take operands that the function does not.
        start, invars = len(jax.tree.leaves(operation.in_avals[0])), code.jaxpr.invars
        code = jax_core.with_inputs(code, [*invars[:start], *map(Var, unread), *invars[start:]])
    return code if (len(code.in_avals), len(code.out_avals)) == (len(eqn.invars), len(eqn.outvars)) else None


@functools.lru_cache(maxsize=1024)
def _expansion(primitive: Any, operation: Any, avals: tuple[Aval, ...], _mesh: object) -> Jaxpr:
    return jax_core.trace(functools.partial(primitive.to_lojax, _prim=operation), avals)


def checkpoint_params(eqn: Eqn) -> dict[str, Any]:
    """The `jaxpr`, `policy` and `prevent_cse` of a checkpoint in either form. JAX 0.10's hijax has no `prevent_cse`."""
    return eqn.params if (operation := _operation(eqn)) is None else operation.params


def with_checkpoint_params(eqn: Eqn, params: dict[str, Any]) -> Eqn:
    operation = _operation(eqn)
    return eqn.replace(params=params if operation is None else {"_prim": type(operation)(**params)})
