"""JAX's scoped settings, such as `jax.enable_x64`, as they were at a call.

A conditional or a loop is traced again when it is batched, differentiated and lowered. By then the `with` block
around the call has ended, so each of those rules puts the settings back.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from jax._src import config

from statefx._compat.jax_core import Jaxpr
from statefx._jaxpr import jaxprs

Settings: TypeAlias = tuple[Any, ...]  # A value for each of `_STATES`.

# These say whether and where code runs, or hold for a whole module. They stay as they are where the rule runs.
_NOT_OF_A_CALL = {
    "eager_constant_folding",
    "jax_default_device",
    "jax_disable_jit",
    "jax_embedded_constants_max_bytes",
    "jax_enable_pgle",
    "jax_no_execution",
    "jax_partitioning",
    "jax_use_shardy_partitioner",
    "jax_use_simplified_jaxpr_constants",
}
_STATES = [
    config.config_states[name]
    for name in config.trace_context_names()
    if name in config.config_states and name not in _NOT_OF_A_CALL
]


def current(bodies: Sequence[Jaxpr]) -> Settings:
    """The settings under which to trace these bodies again."""
    if not config.enable_x64.value and any(map(_has_64_bits, bodies)):
        # A body has switched them on for itself. Tracing again must not narrow its types.
        with config.explicit_x64_dtypes(config.ExplicitX64Mode.ALLOW):
            return current(())
    return tuple(state.value for state in _STATES)


@contextlib.contextmanager
def restored(settings: Settings) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for state, value in zip(_STATES, settings):
            if state.value != value:
                stack.enter_context(state(value))
        yield


def _has_64_bits(body: Jaxpr) -> bool:
    avals = [*body.in_avals, *(var.aval for eqn in jaxprs.distinct_eqns(body) for var in eqn.outvars)]
    dtypes = {getattr(aval, "dtype", None) for aval in avals}
    return not {"float64", "int64", "uint64", "complex128"}.isdisjoint(map(str, dtypes))
