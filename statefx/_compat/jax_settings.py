"""JAX's scoped settings, such as `jax.enable_x64`, as they were at a call.

A conditional or a loop is traced again when it is batched, differentiated and lowered. By then the `with` block
around the call has ended, so each of those rules puts the settings back.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from jax._src import config, mesh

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


def current(has_64_bits: Callable[[], bool]) -> Settings:
    """The settings under which to trace some code again, given whether it has values of 64 bits."""
    if not config.enable_x64.value and has_64_bits():
        # The code has switched them on for itself. Tracing again must not narrow its types.
        with config.explicit_x64_dtypes(config.ExplicitX64Mode.ALLOW):
            return current(lambda: False)
    return tuple(state.value for state in _STATES)


@contextlib.contextmanager
def restored(settings: Settings) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for state, value in zip(_STATES, settings):
            if state.value != value:
                stack.enter_context(state(value))
        yield


def concrete_mesh() -> Any:
    """`jax.sharding.get_mesh()`, which JAX refuses under a `vmap` with an axis name, even outside `jit`."""
    return mesh.get_concrete_mesh()


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """`jax.set_mesh(None)`, which JAX refuses while it traces."""
    home: Any = config if hasattr(config, "device_context") else mesh  # They moved after JAX 0.10.
    states = home.device_context, home.abstract_mesh_context_manager
    with contextlib.ExitStack() as stack:
        for state, empty in zip(states, (mesh.empty_concrete_mesh, mesh.empty_abstract_mesh)):
            stack.callback(state.set_local, state.swap_local(empty))
        yield


def without_storing_programs() -> contextlib.AbstractContextManager[Any]:
    """Keeps what this thread compiles out of JAX's persistent cache."""
    return config.persistent_cache_min_compile_time_secs(float("inf"))
