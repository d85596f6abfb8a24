"""Gradient steps on four CPU devices, with the batch and the weights split over one automatic axis, and no `rate`.

By hand, 16 x 512 tokens take an MLP under `jnp.where`, and each of 16 experts has room for twice its share of 4,096
tokens. The loop is a forward pass over 512 lanes, of which a few make 40 trips and most make two.

The last row has eight devices: the batch, the sequence and the MLP's hidden width are each split in two.
"""

import functools
from collections.abc import Iterator
from typing import Any

import forms
import jax
import jax.numpy as jnp
from common import Row, best_of, normal, ratio_row
from compare import race
from jax import P
from lanes import compile_afresh

TITLE = "Meshes"
CPU_DEVICES = 8
AUTO = jax.sharding.AxisType.Auto


def rows(_: Any) -> Iterator[Row]:
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AUTO,), devices=jax.devices()[:4])
    split = lambda *args: jax.device_put(args, jax.NamedSharding(mesh, P("d")))
    by_device = lambda form: jax.shard_map(form, mesh=mesh, in_specs=(P(), P("d"), P("d")), out_specs=P("d"))

    def timed(named: forms.Forms, *args: Any) -> dict[str, float]:
        return race({name: functools.partial(jax.jit(form), *args) for name, form in named.items()}, 3)

    w, named = (normal(0, 256, 1024) / 16, normal(1, 1024, 256) / 32), forms.tokens()
    named = forms.gradients(named | {"statefx in shard_map": by_device(named["statefx"])})
    for label, least in ("A tenth of the tokens", 1.28), ("All the tokens", -jnp.inf):
        yield ratio_row(label, timed(named, *split(w, normal(2, 16, 512, 256), normal(3, 16, 512) > least)), "by hand")

    named = forms.loops()
    args = split(w, normal(2, 512, 256), jnp.where(normal(3, 512) > 1.8, 40, 2))
    yield ratio_row(
        "Uneven loops", timed(named | {"statefx in shard_map": by_device(named["statefx"])}, *args), "by hand"
    )

    w, route = (normal(0, 16, 256, 512) / 16, normal(1, 16, 512, 256) / 22), jax.random.key(3)
    named, args = (
        forms.gradients(forms.experts("d")),
        split(w, normal(2, 4096, 256), jax.random.randint(route, (4096, 1), 0, 16)),
    )
    yield ratio_row("Sharded experts", timed(named, *args), "by hand")
    compiles = {name: functools.partial(compile_afresh, form, *args) for name, form in named.items()}
    yield ratio_row("Sharded experts, time to trace and compile", best_of(compiles), "by hand")

    mesh = jax.make_mesh((2, 2, 2), ("data", "context", "tensor"), axis_types=(AUTO,) * 3)
    args = (normal(0, 256, 1024) / 16, normal(1, 1024, 256) / 32), normal(2, 16, 512, 256), normal(3, 16, 512) > 1.28
    specs = (P("data", "tensor"), P("tensor", "data")), P("data", "context"), P("data", "context")
    args = jax.device_put(args, jax.tree.map(functools.partial(jax.NamedSharding, mesh), specs))
    label = "A tenth of the tokens, on data, context and tensor axes"
    yield ratio_row(label, timed(forms.gradients(forms.tokens()), *args), "by hand")
