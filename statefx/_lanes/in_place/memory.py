"""Where a conditional's operands and results lie in memory: on the device and not the host, and in which layout."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.layout import Layout, with_layout_constraint

from statefx._compat import jax_core
from statefx._compat.jax_core import Aval, Eqn, Jaxpr
from statefx._jaxpr import arrays, interpreter, table


def on_device(aval: Aval) -> Aval:
    is_array = isinstance(aval, jax.core.ShapedArray)
    return aval.update(memory_space=jax.memory.Space.Device) if is_array else aval


def row_major(x: jax.Array) -> jax.Array:
    """`x` in the layout that arguments and results have by default."""
    return x if x.ndim < 2 or arrays.is_key(x) else with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def from_device(jaxpr: Jaxpr, inputs: Sequence[bool]) -> Jaxpr:
    """The jaxpr with these inputs, and all outputs, in device memory. A value moves only where it is used."""

    def rule(eqn: Eqn, values: list[Any]) -> list[Any]:
        if _only_changes_memory(eqn):
            return values
        return interpreter.bind(eqn, [_as_typed(x, jax_core.aval_of(atom)) for x, atom in zip(values, eqn.invars)])

    def run(*args: jax.Array) -> list[jax.Array]:
        return arrays.conform_all(interpreter.run(jaxpr, args, rule), list(map(on_device, jaxpr.out_avals)))

    return jax_core.trace(run, [on_device(aval) if flag else aval for aval, flag in zip(jaxpr.in_avals, inputs)])


def _as_typed(x: Any, aval: Aval) -> Any:
    return arrays.in_memory_of(aval, x) if isinstance(aval, jax.core.ShapedArray) else x


def _only_changes_memory(eqn: Eqn) -> bool:
    is_put = eqn.primitive.name == table.DEVICE_PUT
    return is_put and all(isinstance(target, jax.memory.Space) for target in eqn.params["devices"])
