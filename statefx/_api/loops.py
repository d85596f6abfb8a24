"""`while_loop` for pure functions."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from statefx import _loop
from statefx._api import arguments
from statefx._compat import jax_core
from statefx._state.calls import Caller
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
    """`while cond_fun(carry): carry = body_fun(carry)`, under any JAX transform.

    >>> import jax, jax.numpy as jnp, statefx
    >>> def grow(rate, x):
    ...     return statefx.while_loop(lambda x: x < 8, lambda x: x * rate, x)
    >>> total = lambda rate: jax.vmap(grow, (None, 0))(rate, jnp.array([1.0, 5.0, 9.0])).sum()
    >>> float(total(2.0)), float(jax.grad(total)(2.0))
    (27.0, 17.0)

    Under `vmap`, a lane that has finished runs no more trips: it fires no callback and adds no NaN to a
    gradient, and the work is near the sum of the lanes' trips. Under `grad`, the loop keeps `checkpoints`
    carries and recomputes the rest, however many trips it takes. Effects fire only on the first run.

    The functions must be pure. If they create or write Haiku or Flax state, or draw a key from them, use
    `statefx.haiku.while_loop`, `statefx.linen.while_loop` or `statefx.nnx.while_loop`.

    Args:
        cond_fun: Gives a scalar from the carry; numbers count as true unless zero.
        body_fun: Gives the next carry, with the same structure, shapes and dtypes.
        init: The first carry, a pytree of arrays and numbers.
        max_steps: Ends the loop after this many trips, whatever `cond_fun` says.
        checkpoints: How many carries reverse mode keeps. The default is 32, or about
            `sqrt(2 * max_steps)` if that is fewer.
        strategy: For a `vmap` whose lanes end apart. "gather" or "cond" shrinks the batch as lanes finish,
            "select" keeps it whole, "loop" runs one lane after another, and "auto" goes by cost.
        name: Identifies the loop in plans, reports and profiles.

    Returns:
        The last carry.

    Raises:
        TypeError: If `body_fun` changes the structure or a type of the carry, or `cond_fun` gives no scalar.
        ValueError: If an option is invalid; if the body calls a collective over lanes or devices that can end
            apart; or if reverse mode would have to repeat an `io_callback`.
    """
    checked = options(max_steps, checkpoints, strategy, name)
    check_functions(cond_fun, body_fun)
    pure = Pure(repeats=True)
    cond_fun, body_fun = Caller(pure, {"cond_fun": cond_fun, "body_fun": body_fun}, (init,)).checked()
    with pure.branch():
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
    call of `body_fun`, and on `init` when the loop is run.
    """
    carry = Carry(init, names, "body_fun")
    body = carry.trace(body_fun, lambda new: [_flag(cond_fun(new))])

    def run() -> T:
        test, consts = jax_core.trace_open(
            lambda: [_flag(cond_fun(carry.treedef.unflatten(body.init)))], (), "cond_fun"
        )
        going = _loop.first_flag(test, consts, body.jaxpr, [*body.consts, *body.init])
        return carry.treedef.unflatten(_loop.bind(body.jaxpr, going, body.consts, body.init, options, carry.labels))

    return run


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
