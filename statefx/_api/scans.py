"""`scan`, with a bound on the memory of its gradient."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from statefx._api import arguments
from statefx._compat import jax_core
from statefx._compat.jax_core import Aval, PyTree
from statefx._cond import deferred_rows
from statefx._jaxpr import arrays, scan_guard
from statefx._lanes import batch_axes
from statefx._loop import builder
from statefx._loop.builder import Options
from statefx._state import caller, carries, types
from statefx._state.carries import Carry
from statefx._state.purity import Pure
from statefx._state.traces import Flat

T = TypeVar("T")


def scan(
    f: Callable[[T, Any], tuple[T, Any]],
    init: T,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    checkpoints: int | None = None,
) -> tuple[T, Any]:
    """`lax.scan`, whose gradient can keep a fixed number of carries and recompute the rest.

    >>> import jax, jax.numpy as jnp, statefx
    >>> def balance(rate):
    ...     step = lambda total, deposit: (total * rate + deposit, total)
    ...     return statefx.scan(step, 0.0, jnp.ones(100), checkpoints=8)[0]
    >>> float(jax.grad(balance)(1.0))
    4950.0

    Under `grad`, `lax.scan` keeps the intermediate values of every step. With `checkpoints`, this keeps
    that many carries and the intermediate values of one step. About `sqrt(2 * length)` checkpoints cost one
    more forward pass, and fewer cost a few more. Effects in `f` fire once for each step. Under `vmap`, all
    lanes take each step together, as in `lax.scan`.

    If a large row of `xs` is used by one of statefx's conditionals and nowhere else, it is sliced only when a branch
    that reads it runs, which under `vmap` means on any lane. So the weights of a skipped layer are not copied, where
    `lax.scan` copies them.

    A second derivative keeps `custom_jvp` rules, such as that of `lax.custom_root`, which `lax.scan` drops before
    JAX 0.12.

    Args:
        f: `f(carry, x)` returns the next carry, of the same types, and an output for this step.
        init: The first carry, a pytree of arrays and numbers.
        xs: A pytree of arrays to take one row of at each step, or None.
        length: The number of steps. Needed only if `xs` has no arrays.
        reverse: Whether to go from the last row to the first.
        unroll: As in `lax.scan`. It has no effect with `checkpoints`.
        checkpoints: How many carries the gradient keeps. With None, it keeps what `lax.scan` does.

    Returns:
        The last carry, and the outputs of all steps, stacked.

    Raises:
        TypeError: If `f` does not return a pair, or changes the structure or a type of the carry.
        ValueError: If `checkpoints` is not a positive integer, or the lengths disagree.
    """
    slots = arguments.count(checkpoints, "checkpoints", 1, "carries")
    pure = Pure(repeats=True)
    checks = caller.Caller(pure, {"f": f}, (init, xs))
    with contextlib.ExitStack() as stack:
        stack.enter_context(pure.branch())
        if caller.may_be_state((init, xs)):
            (f,) = checks.checked()
        else:  # `f` stays itself, so that `lax.scan` finds it in its cache.
            stack.enter_context(checks.watching())
        if slots is None or (steps := _length(xs, length)) == 0:
            run = functools.partial(lax.scan, f, init, xs, length, reverse, unroll)
            if deferred_rows.has_large_rows(xs):
                run = functools.partial(deferred_rows.in_scan, run)
            return _plain(run, init)
        options = Options(checkpoints=slots)
        if isinstance(steps, int):  # An export may leave it open.
            options = Options(checkpoints=min(slots, steps), length=steps)
        return _as_loop(f, init, xs, steps, reverse, options)


def _plain(run: Callable[[], tuple[T, Any]], init: T) -> tuple[T, Any]:
    """`lax.scan`, without the two ways in which it is silently wrong."""
    carry, outputs = scan_guard.with_rules_kept(run)
    first = Flat(*jax.tree.flatten(init))
    for i, (x, last) in enumerate(zip(first.leaves, jax.tree.leaves(carry))):
        if types.is_array(x) and types.is_array(last) and not types.fits(x, dtype := types.type_of(last).dtype):
            carries.check_fits(x, dtype, f"{first.labels('carry')[i]} in init")
    return carry, outputs


def _as_loop(f: Callable[..., Any], init: T, xs: PyTree, steps: int, reverse: bool, options: Options) -> tuple[T, Any]:
    """A loop that carries a counter and the stacked outputs, and has `xs` among its constants."""
    inputs, x_tree = jax.tree.flatten(jax.tree.map(jnp.asarray, xs))
    output = Flat([], None)

    def step(carry: T, *x: jax.Array) -> T:
        nonlocal output
        result = f(carry, x_tree.unflatten(x))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"f must return a pair, the next carry and an output, but returns {jax.tree.structure(result)}. "
                "With no output, return `carry, None`."
            )
        output = Flat(*jax.tree.flatten(result[1]))
        return result[0]

    def hand_over_output(_: T) -> list[Any]:
        """Keeps no tracer, which would outlive its trace."""
        nonlocal output
        leaves, output = output.leaves, Flat([], output.treedef)
        return leaves

    carry = Carry(init, None, "f")
    row_avals = [cast(Aval, core.mapped_aval(steps, 0, jax.typeof(rows))) for rows in inputs]
    body = carry.trace(step, hand_over_output, row_avals)
    count = output.treedef.num_leaves
    stacks = [arrays.zeros(arrays.with_lanes(aval, steps)) for aval in body.jaxpr.out_avals[:count]]
    first = len(body.jaxpr.in_avals) - len(inputs)
    waiting = deferred_rows.only_in_branches(body.jaxpr, range(first, first + len(inputs)))
    deferred = {i: lax.stop_gradient(inputs[i - first]) for i in waiting}

    def trip(done: jax.Array, *state: jax.Array) -> list[Any]:
        at = steps - 1 - done if reverse else done
        x = [arrays.row(rows, at) for rows in inputs]
        results = deferred_rows.run(body.jaxpr, [*body.consts, *state[count:], *x], deferred, at)
        written = [_store_once(stack, y, at) for stack, y in zip(state[:count], results)]
        return [done + 1 < steps, done + 1, *written, *results[count:]]

    start = [jnp.int32(0), *stacks, *body.init]
    jaxpr, consts = jax_core.trace_open(trip, list(map(jax.typeof, start)), "f")
    _, *results = builder.bind(jaxpr, jnp.asarray(steps) > 0, consts, start, options)
    return carry.treedef.unflatten(results[count:]), output.treedef.unflatten(map(batch_axes.stacked, results[:count]))


@jax.custom_jvp
def _store_once(stack: jax.Array, row: jax.Array, at: jax.Array) -> jax.Array:
    return arrays.with_row(stack, row, at, 0)


@_store_once.defjvp
def _store_once_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, Any]:
    """The row's tangent is still zero, so this adds. The backward loop then only reads the stack's cotangent, and a
    second gradient need not checkpoint it.
    """
    stack_tangent, row_tangent, _ = tangents
    if stack_tangent.dtype != jax.dtypes.float0:
        stack_tangent = stack_tangent.at[primals[2]].add(row_tangent, mode="clip")
    return _store_once(*primals), stack_tangent


def _length(xs: PyTree, length: int | None) -> int:
    flat = Flat(*jax.tree.flatten(xs))
    lengths = {} if length is None else {"length": length}
    for label, x in zip(flat.labels("xs"), flat.leaves):
        if isinstance(x, jax.Ref):
            raise TypeError(f"{label} is a Ref, which a scan with checkpoints cannot slice. Close over it instead.")
        if not getattr(x, "shape", ()):
            raise ValueError(f"{label} has no axis to scan over. Close over a value that is the same at each step.")
        lengths[label] = x.shape[0]
    if not lengths:
        raise ValueError("scan has no arrays in xs and no length. Give it one of them.")
    first, *others = lengths.values()
    if any(other != first for other in others):
        raise ValueError(f"The numbers of steps disagree: {lengths}. Give all of xs the same leading axis.")
    if isinstance(first, jax.core.Tracer):
        raise TypeError("length is traced, but must be known before tracing. Use statefx.while_loop.")
    if jax.export.is_symbolic_dim(first):
        return cast(int, first)
    if first < 0:
        raise ValueError(f"length cannot be negative, but is {first}.")
    return int(first)
