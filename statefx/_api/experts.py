"""`dispatch`: one function, and for each call one of many sets of weights."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from statefx._api import arguments
from statefx._jaxpr import arrays
from statefx._state import types
from statefx._state.caller import on_copies
from statefx._state.purity import Pure
from statefx._state.router import route


def dispatch(
    index: ArrayLike,
    fun: Callable[..., Any],
    stacked: Any,
    *operands: Any,
    strategy: str = "auto",
    rates: Sequence[float] | None = None,
    name: str | None = None,
) -> Any:
    """`fun(jax.tree.map(lambda a: a[index], stacked), *operands)`, without a copy of the weights for each lane.

    >>> import jax, jax.numpy as jnp, statefx
    >>> experts = jnp.stack([jnp.eye(2), 10 * jnp.eye(2)])
    >>> token = lambda choice, x: statefx.dispatch(choice, lambda w, x: x @ w, experts, x)
    >>> jax.vmap(token)(jnp.array([1, 0, 1]), jnp.ones((3, 2))).tolist()
    [[10.0, 10.0], [1.0, 1.0], [10.0, 10.0]]

    Under `vmap`, lanes are grouped by `index`, and each expert runs on its own. There is no capacity and no lane
    is dropped. For top-k, `vmap` over a token's k indices. Under `grad`, an expert that no lane picks gets zeros.

    Args:
        index: A scalar integer, clamped into range.
        fun: A pure function of one expert's weights and the operands. It is traced once.
        stacked: A pytree, such as an NNX module or Haiku or linen parameters, with the experts on the first axis
            of every leaf.
        *operands: Pytrees passed to `fun`.
        strategy: As for `cond`. "select" runs every expert on every lane.
        rates: Each expert's share of the calls. It sizes the passes and never changes a result.
        name: Identifies the call in plans, reports and profiles.

    Returns:
        The result of `fun`.

    Raises:
        TypeError: If `index` is not a scalar integer, or `fun` is not callable.
        ValueError: If the first axes of `stacked` differ, or `fun` changes a framework's state.
    """
    count = _count_experts(stacked)
    bytes_each = sum(arrays.nbytes(types.type_of(leaf)) for leaf in jax.tree.leaves(stacked)) // count

    def one_expert(stacked: Any, *operands: Any) -> Any:
        take = lambda leaf: lax.dynamic_index_in_dim(leaf, call.index, 0, False, allow_negative_indices=False)
        return on_copies("fun", lambda one: fun(one, *operands), (given,), (jax.tree.map(take, stacked),), Pure())

    given = stacked
    arguments.check_callable({"fun": fun})
    call = arguments.for_dispatch(index, one_expert, count, bytes_each, strategy, rates, name)
    return route(call, (stacked, *operands), Pure())


def _count_experts(stacked: Any) -> int:
    by_length: dict[int | None, list[str]] = {}
    for path, leaf in jax.tree.leaves_with_path(stacked):
        length = np.shape(leaf)[0] if types.is_array(leaf) and np.ndim(leaf) else None
        by_length.setdefault(length, []).append(f"stacked{jax.tree_util.keystr(path)}")
    lengths = list(by_length)
    if len(lengths) == 1 and lengths[0]:
        return lengths[0]
    if not lengths or lengths == [0]:
        raise ValueError("stacked holds no expert. Give it at least one array, with the experts on its first axis.")

    def group(length: int | None) -> str:
        names = by_length[length]
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        return f"{'none' if length is None else length} in {', '.join(names[:3])}{more}"

    found = "; ".join(map(group, lengths))
    raise ValueError(
        f"Every leaf of stacked needs the experts on its first axis, but that axis is {found}. "
        "Stack each leaf, and pass what the experts share as an operand."
    )
