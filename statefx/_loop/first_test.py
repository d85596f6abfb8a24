"""Runs a loop's test on its first carry, which comes before the loop primitive."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from statefx._compat import jax_core
from statefx._compat.jax_core import Jaxpr
from statefx._jaxpr import analysis, arrays, effects, fixed_points, jaxprs
from statefx._loop.builder import Options, bind


def first_flag(test: Jaxpr, consts: Sequence[Any], body: Jaxpr, operands: Sequence[Any]) -> jax.Array:
    """`test(*consts)`. `body(*operands)` is the loop's trip.

    Under a `vmap` whose lanes end apart, each lane fires the effects of its own tests. If they share the first carry,
    `vmap` would fire those of the first test once for all. So that test becomes a loop of one trip in each lane.
    """
    if not analysis.calls_out(test):
        return jnp.asarray(jaxprs.run(test, *consts)[0])
    start = jnp.bool_(True)
    for x in [*consts, *arrays.pick(operands, _steering(body))]:
        start |= _false_batched_like(x)
    flag = jax.typeof(arrays.zeros(test.out_avals[0]))

    def once(*args: jax.Array) -> list[jax.Array]:
        return [jnp.bool_(False), *arrays.conform_all(jaxprs.run(test, *args[:-1]), [flag])]

    return bind(jax_core.trace(once, [*test.in_avals, flag]), start, consts, [arrays.zeros(flag)], Options(length=1))[0]


def _steering(body: Jaxpr) -> list[bool]:
    """The operands on which the number of trips depends."""
    body, count = effects.quiet(body), len(body.out_avals) - 1

    def needed(carry: list[bool]) -> tuple[list[bool], list[bool]]:
        _, used = jax_core.dce(body, [True, *carry], keep=False)
        return used[len(used) - count :], used

    return fixed_points.over_trips([False] * count, needed)[1]


def _false_batched_like(x: Any) -> Any:
    """It reads no element, so it costs nothing."""
    if isinstance(x, jax.Ref) or jax.typeof(x).dtype == jax.dtypes.float0:
        return False
    data = jax.random.key_data(x) if arrays.is_key(jax.typeof(x)) else jnp.asarray(x)
    return jax.lax.stop_gradient(data)[None][:0].astype(bool).any()
