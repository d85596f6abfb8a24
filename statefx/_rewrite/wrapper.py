"""`rewrite`: takes a function's arguments apart, traces it once for each kind of call, and runs it rewritten."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from statefx._api import arguments as checks
from statefx._compat import jax_tracers
from statefx._jaxpr import source
from statefx._rewrite.leaves import ArraysAndRest, is_array
from statefx._rewrite.rewriter import TRACE_NAME, Around, Rewriter, call_rewritten
from statefx._state import purity, traces
from statefx._state.caller import Caller
from statefx._state.purity import Pure
from statefx._state.store import Store

P = ParamSpec("P")
T = TypeVar("T")

# The name of the `jit` around a rewritten function, by which `explain` knows it.
JIT_NAME = "statefx_rewrite"
_LABEL = "The function given to rewrite"


def rewrite(fun: Callable[P, T], *, strategy: checks.Strategy = "auto") -> Callable[P, T]:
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
    Row-wise work that is only used behind a mask, as a head is in `(losses * has_label).sum()`, runs on the live lanes.
    Up to six masks are tried in a function. Float arguments count as a mask only if the function divides by their sum,
    and all lanes run if you differentiate with respect to them.

    `rewrite` also reaches into custom derivative rules, `lax.custom_linear_solve`, `lax.custom_root`, Lineax's solvers
    and the Equinox loops that Diffrax and Optimistix use. Source lines and name scopes are kept. It leaves these alone:

    - A select with less work behind it than about one product with a 32 x 32 matrix. It keeps the gradient of
      `jnp.where`, with any NaN from its untaken side. So does a select that lies within three rewritten ones.
    - A conditional that is as cheap, if JAX's own already gives what a Python `if` would.
    - Work behind a select that has an effect, or a primitive that statefx does not know. What follows is still skipped.
    - Conditionals and loops that hold a collective, a `checkify.check` or an outer Ref, or that draw from an `rbg` key,
      whose numbers depend on the batch. The loops of Equinox's checkpointed reverse mode stay too.
    - The inside of any other primitive, such as `lax.platform_dependent`.

    Each site is compiled in a few sizes, and nested sites multiply, so a deeply nested solver compiles for longer. A
    loop that calls an unknown primitive, as Diffrax's implicit solvers do, must keep finished lanes away from it,
    which can cost more than it saves. An adaptive solver may turn a difference in rounding into other steps.

    Put it around the loss, inside `grad`, and inside any `vmap`, where a lane then pays only for its own branches and
    trips. If a package makes the `vmap` itself, it must let you pass the function in, as NumPyro does with
    `chain_method=lambda chain: jax.vmap(statefx.rewrite(chain))`. Under `grad`, the untaken side of a rewritten site
    adds nothing, and a rewritten loop works in reverse mode, so you can differentiate through a solver such as MJX's.

    As with `jax.jit`, `fun` must be pure, and is traced once for each kind of call. Arrays among its arguments are
    traced. Every other leaf, a Python number too, reaches it as it is, and a new value traces it again. It gets
    copies of the containers, which it may edit. NNX modules and optimizers are the exception: `fun` gets those
    themselves and may update them, and is then traced on each call, so put `nnx.jit` around the step.

    Args:
        fun: A function of any pytrees, by position or keyword, such as an environment's `step` or a model's `apply`.
        strategy: For every rewritten conditional and loop, as for `statefx.cond`. "select" still skips a branch
            that must not run.

    Returns:
        A function with the same arguments and, up to rounding, the same results.

    Raises:
        TypeError: If `fun` is not callable.
        ValueError: If `strategy` is unknown. On a call, if `fun` changes a framework's state other than
            that of NNX modules among its arguments.
    """
    if not callable(fun):
        raise TypeError(
            f"rewrite takes a function, but got {type(fun).__name__}. Pass the function and not its result: "
            "statefx.rewrite(step)(state)."
        )
    checks.check_options(strategy, None)

    run = _cached(fun, strategy)

    # Not `fun.__dict__`: the `lower` and `trace` of a jitted function would lead past the rewriting.
    @functools.wraps(fun, updated=())
    def rewritten(*args: P.args, **kwargs: P.kwargs) -> T:
        # `jit` would copy the modules of a framework such as NNX, and untie the Variables that they share.
        if (objects := purity.modules_in(fun, (args, kwargs))) is not None:
            store = objects.carry({"arguments": (args, kwargs), "fun": fun})
            store.always_runs = True
            return store.attempt(lambda: _on_models(store, fun, (args, kwargs), strategy))
        arguments = ArraysAndRest.of((args, kwargs))
        arguments.rest.given.extend((args, kwargs))
        try:
            return run(arguments).joined()
        finally:
            arguments.rest.given.clear()  # `jit` keeps `rest` in its cache.

    return rewritten


def _on_models(store: Store, fun: Callable[..., T], given: tuple[Any, Any], strategy: str) -> T:
    """Runs the function on the modules themselves, and carries what it changes out of the trace."""
    caller = Caller(store, {_LABEL: lambda args, kwargs: fun(*args, **kwargs)}, given)

    def body() -> dict[Any, Any]:
        with store.branch() as updates:
            copies = jax.tree.map(
                lambda x: jnp.asarray(x) if is_array(x) and isinstance(x, np.ndarray) else x,
                given,
                is_leaf=store.is_object,
            )
            output = jax.tree.map(lambda x: x, caller.call(_LABEL, *copies), is_leaf=store.is_object)
        return {("output", None): output} | traces.keyed(updates)

    around = Around(source.caller(), strategy, is_loss=jax_tracers.is_differentiating())
    traced = traces.trace(body, store.is_object, "a rewritten function")
    with jax.named_scope(f"jit({JIT_NAME})"):
        results = traced.replay(lambda jaxpr, *args: Rewriter().run(jaxpr, around, *args))
    for key in traced.keys(traces.WRITTEN):
        store.write(key, results[traces.WRITTEN, key])
    return results["output", None]


def _cached(fun: Callable[..., Any], strategy: str) -> Callable[[ArraysAndRest], ArraysAndRest]:
    """`fun` is traced once for each kind of call. That trace is rewritten once for `grad`, and once for all else."""

    def purely(arguments: ArraysAndRest) -> ArraysAndRest:
        pure, funs = Pure(repeats=True), {_LABEL: lambda args, kwargs: fun(*args, **kwargs)}
        (checked,) = Caller(pure, funs, arguments.rest.given).checked()
        with pure.branch():
            return ArraysAndRest.of(checked(*arguments.joined()))

    def staged(arguments: ArraysAndRest, is_loss: bool) -> ArraysAndRest:
        return call_rewritten(Around(source.caller(), strategy, is_loss=is_loss), traced, arguments)

    purely.__name__, staged.__name__ = TRACE_NAME, JIT_NAME
    traced, jitted, called_in = jax.jit(purely), jax.jit(staged, static_argnums=1), weakref.WeakSet[Any]()

    def run(arguments: ArraysAndRest) -> ArraysAndRest:
        trace = jax_tracers.staging_trace()
        if trace is None or trace in called_in:
            return jitted(arguments, jax_tracers.is_differentiating())
        # A step calls its loss once, and JAX takes a third longer to differentiate a function through a `jit`.
        called_in.add(trace)
        with jax.named_scope(f"jit({JIT_NAME})"):
            return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.asarray(x), staged(arguments, True))

    return run
