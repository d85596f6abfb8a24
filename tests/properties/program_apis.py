"""What a random program may call, in three forms: statefx, plain JAX for `rewrite`, and the oracle.

The oracle is NumPy in float64, with Python's `if`, `while` and `for`. Its derivatives are central differences,
so it shares no rule with JAX. That works because only integers steer a program.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from helpers import python_if, python_switch
from jax import P, lax
from oracles import python_while
from program_lockstep import gathered, on_each_device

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


AXIS = "devices"


def times_one(x):
    """The factor is 1 only if every device adds its share."""
    count = lax.axis_size(AXIS)
    return x * lax.psum((lax.axis_index(AXIS) + 1.0) / (count * (count + 1) / 2), AXIS)


identity_by_jvp, identity_by_vjp = jax.custom_jvp(lax.stop_gradient), jax.custom_vjp(lax.stop_gradient)
identity_by_jvp.defjvp(lambda xs, ts: (*xs, times_one(*ts)))
identity_by_vjp.defvjp(lambda x: (x, None), lambda _, g: (times_one(g),))


def with_slope(fun, factor, c, x):
    """`fun(c, x)` in a form that a second derivative can pass through, which `lax.while_loop` is not."""
    fixed = lax.stop_gradient(x)
    return fun(c, fixed) + factor(c) * (x - fixed)


def alike(*values):
    """The values, typed as varying over the same axes of a `shard_map`. JAX's solvers fail to see to that."""
    axes = frozenset().union(*(jax.typeof(x).mat.varying for x in values))
    return [
        lax.pcast(x, tuple(more), to="varying") if (more := axes - jax.typeof(x).mat.varying) else x for x in values
    ]


def by_axis(fun, in_axes, *args):
    return jax.tree.map(fun, in_axes, *args, is_leaf=lambda axis: axis is None)


def inner_product(a, b):
    return sum((x * y).sum() for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True))


class Ours:
    np = jnp
    skips_branches = True
    cond, switch, when = map(staticmethod, (statefx.cond, statefx.switch, statefx.when))
    while_loop, dispatch = map(staticmethod, (statefx.while_loop, statefx.dispatch))
    reset_if, periodic_reset = map(staticmethod, (statefx.reset_if, statefx.periodic_reset))
    jit, vmap, fold_in = map(staticmethod, (jax.jit, jax.vmap, jax.random.fold_in))
    psum, pmean, pmax = (staticmethod(functools.partial(f, axis_name=AXIS)) for f in (lax.psum, lax.pmean, lax.pmax))

    def __init__(self, has_forward_mode):
        self.has_forward_mode = has_forward_mode
        self.tanh_by_rule = tanh_by_jvp if has_forward_mode else tanh_by_vjp
        self.identity_by_psum = identity_by_jvp if has_forward_mode else identity_by_vjp

    def scan(self, step, init, xs, **options):
        """`lax.scan` refuses a carry that differs between devices at times, unless it is typed so throughout."""

        def typed_step(carry, x):
            new, y = step(carry, x)
            return jax.tree.map(self.like, new, carry), y

        varying = lambda: jax.tree.map(lambda x: self.like(x, lax.axis_index(AXIS)), init)
        run = lambda init: statefx.scan(typed_step, init, xs, **options)
        return self.unless_refused(TypeError, "to='varying'", lambda: run(init), lambda: run(varying()))

    def rewrite(self, fun):
        """`fun` takes an API first."""
        return statefx.rewrite(lambda *args: fun(Plain(self.has_forward_mode), *args))

    def checkpoint(self, fun, policy):
        return jax.checkpoint(fun, policy=POLICIES[policy])

    def slopes(self, mode, fun, at, direction):
        """`fun` gives two numbers and an extra. This gives their derivatives along `direction`, and the extra.

        The second number depends on "gain" alone, and the first on the rest, so one gradient serves both.
        """
        if mode == "jvp":
            direction = jax.tree.map(jnp.asarray, direction)  # `shard_map` takes no NumPy array for a tangent.
            return jax.jvp(fun, (at,), (direction,), has_aux=True)[1:]
        gradient, aux = jax.grad(lambda at: (sum((out := fun(at))[0]), out[1]), has_aux=True)(at)
        along = lambda names: inner_product(*([tree[name] for name in names] for tree in (gradient, direction)))
        return (along(sorted(at.keys() - {"gain"})), along(at.keys() & {"gain"})), aux

    def over_devices(self, kind, fun, in_axes, axis_size):
        if kind == "pmap":
            return jax.pmap(fun, AXIS, in_axes=in_axes)

        def device(*args):
            own = lambda axis, arg: arg if axis is None else jax.tree.map(lambda x: x[0], arg)
            return jax.tree.map(lambda x: x[None], fun(*by_axis(own, in_axes, args)))

        mesh = jax.sharding.Mesh(jax.devices()[:axis_size], (AXIS,))
        specs = by_axis(lambda axis: P() if axis is None else P(AXIS), in_axes)
        return jax.shard_map(device, mesh=mesh, in_specs=specs, out_specs=P(AXIS), check_vma=kind == "shard_map")

    def per_device(self, x):
        """`x`, typed as differing between devices."""
        return jnp.where(lax.axis_index(AXIS) < 0, 0, x)

    def like(self, x, other):
        return alike(x, other)[0]

    def when_each(self, mask, fun, x, **options):
        return statefx.when(mask, fun, x, **options)

    def dispatch_each(self, index, fun, experts, x, **options):
        return statefx.dispatch(index, fun, experts, x, **options)

    def split(self, x, dim, axis):
        """`x` with one dimension split over a mesh axis, or with none if `dim` is None."""
        spec = P() if dim is None else P(*[None] * dim, axis)
        is_explicit = axis in jax.sharding.get_abstract_mesh().explicit_axes
        return (jax.reshard if is_explicit else lax.with_sharding_constraint)(jnp.asarray(x), spec)

    def largest(self, x, count):
        return lax.top_k(x, count)[0]

    def cast(self, x, dtype):
        return x.astype(dtype)

    def unless_refused(self, errors, words, attempt, remedy):
        """Follows a refusal with what a user would do next, so that the rest of the program is still tested."""
        try:
            return attempt()
        except errors as error:
            if words not in str(error) or isinstance(error, jax.errors.JAXTypeError):
                raise
        return remedy()

    def scale_by_rule(self, fun, factor, c, x, prefers_jvp):
        """`fun(api, c, x)`, which is `factor(c) * x`. The rule gets the value from JAX's own control flow."""
        primal, plain = opaque(functools.partial(fun, self)), functools.partial(fun, Plain(self.has_forward_mode))
        if self.has_forward_mode or prefers_jvp:
            ruled = jax.custom_jvp(primal)
            ruled.defjvp(lambda xs, ts: (with_slope(plain, factor, *xs), factor(xs[0]) * ts[1]))
        else:
            ruled = jax.custom_vjp(primal)
            ruled.defvjp(lambda c, x: (with_slope(plain, factor, c, x), c), lambda c, g: (None, factor(c) * g))
        return ruled(c, x)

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

        lower, b = alike(lower, b)
        return lax.custom_linear_solve(lambda x: lower @ x, b, solver(lower, True), solver(lower.T, False))

    def square_root(self, a):
        start, a = alike(jnp.ones(a.shape), a)
        return lax.custom_root(lambda x: x * x - a, start, lambda *_: opaque(jnp.sqrt)(a), lambda g, y: y / g(start))


class Plain(Ours):
    """Control flow as a package that knows nothing of statefx has it."""

    skips_branches = False

    def unless_refused(self, errors, words, attempt, remedy):
        return remedy()

    scan = staticmethod(statefx.scan)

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


def lane(i, in_axes, args):
    take = lambda axis, arg: arg if axis is None else jax.tree.map(lambda x: x.take(i, axis), arg)
    return by_axis(take, in_axes, args)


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
        return lambda *args: stacked(fun(*lane(i, in_axes, args)) for i in range(axis_size))

    def over_devices(self, kind, fun, in_axes, axis_size):
        return lambda *args: stacked(on_each_device(lambda i: fun(*lane(i, in_axes, args)), axis_size))

    def psum(self, x):
        return functools.reduce(np.add, gathered(x))

    def pmean(self, x):
        return np.mean(gathered(x), 0)

    def pmax(self, x):
        return max(gathered(x))

    def per_device(self, x):
        return x

    def like(self, x, other):
        return x

    def split(self, x, dim, axis):
        return x

    def largest(self, x, count):
        return -np.sort(-x)[:count]

    def when_each(self, mask, fun, x, **_):
        return np.where(mask[..., None], fun(x), x)

    def dispatch_each(self, index, fun, experts, x, **_):
        chosen = np.clip(index, 0, len(experts) - 1)[..., None]
        return sum(np.where(chosen == e, fun(own, x), 0) for e, own in enumerate(experts))

    def identity_by_psum(self, x):
        return x

    def cast(self, x, dtype):
        """Programs cast only what the dtype holds exactly."""
        return x

    def unless_refused(self, errors, words, attempt, remedy):
        return remedy()

    def scale_by_rule(self, fun, factor, c, x, prefers_jvp):
        return fun(self, c, x)

    def fold_in(self, key, number, compiled=jax.jit(jax.random.fold_in)):  # noqa: B008
        return np.asarray(compiled(key, number))

    def slopes(self, mode, fun, at, direction, step=2**-16):
        moved = lambda by: np.array(fun(jax.tree.map(lambda x, d: x + by * np.float64(d), at, direction))[0])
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
