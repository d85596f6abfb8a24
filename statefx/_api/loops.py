"""`while_loop` for pure functions."""

from collections.abc import Callable
from typing import Any, TypeVar

from statefx._api import arguments
from statefx._api.arguments import Strategy
from statefx._state import pure_loops
from statefx._state.purity import Pure

T = TypeVar("T")


def while_loop(
    cond_fun: Callable[[T], Any],
    body_fun: Callable[[T], T],
    init_val: T = arguments.NO_OPERAND,
    *,
    init: T = arguments.NO_OPERAND,
    max_steps: int | None = None,
    checkpoints: int | None = None,
    strategy: Strategy = "auto",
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
        init_val: The first carry, a pytree of arrays and numbers.
        init: Another name for `init_val`, the one that `scan` and linen use.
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
    if (init_val is arguments.NO_OPERAND) == (init is arguments.NO_OPERAND):
        raise TypeError("while_loop takes the first carry once: as its third argument, or as init_val=.")
    init_val = init if init_val is arguments.NO_OPERAND else init_val
    options = arguments.for_loop(cond_fun, body_fun, max_steps, checkpoints, strategy, name)
    return pure_loops.run(cond_fun, body_fun, init_val, options, Pure(repeats=True))
