"""Meshes of four CPU devices, with each kind of axis."""

import re

import jax
from jax.sharding import AxisType

KINDS = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}


def on_mesh(**axes):
    """Each axis is given as its size and its kind."""
    sizes, kinds = zip(*axes.values())
    return jax.set_mesh(jax.make_mesh(sizes, tuple(axes), axis_types=tuple(KINDS[kind] for kind in kinds)))


def put(tree, *spec):
    return jax.device_put(tree, jax.P(*spec))


def collectives(step, *args):
    """The kind and the result types of each collective in the compiled step."""
    text = step.lower(*args).compile().as_text()
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    return [(kind, types) for types, kind in re.findall(rf"= (\(.*?\)|\S+) ({kinds})\(", text)]
