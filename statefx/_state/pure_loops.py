"""Traces the two functions of a `while_loop` into one body."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from statefx._compat import jax_core
from statefx._loop import builder, first_test
from statefx._loop.builder import Options
from statefx._state import types
from statefx._state.caller import Caller
from statefx._state.carries import Carry
from statefx._state.store import Store

T = TypeVar("T")


def run(cond_fun: Callable[[T], Any], body_fun: Callable[[T], T], init: T, options: Options, pure: Store) -> T:
    """Runs a loop of pure functions. `pure` is a store that holds no state, and refuses a change to any."""
    cond_fun, body_fun = Caller(pure, {"cond_fun": cond_fun, "body_fun": body_fun}, (init,)).checked()
    with pure.branch():
        return prepare(cond_fun, body_fun, init, options)()


def prepare(
    cond_fun: Callable[[T], Any],
    body_fun: Callable[[T], T],
    init: T,
    options: Options,
    names: Sequence[str] | None = None,
) -> Callable[[], T]:
    """Traces a loop, whatever else its functions do, and returns a function that runs it.

    `names` names the leaves of the carry in errors and reports.

    `body_fun` is traced once, and again if that changes a weak type. `cond_fun` is called after each
    call of `body_fun`, and on `init` when the loop is run.
    """
    carry = Carry(init, names, "body_fun")
    body = carry.trace(body_fun, lambda new: [_flag(cond_fun(new))])

    def bound() -> T:
        test, consts = jax_core.trace_open(
            lambda: [_flag(cond_fun(carry.treedef.unflatten(body.init)))], (), "cond_fun"
        )
        going = first_test.first_flag(test, consts, body.jaxpr, [*body.consts, *body.init])
        return carry.treedef.unflatten(builder.bind(body.jaxpr, going, body.consts, body.init, options, carry.labels))

    return bound


def _flag(value: Any) -> jax.Array:
    flag = jnp.asarray(types.numeric(value, "What cond_fun returns", "biuf", "a boolean, such as `i < 10`"))
    if flag.ndim:
        raise TypeError(
            f"cond_fun must return a scalar, but returns shape {flag.shape}. For a loop in each row, use jax.vmap "
            "over the loop; for one loop, reduce it with .any() or .all()."
        )
    return flag if flag.dtype == bool else flag != 0
