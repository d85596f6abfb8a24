"""`while_loop` over NNX objects."""

from collections.abc import Callable
from typing import Any, TypeVar

from statefx._api import arguments
from statefx._api.arguments import Strategy
from statefx._state import stateful_loops
from statefx.nnx._store import NnxStore

T = TypeVar("T")


def while_loop(
    cond_fun: Callable[[T], Any],
    body_fun: Callable[[T], T],
    init_val: T,
    *,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    max_steps: int | None = None,
    checkpoints: int | None = None,
    strategy: Strategy = "auto",
    name: str | None = None,
) -> T:
    """`nnx.while_loop`, whose body may also change modules that it closes over, and which has gradients.

    >>> from flax import nnx
    >>> import jax.numpy as jnp, statefx.nnx
    >>> class Doubler(nnx.Module):
    ...     def __init__(self):
    ...         self.trips = nnx.Variable(jnp.int32(0))
    ...     def __call__(self, x):
    ...         self.trips[...] += 1
    ...         return 2 * x
    >>> doubler = Doubler()
    >>> y = statefx.nnx.while_loop(lambda x: x < 10, doubler, 3.0)
    >>> float(y), int(doubler.trips[...])
    (12.0, 2)

    The functions get the objects themselves, in the carry or through a closure. Only the Variables that the body
    changes are carried, and each trip draws the keys that it would in a Python `while`.

    Under `vmap` and `grad` it is `statefx.while_loop`. If lanes make different numbers of trips, Variables that the
    body writes need a batch axis. An `nnx.Rngs` that they share stays shared, and moves past all their draws.

    Args:
        cond_fun: Whether to go on. It may read Variables, but not write them or draw keys.
        body_fun: Gives the next carry. It is traced more than once.
        init_val: The first carry. It may hold modules and Variables.
        graph: Changes nothing, since sharing always holds.
        graph_updates: Likewise.
        max_steps: Ends the loop after this many trips.
        checkpoints: How many carries reverse mode keeps.
        strategy: As for `statefx.while_loop`.
        name: Identifies the loop in plans, reports and profiles.

    Returns:
        The last carry, with the same objects wherever the body returned those that it was given.

    Raises:
        TypeError: If the body changes the structure, shape or dtype of the carry or of a Variable.
        ValueError: If `cond_fun` changes a Variable, or the body the structure or static attributes of a module.
    """
    options = arguments.for_loop(cond_fun, body_fun, max_steps, checkpoints, strategy, name)
    store = NnxStore({"carry": init_val, "cond_fun": cond_fun, "body_fun": body_fun})
    return stateful_loops.run(cond_fun, body_fun, init_val, options, store)
