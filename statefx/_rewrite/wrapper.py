"""`rewrite`: takes a function's arguments apart, traces it once for each kind of call, and runs it rewritten."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from statefx._compat import jax_core
from statefx._jaxpr import arrays, source
from statefx._rewrite.rewriter import Around, Rewriter
from statefx._state.caller import Caller
from statefx._state.purity import Pure

P = ParamSpec("P")
T = TypeVar("T")

# The name of the `jit` around a rewritten function, by which `explain` knows it.
JIT_NAME = "statefx_rewrite"


def rewrite(fun: Callable[P, T]) -> Callable[P, T]:
    """`fun`, with statefx's conditionals and loops in place of JAX's. It is for code that you cannot edit.

    >>> import jax, jax.numpy as jnp, statefx
    >>> def step(key, world, done):  # Someone else's, which makes a new world whether or not it is needed.
    ...     return jnp.where(done, jax.random.normal(key, world.shape), world + 1)
    >>> keys, done = jax.random.split(jax.random.key(0), 64), jnp.arange(64) == 3
    >>> worlds = jax.vmap(statefx.rewrite(step))(keys, jnp.zeros((64, 1000)), done)
    >>> bool(jnp.allclose(worlds, jax.vmap(step)(keys, jnp.zeros((64, 1000)), done), atol=1e-6))
    True

    `lax.cond`, `lax.switch` and `lax.while_loop` become statefx's, at any depth. The selects on one scalar
    predicate (`jnp.where`, `lax.select`) become one conditional over the pure work that only one side needs.
    A site that would gain nothing stays as it is, and so does whatever statefx does not understand.

    Put it inside the `vmap`, where a lane then pays only for its own branches and trips. Outside, the
    conditionals are already gone. Under `grad`, a rewritten loop works in reverse mode too, the untaken side of a
    rewritten site adds nothing, and custom derivative rules are kept as they are.

    As with `jax.jit`, `fun` must be pure, and is traced once for each kind of call. Arrays among its arguments are
    traced. Every other leaf, a Python number too, reaches it as it is, and a new value traces it again. It gets
    copies of the containers, which it may edit.

    Args:
        fun: A function of any pytrees, by position or keyword, such as an environment's `step` or a model's `apply`.

    Returns:
        A function with the same arguments and, up to rounding, the same results.

    Raises:
        TypeError: If `fun` is not callable.
        ValueError: On a call, if `fun` changes a framework's state, unless that is an argument that it returns.
    """
    if not callable(fun):
        raise TypeError(
            f"rewrite takes a function, but got {type(fun).__name__}. Pass the function and not its result: "
            "statefx.rewrite(step)(state)."
        )

    def staged(arguments: _ArraysAndRest) -> _ArraysAndRest:
        return _rewritten(fun, arguments)

    staged.__name__ = JIT_NAME
    jitted = jax.jit(staged)

    # Not `fun.__dict__`: the `lower` and `trace` of a jitted function would lead past the rewriting.
    @functools.wraps(fun, updated=())
    def rewritten(*args: P.args, **kwargs: P.kwargs) -> T:
        arguments = _ArraysAndRest.of((args, kwargs))
        arguments.rest.given.extend((args, kwargs))
        try:
            return jitted(arguments).joined()
        finally:
            arguments.rest.given.clear()  # `jit` keeps `rest` in its cache.

    return rewritten


def _rewritten(fun: Callable[..., Any], arguments: "_ArraysAndRest") -> "_ArraysAndRest":
    outputs: list[_ArraysAndRest] = []
    pure = Pure(repeats=True)
    funs = {"The function given to rewrite": lambda args, kwargs: fun(*args, **kwargs)}
    (checked,) = Caller(pure, funs, arguments.rest.given).checked()

    def flat(*leaves: Any) -> list[Any]:
        with pure.branch():
            outputs.append(_ArraysAndRest.of(checked(*_ArraysAndRest(list(leaves), arguments.rest).joined())))
        return outputs[0].arrays

    jaxpr = jax_core.trace(flat, list(map(jax.typeof, arguments.arrays)))
    return _ArraysAndRest(Rewriter().run(jaxpr, Around(source.caller()), *arguments.arrays), outputs[0].rest)


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSUMm"  # JAX has no objects, text or dates.
    return isinstance(leaf, jax.Array | jax.Ref | jax.core.Tracer)


@dataclasses.dataclass(frozen=True)
class _Rest:
    """All of a pytree but its arrays. It is part of the key of `jit`'s cache."""

    treedef: Any
    is_array: tuple[bool, ...]
    identities: tuple[object, ...]
    others: list[Any] = dataclasses.field(compare=False)
    # During a call, the caller's own arguments. `jit` shows only copies, which do not tell whether a dict is state.
    given: list[Any] = dataclasses.field(compare=False, default_factory=list)


def _identity(leaf: Any) -> object:
    if isinstance(leaf, float | complex | np.inexact):
        return type(leaf), repr(leaf)  # 0.0 equals -0.0, and NaN does not equal itself.
    try:
        hash(leaf)
    except TypeError:
        return object()  # It may have changed since the last call, so it equals nothing.
    return type(leaf), leaf  # 1 equals True.


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["rest"])
@dataclasses.dataclass(frozen=True)
class _ArraysAndRest:
    """Any pytree, in a form that can go into and out of `jit`."""

    arrays: list[Any]
    rest: _Rest

    @classmethod
    def of(cls, tree: Any) -> "_ArraysAndRest":
        leaves, treedef = jax.tree.flatten(tree)
        is_array = tuple(map(_is_array, leaves))
        others = [leaf for leaf, flag in zip(leaves, is_array) if not flag]
        return cls(arrays.pick(leaves, is_array), _Rest(treedef, is_array, tuple(map(_identity, others)), others))

    def joined(self) -> Any:
        own, others = iter(self.arrays), iter(self.rest.others)
        return self.rest.treedef.unflatten(next(own if flag else others) for flag in self.rest.is_array)
