"""Gives each lane the random numbers that it would draw alone.

Under `vmap`, JAX's `rbg` keys draw for all lanes from the first lane's key, so the numbers would depend on which lanes
share a pass. Only those draws are made one lane after another. The code around them stays batched.
Upstream, by design: https://github.com/jax-ml/jax/issues/19085.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from statefx._compat import jax_core
from statefx._compat.jax_core import Eqn, Jaxpr
from statefx._jaxpr import analysis, arrays, interpreter, jaxprs
from statefx._lanes.operation import Axes


@dataclasses.dataclass(frozen=True, eq=False)
class _Draw:
    eqn: Eqn


def for_each_lane(jaxpr: Jaxpr) -> Jaxpr:
    def edit(eqn: Eqn) -> list[Eqn]:
        return [eqn.replace(primitive=_draw_p, params={"draw": _Draw(eqn)}) if analysis.draws_by_batch(eqn) else eqn]

    return interpreter.edit(jaxpr, edit) if depend_on_batch(jaxpr) else jaxpr


def depend_on_batch(jaxpr: Jaxpr) -> bool:
    """Whether a lane's random numbers would depend on the lanes beside it."""
    return any(map(analysis.draws_by_batch, jaxprs.distinct_eqns(jaxpr)))


def _alone(*args: Any, draw: _Draw) -> list[Any]:
    with draw.eqn.ctx.manager:
        return interpreter.bind(draw.eqn, args)


def _batch(args: Sequence[jax.Array], dims: Axes, *, draw: _Draw) -> tuple[list[jax.Array], Axes]:
    mapped = [dim is not None for dim in dims]
    rows = [jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims) if dim is not None]
    one_lane = lambda _, own: (None, _draw_p.bind(*arrays.place(own, mapped, args), draw=draw))
    _, results = jax_core.scan(one_lane, None, rows)
    return results, [0] * len(results)


_draw_p = Primitive("statefx_draw")
_draw_p.multiple_results = True
_draw_p.def_impl(_alone)
_draw_p.def_abstract_eval(lambda *_, draw: [var.aval for var in draw.eqn.outvars])
mlir.register_lowering(_draw_p, mlir.lower_fun(_alone))
batching.primitive_batchers[_draw_p] = _batch
