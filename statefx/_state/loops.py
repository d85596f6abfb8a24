"""`while_loop` for pure functions."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from statefx import _loop
from statefx._state import arguments
from statefx._state.carries import Carry
from statefx._state.purity import Pure

T = TypeVar("T")


def while_loop(
    cond_fun: Callable[[T], Any],
    body_fun: Callable[[T], T],
    init: T,
    *,
    max_steps: int | None = None,
    checkpoints: int | None = None,
    strategy: str = "auto",
    name: str | None = None,
) -> T:
    """`while cond_fun(carry): carry = body_fun(carry)`, under any JAX transform."""
    checked = options(max_steps, checkpoints, strategy, name)
    with Pure().branch():
        return prepare(cond_fun, body_fun, init, checked)()


def options(max_steps: Any, checkpoints: Any, strategy: Any, name: Any) -> _loop.Options:
    """Checks the keywords that every `while_loop` takes."""
    arguments.check_options(strategy, name)
    return _loop.Options(
        _count(max_steps, "max_steps", 0, "trips"), _count(checkpoints, "checkpoints", 1, "carries"), strategy, name
    )


def prepare(
    cond_fun: Callable[[T], Any],
    body_fun: Callable[[T], T],
    init: T,
    options: _loop.Options,
    names: Sequence[str] | None = None,
) -> Callable[[], T]:
    """Traces a loop, whatever else its functions do, and returns a function that runs it.

    `names` names the leaves of the carry in errors and reports.

    `body_fun` is traced once, and again if that changes a weak type. `cond_fun` is called after each
    call of `body_fun`, and at last on `init`.
    """
    check_functions(cond_fun, body_fun)
    carry = Carry(init, names, "body_fun")
    body = carry.trace(body_fun, lambda new: [_flag(cond_fun(new))])
    going = _flag(cond_fun(carry.treedef.unflatten(body.init)))
    return lambda: carry.treedef.unflatten(_loop.bind(body.jaxpr, going, body.consts, body.init, options, carry.labels))


def check_functions(cond_fun: Any, body_fun: Any) -> None:
    for label, fun in (("cond_fun", cond_fun), ("body_fun", body_fun)):
        if not callable(fun):
            raise TypeError(f"{label} must be a function of the carry, but is of type {type(fun).__name__}.")


def _flag(value: Any) -> jax.Array:
    flag = jnp.asarray(arguments.numeric(value, "What cond_fun returns", "biuf", "a boolean, such as `i < 10`"))
    if flag.ndim:
        raise TypeError(
            f"cond_fun must return a scalar, but returns shape {flag.shape}. For a loop in each row, use jax.vmap "
            "over the loop; for one loop, reduce it with .any() or .all()."
        )
    return flag if flag.dtype == bool else flag != 0


def _count(value: Any, what: str, least: int, unit: str) -> int | None:
    if value is None:
        return None
    if isinstance(value, jax.core.Tracer):
        remedy = "Compare a counter with it in cond_fun" if what == "max_steps" else "Pass a Python integer"
        raise TypeError(f"{what} is traced, but must be known before tracing. {remedy}.")
    is_whole = isinstance(value, numbers.Integral) or (
        getattr(value, "shape", None) == () and jnp.issubdtype(value.dtype, jnp.integer)
    )
    if isinstance(value, bool) or not is_whole or not least <= value < 2**31:
        raise ValueError(f"{what} must be None or a whole number of {unit} from {least} to 2**31 - 1, not {value!r}.")
    return int(value)
