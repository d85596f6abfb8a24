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

    The functions must be pure, though they may print, call back, check, and use Refs that they close over. If they
    create or write Haiku or Flax state, or draw a key from them, use `statefx.haiku.while_loop`,
    `statefx.linen.while_loop` or `statefx.nnx.while_loop`.

    In a batch, a write to part of a large carry stays in place. A buffer that each trip reads whole, as attention reads
    its cache, is copied when its lane moves to a smaller batch, but not on each trip. A body with effects runs one lane
    after another, and so do draws from `rbg` keys. To bound the time to compile, a light inner loop may keep its batch
    whole, and so does a loop inside a batched conditional.

    A trip that stores one row of a buffer, or reads one, costs only that row in the gradient too. If trips read rows
    that earlier ones stored, each checkpoint holds the buffer, so the gradient keeps fewer and recomputes a block of
    trips at a time. In the gradient of a batch, an inner loop over a lane's buffer copies it on each outer trip,
    unless the lanes run one after another, as "auto" has them do on a CPU.

    `jax.hessian` keeps a tangent beside each checkpoint, while the memory of `grad` of `grad` grows with the square of
    their number. A gradient calls a `pure_callback` again. It refuses a body whose derivative needs the result of
    `io_callback` or `lax.rng_uniform`, since a second run need not repeat that. A function with a custom derivative
    rule cannot take a Ref inside the loop.

    Args:
        cond_fun: Gives a scalar from the carry; numbers count as true unless zero.
        body_fun: Gives the next carry, with the same structure, shapes and dtypes.
        init_val: The first carry, a pytree of arrays and numbers. A Python number takes the dtype that the body
            gives it.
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
        ValueError: If an option is invalid; if reverse mode would have to repeat an `io_callback`; or if the body
            calls a collective over lanes or devices that can end apart, which `lax.pmax` in `cond_fun` prevents.
    """
    if (init_val is arguments.NO_OPERAND) == (init is arguments.NO_OPERAND):
        raise TypeError("while_loop takes the first carry once: as its third argument, or as init_val=.")
    init_val = init if init_val is arguments.NO_OPERAND else init_val
    options = arguments.for_loop(cond_fun, body_fun, max_steps, checkpoints, strategy, name)
    return pure_loops.run(cond_fun, body_fun, init_val, options, Pure(repeats=True))
