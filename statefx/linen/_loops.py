"""`while_loop` inside a linen module."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import flax.linen as nn
from flax.core import FrozenDict
from flax.core.scope import CollectionFilter, union_filters

from statefx._api import arguments
from statefx._api.arguments import Strategy
from statefx._state import stateful_loops
from statefx.linen import _compat as linen_private
from statefx.linen._conditionals import check_module
from statefx.linen._store import LinenLoopStore

T = TypeVar("T")
_NONE_LISTED: Mapping[Any, bool] = FrozenDict()


def while_loop(
    cond_fn: Callable[[Any, T], Any],
    body_fn: Callable[[Any, T], T],
    mdl: nn.Module,
    init: T,
    carry_variables: CollectionFilter = True,
    broadcast_variables: CollectionFilter = True,
    split_rngs: Mapping[Any, bool] = _NONE_LISTED,
    *,
    max_steps: int | None = None,
    checkpoints: int | None = None,
    strategy: Strategy = "auto",
    name: str | None = None,
) -> T:
    """`nn.while_loop`, whose body may also create variables and use modules that it closes over.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, statefx.linen
    >>> class Model(nn.Module):
    ...     @nn.compact
    ...     def __call__(self, x):
    ...         def body(m, x):
    ...             m.variable("stats", "trips", jnp.zeros, ()).value += 1
    ...             return x * m.param("gain", nn.initializers.constant(2), ())
    ...         return statefx.linen.while_loop(lambda m, x: x < 10, body, self, x)
    >>> variables = Model().init(jax.random.key(0), 99.0)  # No trip, and the variables exist.
    >>> y, changed = Model().apply(variables, 3.0, mutable="stats")
    >>> float(y), int(changed["stats"]["trips"])
    (12.0, 2)

    A module that the body builds is one module for all trips, initialised as if the body ran once. No filter is
    needed: only the variables that the body changes are carried, and each trip draws fresh keys.

    Under `vmap` and `grad` it is `statefx.while_loop`, so it has gradients. If lanes make different numbers of trips,
    variables that the body writes need a batch axis.

    Args:
        cond_fn: Whether to go on, called as `cond_fn(mdl, carry)`. It may read variables, but not write them.
        body_fn: Gives the next carry, called likewise. It is traced more than once.
        mdl: A bound module, usually `self`.
        init: The first carry.
        carry_variables: The collections that can be written through `mdl`.
        broadcast_variables: Further collections that can be read through `mdl`, and created at init.
        split_rngs: Filters of streams. Those that map to False give the same keys on every trip.
        max_steps: Ends the loop after this many trips.
        checkpoints: How many carries reverse mode keeps.
        strategy: As for `statefx.while_loop`.
        name: Identifies the loop in plans, reports and profiles.

    Returns:
        The last carry.

    Raises:
        TypeError: If the body changes the structure, shape or dtype of the carry or of a variable.
        ValueError: If `mdl` is not bound; if `cond_fn` changes a variable; if the body puts or sows one that has
            no value yet.
    """
    check_module(mdl, "while_loop")
    options = arguments.for_loop(cond_fn, body_fn, max_steps, checkpoints, strategy, name)
    if not isinstance(split_rngs, Mapping):
        raise TypeError(f"split_rngs must map streams to booleans, such as {{'dropout': True}}, not {split_rngs!r}.")
    linen_private.set_up(mdl)
    store = LinenLoopStore(mdl, split_rngs, cond_fn, body_fn, init)
    readable = union_filters(carry_variables, broadcast_variables)
    filters = linen_private.Filters(readable, readable if mdl.is_initializing() else carry_variables)
    cond_fun, body_fun = (functools.partial(linen_private.as_method(fun, filters), mdl) for fun in (cond_fn, body_fn))
    return stateful_loops.run(cond_fun, body_fun, init, options, store)
