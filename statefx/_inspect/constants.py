"""Keeps large closed-over arrays from slowing compilation down."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from statefx import _primitive
from statefx._compat import jax as compat
from statefx._compat.jax import Eqn, Jaxpr
from statefx._ir import jaxprs
from statefx._ir.conditional import PRIMITIVE_NAME, Conditional


def constant(x: Any) -> Any:
    """`x`, an array or a pytree of them, shielded from constant folding.

    >>> import jax, numpy as np, statefx
    >>> table = np.arange(4.0)
    >>> float(jax.jit(lambda i: (2 * statefx.constant(table))[i])(3))
    6.0

    XLA evaluates whatever depends only on constants while it compiles, and slowly. The array is still
    part of the program; `hoist_constants` takes it out.
    """
    return jax.tree.map(_shielded, x)


def _shielded(x: Any) -> jax.Array:
    if isinstance(x, jax.core.Tracer) or (isinstance(x, jax.Array) and len(x.sharding.device_set) > 1):
        return lax.optimization_barrier(x)
    array = x if isinstance(x, jax.Array) else np.asarray(x)
    if array.ndim < 2:
        return lax.optimization_barrier(jnp.asarray(x))
    with jax.ensure_compile_time_eval():
        flat = array.reshape(-1)  # XLA walks a constant of one dimension a third faster.
    return lax.optimization_barrier(jnp.asarray(flat)).reshape(array.shape)


def hoist_constants(fun: Callable[..., Any], *example_args: Any) -> tuple[Callable[..., Any], list[jax.Array]]:
    """Returns `open_fun` and `consts`, such that `open_fun(consts, *args) == fun(*args)`.

    >>> import jax, numpy as np, statefx
    >>> table = np.arange(4.0)
    >>> open_fun, consts = statefx.hoist_constants(lambda x: x * table, 1.0)
    >>> jax.jit(open_fun)(consts, 2.0).tolist(), len(consts)
    ([0.0, 2.0, 4.0, 6.0], 1)

    `consts` holds the NumPy and JAX arrays that `fun` closes over, in nested jits, loops and branches too.
    `fun` is traced once, so `open_fun` takes arguments of the examples' structure, shapes and dtypes.
    """
    jaxpr, shapes = jax.make_jaxpr(lambda *args: fun(*args), return_shape=True)(*example_args)
    in_tree, out_tree = jax.tree.structure(example_args), jax.tree.structure(shapes)
    found = _collect(jaxpr)

    def open_fun(consts: Sequence[Any], *args: Any) -> Any:
        leaves, treedef = jax.tree.flatten(args)
        given, wanted = (
            _types(map(jax.typeof, [*consts, *leaves])),
            _types([*map(jax.typeof, found.values()), *jaxpr.in_avals]),
        )
        if treedef != in_tree or given != wanted:
            raise TypeError(
                f"This function was hoisted for constants and arguments {wanted} in {in_tree}, but got {given} in "
                f"{treedef}. Call hoist_constants again with these arguments."
            )
        return out_tree.unflatten(_run(dict(zip(found, consts)), jaxpr, *leaves))

    return open_fun, [jnp.asarray(value) for value in found.values()]


def _types(avals: Any) -> list[str]:
    return [f"{aval.dtype}{list(aval.shape)}" for aval in avals]


def _collect(jaxpr: Jaxpr) -> dict[int, Any]:
    found = {id(x): x for x in jaxpr.consts if not isinstance(x, jax.Ref) and jnp.ndim(x)}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _REBUILD:
            for child in jaxprs.children(eqn):
                found |= _collect(child)
    return found


def _run(values: dict[int, Any], jaxpr: Jaxpr, *args: Any) -> list[Any]:
    """Evaluates a jaxpr with other values for its constants. What holds one is built again around it."""

    def edit(eqn: Eqn) -> Eqn:
        if eqn.primitive.name not in _REBUILD or not any(map(_collect, jaxprs.children(eqn))):
            return eqn
        rebuild = functools.partial(
            _REBUILD[eqn.primitive.name], eqn, lambda body: functools.partial(_run, values, body)
        )
        return eqn.replace(primitive=_Rebuilt(rebuild))

    body = compat.with_body(jaxpr, eqns=list(map(edit, jaxpr.eqns)))
    return jax.core.eval_jaxpr(body.jaxpr, [values.get(id(x), x) for x in jaxpr.consts], *args)


class _Rebuilt(Primitive):
    """Lets `eval_jaxpr` call a function in place of an equation."""

    multiple_results = True

    def __init__(self, fun: Callable[..., Any]) -> None:
        super().__init__("statefx_rebuilt")
        self.fun = fun

    def bind(self, *args: Any, **_: Any) -> Any:
        return self.fun(*args)


Opener = Callable[[Jaxpr], Callable[..., list[Any]]]


def _call(eqn: Eqn, opened: Opener, *args: Any) -> list[Any]:
    def constrain(values: Sequence[Any], name: str) -> list[Any]:
        shardings = eqn.params.get(name, [None] * len(values))
        return [
            lax.with_sharding_constraint(x, s) if isinstance(s, jax.NamedSharding) else x
            for x, s in zip(values, shardings)
        ]

    return constrain(opened(jaxprs.children(eqn)[0])(*constrain(args, "in_shardings")), "out_shardings")


def _checkpoint(eqn: Eqn, opened: Opener, *args: Any) -> list[Any]:
    return jax.checkpoint(opened(jaxprs.children(eqn)[0]), policy=eqn.params["policy"])(*args)


def _cond(eqn: Eqn, opened: Opener, index: Any, *args: Any) -> list[Any]:
    return lax.switch(index, list(map(opened, eqn.params["branches"])), *args)


def _scan(eqn: Eqn, opened: Opener, *args: Any) -> list[Any]:
    fixed, carried = compat.scan_counts(eqn)

    def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        outs = opened(eqn.params["jaxpr"])(*args[:fixed], *carry, *xs)
        return outs[:carried], outs[carried:]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, list(args[fixed : fixed + carried]), list(args[fixed + carried :]), **options)
    return [*carry, *ys]


def _while(eqn: Eqn, opened: Opener, *args: Any) -> list[Any]:
    a, b = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
    test, body = opened(eqn.params["cond_jaxpr"]), opened(eqn.params["body_jaxpr"])
    return lax.while_loop(lambda xs: test(*args[:a], *xs)[0], lambda xs: body(*args[a:b], *xs), list(args[b:]))


def _branch(eqn: Eqn, opened: Opener, index: Any, *args: Any) -> list[Any]:
    cond = Conditional(**eqn.params)
    traced = [compat.trace_open(opened(branch), cond.in_avals, "a branch") for branch in cond.branches]
    extra = list({id(x): x for _, consts in traced for x in consts}.values())
    slots = {id(x): i for i, x in enumerate(extra)}

    def widened(jaxpr: Jaxpr, consts: Sequence[Any]) -> Jaxpr:
        run = lambda *xs: jaxprs.run(jaxpr, *(xs[slots[id(x)]] for x in consts), *xs[len(extra) :])
        return compat.trace(run, [*map(jax.typeof, extra), *cond.in_avals])

    lanes = tuple(level._replace(in_axes=(None,) * len(extra) + level.in_axes) for level in cond.lanes)
    cond = cond.replace(branches=tuple(widened(*pair) for pair in traced), lifts=(None,) * len(traced), lanes=lanes)
    return _primitive.bind(cond, index, [*extra, *args])


_REBUILD: dict[str, Callable[..., list[Any]]] = {
    "jit": _call,
    "closed_call": _call,
    "remat2": _checkpoint,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    PRIMITIVE_NAME: _branch,
}
