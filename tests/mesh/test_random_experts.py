"""Sharded experts on drawn meshes, shapes and shardings, against a lookup of the weights on one device."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from jax import P
from meshes import on_mesh, put

import statefx

FIRST, COUNT = int(os.environ.get("STATEFX_SEED", 0)), int(os.environ.get("STATEFX_PROGRAMS", 6))


def expert(shared, w, x, gate):
    return jnp.tanh((x * w).sum(-1) * shared) * gate


def by_lookup(w, shared, x, gate, route):
    return expert(shared, w[jnp.clip(route, 0, len(w) - 1)], x, gate)


TRANSFORMS = {
    "value": lambda f: f,
    "gradient": lambda f: jax.grad(lambda *args: (f(*args) ** 2).sum(), (0, 1, 2, 3)),
    "gradient of the tokens": lambda f: jax.grad(lambda *args: (jax.checkpoint(f)(*args) ** 2).sum(), 2),
    "tangent": lambda f: lambda *args: jax.jvp(lambda *own: f(*own, args[-1]), args[:-1], args[:-1]),
}


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_random_sharded_experts(seed):
    draw = random.Random(seed)
    kind, transform = draw.choice(["auto", "explicit", "manual", "unchecked"]), draw.choice(list(TRANSFORMS))
    sizes = draw.choice([{"e": 4}, {"d": 2, "e": 2}])
    splits = [draw.choice(["e", "e", None])] if "d" not in sizes else draw.choice([[("d", "e")], ["d"], ["d", "e"]])
    splits += [None] * draw.randint(0, 2)
    draw.shuffle(splits)
    lanes = [draw.choice([1, 1, 2, 5]) * (4 if split else 1) for split in splits]
    experts, width = sizes["e"] * draw.randint(1, 3), draw.choice([3, 600])
    print(kind, transform, sizes, splits, lanes, experts, width)

    def operand(seed, *features):
        shape = [size if draw.random() < 0.7 else 1 for size in lanes]
        return normal(seed, *shape, *features), P(*(split if size > 1 else None for split, size in zip(splits, shape)))

    route = np.random.default_rng(seed).integers(-1, draw.choice([1, experts + 1]), size=lanes)
    weights = normal(0, experts, width) / width**0.5, P("e")
    args, specs = zip(weights, (jnp.float32(0.7), P()), operand(1, width), operand(2), (route, P(*splits)))

    def form(w, shared, x, gate, route):
        one = lambda *own: expert(shared, *own)
        return statefx.dispatch(route, one, w, x, gate, axis_name=None if kind == "explicit" else "e")

    if kind in ("manual", "unchecked"):
        form = jax.shard_map(form, in_specs=specs, out_specs=specs[-1], check_vma=kind == "manual")
    with jax.numpy_rank_promotion("allow"):
        wanted = jax.jit(TRANSFORMS[transform](by_lookup))(*args)
        with on_mesh(**{axis: (size, "explicit" if kind == "explicit" else "auto") for axis, size in sizes.items()}):
            found = jax.jit(TRANSFORMS[transform](form))(*(put(x, *spec) for x, spec in zip(args, specs)))
    assert_close(jax.device_get(found), jax.device_get(wanted), 1e-3)
