"""The private parts of JAX that the rules of a loop need."""

from collections.abc import Sequence

from jax._src.interpreters import ad
from jax._src.state import discharge

from statefx._jaxpr.compat import Jaxpr


def discharged(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with values in place of its Refs. Their final values follow its own outputs."""
    return discharge.discharge_state(jaxpr)


def jvp(jaxpr: Jaxpr, moving: Sequence[bool], wanted: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Tangents follow the inputs and the outputs: those that are `wanted` or not zero, as the list says."""
    pushed, moved = ad.jvp_jaxpr(jaxpr, list(moving), list(wanted))
    return pushed, list(moved)
