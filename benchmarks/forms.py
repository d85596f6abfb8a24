"""Steps of a transformer in statefx and by hand, for the groups that run them on meshes and accelerators."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import statefx

Weights = tuple[jax.Array, jax.Array]
Forms = dict[str, Callable[..., Any]]


def mlp(w: Weights, x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ w[0]) @ w[1]


def gradients(forms: Forms) -> Forms:
    """Of the weights and the tokens."""
    mean_square = lambda form, *args: (form(*args).astype(jnp.float32) ** 2).mean()
    return {name: jax.grad(functools.partial(mean_square, form), (0, 1)) for name, form in forms.items()}


def tokens() -> Forms:
    """The live tokens take an MLP."""
    return {
        "statefx": lambda w, x, live: statefx.when(live, lambda x: x + mlp(w, x), x),
        "by hand": lambda w, x, live: jnp.where(live[..., None], x + mlp(w, x), x),
    }


def gathered(fun: Callable[..., jax.Array], room: float, x: jax.Array, live: jax.Array, rest: jax.Array) -> jax.Array:
    """Applies `fun` to the live tokens, as long as they are at most the share `room` of all. The others get `rest`."""
    (at,) = jnp.nonzero(
        live.ravel(), size=min(128 * math.ceil(room * live.size / 128), live.size), fill_value=live.size
    )
    flat = lambda array: array.reshape(live.size, *array.shape[live.ndim :])
    results = fun(flat(x).at[at].get(mode="fill", fill_value=0))
    return flat(rest).at[at].set(results, mode="drop").reshape(rest.shape)


def gathered_tokens(room: float) -> Callable[..., jax.Array]:
    return lambda w, x, live: gathered(lambda x: x + mlp(w, x), room, x, live, x)


def loss(w: jax.Array, x: jax.Array) -> jax.Array:
    return jax.nn.logsumexp((x @ w).astype(jnp.float32), -1)


def gathered_head(room: float) -> Callable[..., jax.Array]:
    return lambda w, x, live: gathered(functools.partial(loss, w), room, x, live, jnp.zeros(live.shape))


def tiled_head(w: jax.Array, x: jax.Array, live: jax.Array) -> jax.Array:
    """One sequence at a time, with its logits computed again for the gradient."""
    return jnp.where(live, lax.map(jax.checkpoint(functools.partial(loss, w)), x), 0)


def head() -> Forms:
    """The live tokens have a loss."""
    return {
        "statefx": lambda w, x, live: statefx.cond(live, functools.partial(loss, w), lambda _: 0.0, x),
        "by hand": lambda w, x, live: jnp.where(live, loss(w, x), 0),
    }


def experts(axis_name: str | None = None, capacity: float = 2) -> Forms:
    """By hand, each expert has room for `capacity` times its even share, and drops the rest."""

    def with_capacity(w: Weights, x: jax.Array, route: jax.Array) -> jax.Array:
        count, flat = len(w[0]), route.ravel()
        place = (jax.nn.one_hot(flat, count, dtype=jnp.int32).cumsum(0) - 1)[jnp.arange(flat.size), flat]
        slots = jnp.zeros((count, int(capacity * flat.size / count), x.shape[1]), x.dtype)
        results = jax.vmap(mlp)(w, slots.at[flat, place].set(jnp.repeat(x, route.shape[1], 0), mode="drop"))
        return results.at[flat, place].get(mode="fill", fill_value=0).reshape(*route.shape, -1).sum(1)

    dispatched = lambda w, x, route: statefx.dispatch(route, mlp, w, x[:, None], axis_name=axis_name).sum(1)
    return {"statefx": dispatched, "by hand": with_capacity}


def loops() -> Forms:
    """Each lane applies an MLP as often as it is told to."""

    def lane(loop: Any, w: Weights, x: jax.Array, trips: jax.Array) -> jax.Array:
        return loop(lambda carry: carry[0] < trips, lambda carry: (carry[0] + 1, jnp.tanh(mlp(w, carry[1]))), (0, x))[1]

    kinds = {"statefx": statefx.while_loop, "by hand": lax.while_loop}
    return {name: jax.vmap(functools.partial(lane, loop), (None, 0, 0)) for name, loop in kinds.items()}
