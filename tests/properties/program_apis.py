"""What a random program may call, in three forms: statefx, plain JAX for `rewrite`, and the oracle.

The oracle is NumPy in float64, with Python's `if`, `while` and `for`. Its derivatives are central differences,
so it shares no rule with JAX. That works because only integers steer a program.
"""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import python_if, python_switch
from jax import lax
from oracles import python_while

import statefx

POLICIES = {
    "default": None,
    "dots": jax.checkpoint_policies.dots_saveable,
    "everything": jax.checkpoint_policies.everything_saveable,
}


def opaque(fun):
    """`fun` with a derivative of zero, so that a gradient is wrong if a custom rule gets lost."""
    return lambda *args: lax.stop_gradient(fun(*args))


tanh_by_jvp, tanh_by_vjp = jax.custom_jvp(opaque(jnp.tanh)), jax.custom_vjp(opaque(jnp.tanh))
tanh_by_jvp.defjvp(lambda xs, ts: (jnp.tanh(*xs), ts[0] * (1 - jnp.tanh(*xs) ** 2)))
tanh_by_vjp.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g * (1 - jnp.tanh(x) ** 2),))


def inner_product(a, b):
    return sum((x * y).sum() for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True))


class Ours:
    np = jnp
    skips_branches = True
    cond, switch, when = map(staticmethod, (statefx.cond, statefx.switch, statefx.when))
    while_loop, scan, dispatch = map(staticmethod, (statefx.while_loop, statefx.scan, statefx.dispatch))
    reset_if, periodic_reset = map(staticmethod, (statefx.reset_if, statefx.periodic_reset))
    jit, vmap, fold_in = map(staticmethod, (jax.jit, jax.vmap, jax.random.fold_in))

    def __init__(self, has_forward_mode):
        self.has_forward_mode = has_forward_mode
        self.tanh_by_rule = tanh_by_jvp if has_forward_mode else tanh_by_vjp

    def rewrite(self, fun):
        """`fun` takes an API first."""
        return statefx.rewrite(lambda *args: fun(Plain(self.has_forward_mode), *args))

    def checkpoint(self, fun, policy):
        return jax.checkpoint(fun, policy=POLICIES[policy])

    def slope(self, mode, fun, at, direction):
        """The derivative along `direction` of the first result of `fun`, and its second result."""
        if mode == "jvp":
            return jax.jvp(fun, (at,), (direction,), has_aux=True)[1:]
        gradient, aux = jax.grad(fun, has_aux=True)(at)
        return inner_product(gradient, direction), aux

    def write(self, how, buffer, index, value):
        return getattr(buffer.at[index], how)(value)

    def write_window(self, buffer, start, rows):
        return lax.dynamic_update_slice_in_dim(buffer, rows, start, 0)

    def read_window(self, buffer, start, size):
        return lax.dynamic_slice_in_dim(buffer, start, size)

    def twice_in_scratch(self, fun, x):
        scratch = jax.new_ref(fun(x))
        scratch[...] = fun(scratch[...])
        return scratch[...]

    def solve_triangle(self, lower, b):
        def solver(matrix, is_lower):
            return lambda _, b: opaque(lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=is_lower))(matrix, b)

        return lax.custom_linear_solve(lambda x: lower @ x, b, solver(lower, True), solver(lower.T, False))

    def square_root(self, a):
        start = jnp.ones(a.shape)
        return lax.custom_root(lambda x: x * x - a, start, lambda *_: opaque(jnp.sqrt)(a), lambda g, y: y / g(start))


class Plain(Ours):
    """Control flow as a package that knows nothing of statefx has it."""

    skips_branches = False

    def cond(self, pred, true_fun, false_fun, *operands, **_):
        return lax.cond(pred, true_fun, false_fun, *operands)

    def switch(self, index, branches, *operands, **_):
        return lax.switch(index, branches, *operands)

    def when(self, pred, fun, state, **_):
        return jax.tree.map(lambda new, old: lax.select(pred, new, old), fun(dict(state)), state)

    def while_loop(self, cond_fun, body_fun, init, *, max_steps, **_):
        goes_on = lambda carry: cond_fun(carry) & (max_steps is None or carry[0] < max_steps)
        return lax.while_loop(goes_on, body_fun, init)


def stacked(trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)


class Oracle:
    np = np
    skips_branches = True
    cond, switch, while_loop = map(staticmethod, (python_if, python_switch, python_while))
    tanh_by_rule, square_root, solve_triangle = map(staticmethod, (np.tanh, np.sqrt, np.linalg.solve))

    def when(self, pred, fun, operand, **_):
        return fun(operand) if pred else operand

    def scan(self, step, carry, xs, reverse=False, **_):
        ys = {}
        for i in sorted(range(len(xs)), reverse=reverse):
            carry, ys[i] = step(carry, xs[i])
        return carry, stacked(ys[i] for i in range(len(xs)))

    def dispatch(self, index, fun, experts, *operands, **_):
        return fun(experts[np.clip(index, 0, len(experts) - 1)], *operands)

    def reset_if(self, pred, state, init=0, *, axis=None, **_):
        fires = pred if axis is None else pred[:, None]
        return jax.tree.map(lambda x: np.where(fires, np.full_like(x, init), x), state)

    def periodic_reset(self, step, state, *, every, **_):
        return self.reset_if(step > 0 and step % every == 0, state)

    def twice_in_scratch(self, fun, x):
        return fun(fun(x))

    def jit(self, fun):
        return fun

    def checkpoint(self, fun, policy):
        return fun

    def rewrite(self, fun):
        oracle = Oracle()
        oracle.skips_branches = False
        return lambda *args: fun(oracle, *args)

    def vmap(self, fun, in_axes, axis_size):
        def lane(i, args):
            take = lambda axis, arg: arg if axis is None else jax.tree.map(lambda x: np.take(x, i, axis), arg)
            return jax.tree.map(take, in_axes, args, is_leaf=lambda axis: axis is None)

        return lambda *args: stacked(fun(*lane(i, args)) for i in range(axis_size))

    def fold_in(self, key, number, compiled=jax.jit(jax.random.fold_in)):  # noqa: B008
        return np.asarray(compiled(key, number))

    def slope(self, mode, fun, at, direction, step=2e-5):
        moved = lambda by: fun(jax.tree.map(lambda x, d: x + by * d, at, direction))[0]
        return (moved(step) - moved(-step)) / (2 * step), fun(at)[1]

    def write(self, how, buffer, index, value):
        buffer = buffer.copy()
        if isinstance(index, np.integer) and index >= len(buffer):  # JAX drops it.
            return buffer
        if how == "set":
            buffer[index] = value
        else:
            np.add.at(buffer, index, value)
        return buffer

    def write_window(self, buffer, start, rows):
        start = min(start, len(buffer) - len(rows))
        return self.write("set", buffer, slice(start, start + len(rows)), rows)

    def read_window(self, buffer, start, size):
        return buffer[min(start, len(buffer) - size) :][:size]
