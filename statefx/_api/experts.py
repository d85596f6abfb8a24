"""`dispatch`: one function, and for each call one of many sets of weights."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from statefx._api import arguments, conditionals, expert_placement
from statefx._cost.call_sites import Masking
from statefx._jaxpr import arrays
from statefx._state import masked_experts, types
from statefx._state.caller import on_copies
from statefx._state.purity import Pure, Trusted
from statefx._state.router import route

Fun = Callable[..., Any]


def dispatch(
    index: ArrayLike,
    fun: Callable[..., Any],
    stacked: Any,
    *operands: Any,
    where: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    strategy: arguments.Strategy = "auto",
    rates: Sequence[float] | None = None,
    name: str | None = None,
) -> Any:
    """`fun(jax.tree.map(lambda a: a[index], stacked), *operands)`, without a copy of the weights for each lane.

    >>> import jax.numpy as jnp, statefx
    >>> experts = jnp.stack([jnp.eye(2), 10 * jnp.eye(2)])
    >>> statefx.dispatch(jnp.array([1, 0, 1]), lambda w, x: x @ w, experts, jnp.ones((3, 2))).tolist()
    [[10.0, 10.0], [1.0, 1.0], [10.0, 10.0]]

    Lanes, of an array `index` or of a `vmap`, are grouped by expert, and each expert runs on its own. There is no
    capacity and no lane is dropped. Top-k is `dispatch(choices[B, T, K], fun, stacked, x[B, T, 1, D])`. Under `grad`,
    an expert that no lane picks gets zeros.

    With an array `index`, `fun` sees the whole batch, and the result is that of a `switch` over the experts. What
    `fun` does with the weights must treat each token by itself, though other work, such as drawing a dropout mask,
    need not. statefx cannot tell that of a kernel, or of dropout inside a `scan` or a `cond`, and refuses them. For
    those, pass a scalar index and put `jax.vmap` around the call.

    If a mesh axis splits the experts, their weights stay where they are. If it splits the lanes too, those travel to
    their experts and back in rounds of `all_to_all`: one for even routing, and about as many as the axis has devices
    if all lanes pick one expert. Otherwise each device runs the lanes of its own experts, and a sum joins the results.

    On a manual axis every device must reach the call, so it is refused in a branch that only some take, and under
    `checkify`. A large value that `fun` closes over, and that may differ between devices, is sent once to each. With a
    scalar index, `fun` may not call `lax.axis_index` over that axis, since it runs on the expert's device.

    Args:
        index: An integer, clamped into range, or an array of lanes as for `cond`.
        fun: A pure function of one expert's weights and the operands. It is traced once.
        stacked: A pytree, such as an NNX module or Haiku or linen parameters, with the experts on the first axis
            of every leaf.
        *operands: Pytrees passed to `fun`.
        where: A mask whose axes lead those of `index`. Where it is false, a lane goes to no expert and gets zeros.
        axis_name: The automatic or manual mesh axis that splits the experts, or a tuple of them. An explicit axis is
            read from the type of `stacked`, and an automatic one is inferred from its sharding if this is left out.
            Under a manual one, `stacked` is this device's share, and `index` counts
            the experts of all devices.
        strategy: As for `cond`. "select" runs every expert on every lane.
        rates: Each expert's share of the calls. It sizes the passes and never changes a result.
        name: Identifies the call in plans, reports and profiles.

    Returns:
        The result of `fun`.

    Raises:
        TypeError: If `index` is not an integer, or `fun` is not callable.
        ValueError: If the first axes of `stacked` differ, or `fun` changes a framework's state; if the mesh has no
            such axis, or it does not divide the number of experts; if `fun` would need every expert on every token.
    """
    arguments.check_callable({"fun": fun})
    count = _count_experts(stacked)
    expert_axes, manual_axes = expert_placement.axes(stacked, axis_name, count)

    def take(leaf: jax.Array, index: jax.Array) -> jax.Array:
        aval = jax.typeof(leaf)
        # JAX slices no dimension that an explicit axis splits. Lowering leaves the stack where it is all the same.
        whole = arrays.without_axes(aval, arrays.mesh_names(aval.sharding.spec[0]))
        leaf = leaf if whole == aval else jax.reshard(leaf, whole.sharding)
        return arrays.row(leaf, index)

    total = count * math.prod(lax.axis_size(axis) for axis in manual_axes)
    index = _with_idle_lanes(arguments.clamped(index, total), where, total)

    def on_device(
        index: Any, fun: Fun, stacked: Any, operands: Sequence[Any], masking: Masking | None, **fields: Any
    ) -> Any:
        def one_expert(stacked: Any, *operands: Any) -> Any:
            weights = jax.tree.map(lambda leaf: take(leaf, call.index), stacked)
            output = on_copies("fun", lambda one: fun(one, *operands), (stacked,), (weights,), Pure())
            # An operand that came out as it went in would pass the conditional by, and get no zeros.
            return output if where is None else jax.tree.map(_copied, output)

        bytes_each = sum(arrays.nbytes(types.type_of(leaf)) for leaf in jax.tree.leaves(stacked)) // count
        fields |= {"expert_bytes": bytes_each, "is_clamped": where is None}
        shares = rates if fields["experts"] == total else None
        call = arguments.for_dispatch(index, one_expert, strategy, shares, name, masking, **fields)
        if fields.get("expert_axes") or fields.get("manual_axes"):  # Even a known index has to go where its expert is.
            traced = lax.optimization_barrier(jnp.asarray(call.index))
            call = dataclasses.replace(call, index=arrays.vary(traced, expert_placement.tracked(manual_axes)))
        own = expert_placement.distinct(stacked, is_sharded=bool(expert_axes or manual_axes))
        return route(call, (own, *operands), Trusted() if masking else Pure())

    def one_lane(index: Any, fun: Fun, stacked: Any, operands: Sequence[Any], masking: Masking | None = None) -> Any:
        blank = lambda: jax.tree.map(lambda leaf: arrays.zeros(masked_experts.expert_type(leaf, index)), stacked)
        results = expert_placement.if_alike(lambda: fun(blank(), *operands), index, manual_axes)
        if results is None:
            axes = {"expert_axes": expert_axes, "manual_axes": manual_axes}
            return on_device(index, fun, stacked, operands, masking, experts=total, **axes)
        # Every device has this lane. The one with its expert runs it, and a sum tells the others.
        here = lambda: on_device(index % count, fun, stacked, operands, masking, experts=count)
        nothing = lambda: jax.tree.map(arrays.zeros, results)
        own = conditionals.cond(
            index // count == lax.axis_index(manual_axes), here, nothing, strategy="cond", rate=count / total
        )
        return jax.tree.map(lambda x: lax.psum(x, manual_axes).astype(x.dtype), own)

    if np.ndim(index):
        return masked_experts.run(index, fun, stacked, operands, one_lane)
    return one_lane(index, fun, stacked, operands)


def _with_idle_lanes(index: Any, where: ArrayLike | None, experts: int) -> Any:
    """The index, which is past the last expert where a lane goes to none."""
    if where is None:
        return index
    live = arguments.predicate(where, "where")
    if live.ndim > index.ndim or any(1 not in sizes and sizes[0] != sizes[1] for sizes in zip(live.shape, index.shape)):
        raise ValueError(
            f"where has shape {live.shape}, but its axes must lead those of index, which has shape {index.shape}. "
            "Give it one flag for each token."
        )
    return jnp.where(jnp.expand_dims(live, range(live.ndim, index.ndim)), index, experts)


def _copied(x: Any) -> Any:
    return jnp.array(x) if types.is_array(x) else x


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
        "Stack each leaf, and let fun close over what the experts share."
    )
