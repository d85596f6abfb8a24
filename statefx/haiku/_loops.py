"""`while_loop` inside `hk.transform`."""

from collections.abc import Callable
from typing import Any, TypeVar

from statefx._api import arguments
from statefx._api.arguments import Strategy
from statefx._state import stateful_loops
from statefx.haiku._store import HaikuStore

T = TypeVar("T")


def while_loop(
    cond_fun: Callable[[T], Any],
    body_fun: Callable[[T], T],
    init_val: T,
    *,
    max_steps: int | None = None,
    checkpoints: int | None = None,
    strategy: Strategy = "auto",
    name: str | None = None,
) -> T:
    """`hk.while_loop`, whose body may also create parameters and state, and which has gradients.

    >>> import haiku as hk, jax, jax.numpy as jnp, statefx.haiku
    >>> def model(x):
    ...     def body(x):
    ...         hk.set_state("trips", hk.get_state("trips", (), init=jnp.zeros) + 1)
    ...         return x * hk.get_parameter("gain", (), init=hk.initializers.Constant(2))
    ...     return statefx.haiku.while_loop(lambda x: x < 10, body, x)
    >>> model = hk.transform_with_state(model)
    >>> params, state = model.init(jax.random.key(0), 99.0)  # No trip, and the parameter exists.
    >>> y, state = model.apply(params, state, None, 3.0)
    >>> float(y), int(state["~"]["trips"])
    (12.0, 2)

    A module that the body builds is one module for all trips, initialised as if the body ran once. Only the state
    that the body changes is carried, and each trip draws the keys that it would in a Python `while`.

    Under `vmap` and `grad` it is `statefx.while_loop`. If lanes make different numbers of trips, state that the body
    writes needs a batch axis. A random stream that they share stays shared, and moves past all their draws.

    Args:
        cond_fun: Whether to go on. It may read state, but not write it or draw keys.
        body_fun: Gives the next carry. It is traced more than once.
        init_val: The first carry.
        max_steps: Ends the loop after this many trips.
        checkpoints: How many carries reverse mode keeps.
        strategy: As for `statefx.while_loop`.
        name: Identifies the loop in plans, reports and profiles.

    Returns:
        The last carry.

    Raises:
        TypeError: If the body changes the structure, shape or dtype of the carry or of some state.
        ValueError: Outside a transform; if `cond_fun` changes state; if the body sets state that has no value yet.
    """
    options = arguments.for_loop(cond_fun, body_fun, max_steps, checkpoints, strategy, name)
    return stateful_loops.run(cond_fun, body_fun, init_val, options, HaikuStore("while_loop"))
