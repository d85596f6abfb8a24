"""Transforms that keep the signature `(scope, state) -> state`, so that any stack of them is a program."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from program_apis import by_axis
from program_types import GAIN

FLOATS = ("x", "y", "buffer", "spare")


class Vmap(NamedTuple):
    lanes: int
    controls: tuple  # Those that differ between lanes.
    mapped: tuple  # Likewise, the names of weights and of state.
    axis: int = 0  # Of the lanes, in arrays of floats.
    # On a mesh, its axis "d" splits the lanes. These weights are split too, each over the axis given with it.
    split_weights: tuple | None = None
    is_lopsided: bool = False  # Whether only the first three lanes differ from the others, so all on one device.


class Devices(NamedTuple):
    """Like `Vmap`, with a device for each lane. Floats of the state always differ between them."""

    kind: str  # "shard_map", "unchecked" for one with `check_vma=False`, or "pmap".
    lanes: int = 2
    controls: tuple = ()
    weights: tuple = ()  # Those that differ.


class Derivative(NamedTuple):
    mode: str
    of: tuple  # Names of weights and of state.
    reads: tuple = FLOATS


class Wrap(NamedTuple):
    kind: str  # "jit", "scan", or a policy of `jax.checkpoint`.


@functools.cache
def pattern(seed, *shape):
    """Fixed numbers that single precision holds exactly."""
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def transformed(fun, transform):
    how = {Vmap: _over_lanes, Devices: _over_devices, Derivative: _differentiated, Wrap: _wrapped}[type(transform)]
    return lambda scope, state: how(transform, fun, scope, state)


def _over_devices(devices, fun, scope, state):
    lanes = Vmap(devices.lanes, devices.controls, (*FLOATS, *devices.weights))
    mapper = functools.partial(scope.api.over_devices, devices.kind)
    return _over_lanes(lanes, fun, scope._replace(is_on_devices=True), state, mapper)


def _over_lanes(vmap, fun, scope, state, mapper=None):
    """Makes lanes that differ, and mixes their results with a different weight for each."""
    np_, lanes = scope.api.np, vmap.lanes
    rng = np.random.default_rng(lanes)

    halvings = np.float32(0.5) ** (np.arange(lanes, dtype=np.float32) % 2)  # They keep narrow numbers exact.

    def spread(name, x):
        if name == "tally":
            return np_.zeros(lanes, x.dtype)
        if name == "gain":
            return np_.moveaxis(x[None] * halvings[:, None, None], 0, vmap.axis)
        if name == "count":
            return x + np.arange(lanes, dtype=np.int32) % 3
        if name == "rest":
            return jax.tree.map(lambda leaf: np_.broadcast_to(leaf, (lanes, *leaf.shape)), x)
        return np_.moveaxis(x[None] + pattern(1, lanes, *x.shape) / 2, 0, vmap.axis)

    def batch(values):
        axis_of = lambda name: 0 if name in ("count", "rest", "tally") else vmap.axis
        axes = {name: axis_of(name) if name in (*vmap.mapped, "tally") else None for name in values}
        return {name: x if axes[name] is None else spread(name, x) for name, x in values.items()}, axes

    def varied(c):
        """The controls also decide whether no lane, a few or most differ from the others."""
        differs = rng.permutation(lanes) < (sum(scope.controls) % 4) ** 2 * lanes // 9 + sum(scope.controls) % 2
        differs = np.arange(lanes) < 3 if vmap.is_lopsided else differs
        return c + differs * rng.integers(1, 4, lanes, np.int32)

    (weights, weight_axes), (states, state_axes) = batch(scope.weights), batch(state)
    controls = tuple(varied(c) if k in vmap.controls else c for k, c in enumerate(scope.controls))
    control_axes = tuple(0 if k in vmap.controls else None for k in range(len(controls)))
    lane = lambda weights, controls, state: fun(scope._replace(weights=weights, controls=controls), state)
    mapped = (mapper or scope.api.vmap)(lane, (weight_axes, control_axes, state_axes), axis_size=lanes)
    if vmap.split_weights is None:
        outs = mapped(weights, controls, states)
    else:
        split = lambda axis, tree: tree if axis is None else jax.tree.map(lambda x: scope.api.split(x, axis, "d"), tree)
        weights, controls, states = by_axis(split, (weight_axes, control_axes, state_axes), (weights, controls, states))
        weights |= {name: scope.api.split(weights[name], 0, axis) for name, axis in vmap.split_weights}
        # Closed over, since `vmap` takes no shared argument that is split like its lanes.
        own = {name: x for name, x in weights.items() if weight_axes[name] is not None}
        mapped = scope.api.vmap(
            lambda own, *rest: lane(weights | own, *rest),
            ({name: weight_axes[name] for name in own}, control_axes, state_axes),
            axis_size=lanes,
        )
        outs = jax.tree.map(lambda x: scope.api.split(x, None, "d"), mapped(own, controls, states))
    shares = (1.5 + pattern(2, lanes)) / np.float32(1.5 * lanes)
    mixed = {name: np_.tensordot(shares, outs[name], 1) for name in FLOATS}
    if "tally" in state:
        mixed["tally"] = state["tally"] + (halvings * outs["tally"]).sum()
    count = (outs["count"] * np.arange(1, lanes + 1, dtype=np.int32)).sum(dtype=np.int32) % 7
    return mixed | {"count": count, "rest": jax.tree.map(lambda leaf: leaf[-1], outs["rest"])}


def _differentiated(derivative, fun, scope, state):
    """Puts the slope along one fixed direction into "y". An error in any entry of a gradient changes it.

    The slope of the tally along the gain is far larger, and would hide the other. It goes into the tally.
    """
    api, np_ = scope.api, scope.api.np
    # On devices, the loss is the sum of each one's own, and the slope is the sum of each one's share.
    own, total = (api.per_device, api.psum) if scope.is_on_devices else (lambda x: x,) * 2

    def loss(at):
        replaced = lambda values: {name: at.get(name, x) for name, x in values.items()}
        out = fun(scope._replace(weights=replaced(scope.weights)), replaced(state))
        smooth = sum((np_.sin(out[name]) * pattern(3, *out[name].shape)).sum() for name in derivative.reads)
        return (own(smooth), out.get("tally", 0.0)), out

    at = {name: own(x) for name, x in (scope.weights | state).items() if name in (*derivative.of, "gain")}
    direction = {name: pattern(4 + i, *x.shape) for i, (name, x) in enumerate(sorted(at.items()))}
    direction = jax.tree.map(own, direction | ({"gain": GAIN} if "gain" in at else {}))
    (slope, tally), out = api.slopes(derivative.mode, loss, at, direction)
    out = out | {"y": out["y"] + np_.arcsinh(total(slope))}
    return out | {"tally": out["tally"] + tally} if "gain" in at else out


def _wrapped(wrap, fun, scope, state):
    def call(weights, controls, state):
        return fun(scope._replace(weights=weights, controls=controls), state)

    if wrap.kind == "scan":
        step = lambda state, i: (call(scope.weights, tuple(c + i for c in scope.controls), state), None)
        return scope.api.scan(step, state, np.arange(2, dtype=np.int32))[0]
    wrapped = scope.api.jit(call) if wrap.kind == "jit" else scope.api.checkpoint(call, wrap.kind)
    return wrapped(scope.weights, scope.controls, state)
