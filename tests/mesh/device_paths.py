"""Proves from a compiled program that no device can wait at a collective for one that never comes.

Each value gets a label for each device, and devices with equal labels surely hold equal values. A loop or a conditional
is safe if its predicate has one label on all the devices that any collective inside it joins.
"""

import functools
import re

import jax
import numpy as np

from statefx._hlo.program import Program

SAME_FOR_GROUP = "all-reduce", "all-gather"
COLLECTIVES = *SAME_FOR_GROUP, "reduce-scatter", "all-to-all", "collective-permute", "collective-broadcast"


def compiled_safely(fun, *args):
    """The compiled function, which is then safe to run."""
    compiled = jax.jit(fun, keep_unused=True).lower(*args).compile()
    assert not (found := stranded(compiled, args)), f"devices may not all reach {found}"
    return compiled


def stranded(compiled, args):
    """The kinds of collective that some of their devices may reach more often than others."""
    devices = compiled.runtime_executable().local_devices()
    shardings = jax.tree.leaves(compiled.input_shardings)
    held = [
        sharding.devices_indices_map(np.shape(x)) for sharding, x in zip(shardings, jax.tree.leaves(args), strict=True)
    ]
    walk = Walk(Program(compiled.as_text()), len(devices))
    constants = [walk.same] * (len(walk.program.arguments) - len(held))  # JAX may pass large ones first.
    walk.run(walk.program.entry, constants + [labels(str(own[d]) for d in devices) for own in held], walk.same)
    return walk.found


def labels(keys):
    numbers = {}
    return tuple(numbers.setdefault(key, len(numbers)) for key in keys)


def joined(a, b):
    """The labels of what depends on both. A tuple of the program is a list here."""
    if isinstance(a, list):
        return [joined(x, y) for x, y in zip(a, b if isinstance(b, list) else [b] * len(a), strict=True)]
    return joined(b, a) if isinstance(b, list) else labels(zip(a, b))


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list) else [value]


class Walk:
    def __init__(self, program, devices):
        self.program, self.found = program, set()
        self.tensor = jax.sharding.get_abstract_mesh().shape.get("t", 1)  # The last axis of the tests' meshes.
        self.same, self.distinct = (0,) * devices, tuple(range(devices))

    def run(self, computation, args, path):
        """`path` labels the predicates that led here."""
        values = {}
        for each in self.program.instructions(computation):
            inputs = [values[x.name] for x in each.inputs]
            values[each.name] = args[each.number] if each.number is not None else self.result(each, inputs, path)
        return values[self.program.roots[computation].name]

    def result(self, each, inputs, path):
        if each.opcode == "tuple":
            return inputs
        if each.opcode == "opt-barrier":
            return inputs[0]
        if each.opcode == "get-tuple-element":
            return inputs[0][each.index] if isinstance(inputs[0], list) else inputs[0]
        if each.opcode in ("call", "fusion"):
            return self.run(each.callees[0], inputs, path)
        if each.opcode == "conditional":
            index = self.predicate(each, inputs[0])
            outs = (self.run(callee, [x], joined(path, index)) for callee, x in zip(each.callees, inputs[1:]))
            return functools.reduce(joined, outs, index)
        if each.opcode == "while":
            carry, before = inputs[0], None
            while carry != before:
                goes_on = self.run(re.search(r"condition=%([\w.\-]+)", each.attributes)[1], [carry], path)
                goes_on = self.predicate(each, goes_on)
                path = joined(path, goes_on)
                before, carry = carry, joined(joined(carry, self.run(each.callees[0], [carry], path)), goes_on)
            return carry
        if each.opcode in COLLECTIVES:
            groups = self.groups(each)
            if any(len({path[device] for device in group}) > 1 for group in groups):
                self.found.add(each.opcode)
            if each.opcode == "collective-permute":
                return self.distinct
            peers = {device: group for group in groups for device in group}
            outs = [labels(tuple(x[peer] for peer in peers[device]) for device in self.distinct) for x in inputs]
            if each.opcode not in SAME_FOR_GROUP:  # Each place in a group gets its own part of every operand.
                return functools.reduce(joined, outs, labels(peers[device].index(device) for device in self.distinct))
            return outs if len(outs) > 1 else outs[0]
        if each.opcode in ("partition-id", "replica-id"):
            return self.distinct
        return functools.reduce(joined, flat(inputs), self.same)

    def predicate(self, each, value):
        """The compiler keeps a scalar equal along the axes that it has: all outside a `shard_map`, and "t" inside."""
        if each.origin and each.origin.startswith("jit(") and "shard_map" not in each.origin:
            return self.same
        return labels(value[device - device % self.tensor :][: self.tensor] for device in self.distinct)

    def groups(self, each):
        """XLA prints them as lists, as a transposed range, or as axes of a mesh."""
        text = each.attributes.partition("replica_groups=")[2]
        numbers = lambda text: [int(n) for n in re.findall(r"\d+", text or "")]
        if not text or text.startswith("{}"):  # A permute waits for every device.
            return [self.distinct]
        if text.startswith("{"):
            return [numbers(group) for group in re.findall(r"\{([\d,]+)\}", text.partition("}}")[0] + "}")]
        if match := re.match(r"\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", text):
            shape, dims, order = map(numbers, match.groups())
            return np.reshape(self.distinct, dims).transpose(order or range(len(dims))).reshape(shape).tolist()
        mesh, ids, dims, order, axes = re.match(
            r"mesh\[(.*?)\](, device_ids=\(\[([\d,]+)\]T\(([\d,]+)\)\))? \{(.*?)\}", text
        ).groups()
        sizes = {name: int(size) for name, size in re.findall(r"'(.*?)'=(\d+)", mesh)}
        devices = np.reshape(self.distinct, numbers(dims)).transpose(numbers(order)) if ids else np.array(self.distinct)
        inner = [list(sizes).index(name.strip(" '")) for name in axes.split(",")]
        devices = np.moveaxis(devices.reshape(list(sizes.values())), inner, range(-len(inner), 0))
        return devices.reshape(-1, np.prod(devices.shape[-len(inner) :])).tolist()
