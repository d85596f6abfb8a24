"""A conditional outside `jit`. The index is known, so Python branches and nothing new is compiled."""

import concurrent.futures
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statefx._compat import jax_settings
from statefx._cond.conditional import Conditional
from statefx._cond.lowerings import loop
from statefx._jaxpr import arrays, jaxprs
from statefx._lanes.operation import Emitter
from statefx._lanes.running import each_lane, levels, passes


def evaluate(cond: Conditional, index: Any, *operands: Any, lanes: Emitter) -> list[Any]:
    if not cond.lanes or cond.calls_out():
        return _evaluate(cond, index, operands, lanes)
    # JAX batches a product by calling `lax.dot_general`. Qwix replaces that function for the thread that calls a model,
    # and so would quantise the branch's products a second time.
    mesh, device = jax_settings.concrete_mesh(), jax.config.jax_default_device

    def in_fresh_thread() -> list[Any]:
        with jax.set_mesh(mesh), jax.default_device(device), cond.call_context():
            return _evaluate(cond, index, operands, lanes)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(in_fresh_thread).result()


def _evaluate(cond: Conditional, index: Any, operands: Sequence[Any], lanes: Emitter) -> list[Any]:
    if cond.own_axes or any(level.mesh_axis for level in cond.lanes):
        return jax.jit(lambda *args: cond.apply(*args))(index, operands)
    if cond.calls_out():
        lanes = loop.emit
    elif cond.lanes:
        cond = each_lane.guarded(cond)
    with jax.disable_jit():
        outs = levels.nested(lanes, _one_lane)(cond, jnp.asarray(index), list(map(_as_array, operands)))
    return list(map(_as_array, outs))


def branch_by_branch(cond: Conditional, index: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Each branch that some lane takes runs on all. Shapes do not depend on the index, so nothing compiles twice."""
    (level,), aliases = cond.lanes, cond.aliases()
    outs = cond.starting_outputs(aliases, operands)
    for b, branch in enumerate(cond.branches):
        if (live := cond.takes(index, b)).any():
            outs = passes.task(branch, level, aliases).on_all_padded(live, operands, outs)
    return arrays.conform_all(outs, cond.result_avals())


def _one_lane(cond: Conditional, index: jax.Array, operands: Sequence[Any]) -> list[Any]:
    return jaxprs.run(cond.branches[int(cond.branch_of(index))], *operands)


def _as_array(x: Any) -> Any:
    return x if isinstance(x, jax.Ref) else jnp.asarray(x)
