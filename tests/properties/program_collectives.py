"""Says, from the text of a random program alone, whether statefx may refuse it for a collective."""

from program_blocks import CONDITIONALS, Nest, statements
from program_steps import COLLECTIVES
from program_transforms import Devices, Vmap


def may_be_refused(program):
    """Whether a collective lies under a predicate that is not known to be the same on all devices."""
    place = next((i for i, each in enumerate(program.transforms) if isinstance(each, Devices)), None)
    if place is None:
        return False
    devices = program.transforms[place]
    differing = set(devices.controls)
    if differing:  # A `Vmap` makes the controls of its lanes from all three.
        differing.update(*(each.controls for each in program.transforms[:place] if isinstance(each, Vmap)))

    def may_differ(nest):
        is_conditional = nest.kind in CONDITIONALS
        if not (is_conditional or nest.kind == "while") or nest.agreed in ("pmax", "psum"):
            return False
        if is_conditional and nest.agreed == "constant":
            return False
        if devices.kind != "shard_map":  # Only there do JAX's types tell.
            return True
        reads_count = is_conditional and nest.variant % 2  # Any other conditional may have made the count differ.
        return nest.agreed != "constant" and (nest.control in differing or bool(differing and reads_count))

    nests = (each for each in statements([program.block]) if isinstance(each, Nest))
    return any(may_differ(nest) and communicates(nest) for nest in nests)


def communicates(nest):
    def is_collective(statement):
        return statement.kind in COLLECTIVES or getattr(statement, "agreed", None) in ("pmax", "psum")

    return any(map(is_collective, statements(nest.blocks)))
