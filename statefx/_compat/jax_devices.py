"""Which kind of device a step is being lowered for, and which device of that kind it will run on."""

from typing import Any, NamedTuple

import jax
from jax._src import mesh as mesh_lib
from jax._src.interpreters import mlir

from statefx._compat import jax_lowering


class Hardware(NamedTuple):
    """What is known of it. An export may say no more than "tpu", or may be for several platforms at once."""

    backend: str = ""  # "cpu", "cuda", "rocm", "tpu" and so on. Empty if there are several.
    device_kind: str = ""  # As JAX reports it. Empty if it is not known.
    device: Any = None  # One of the step's devices, present or absent. None in an export.
    is_export: bool = False


def of_device(device: Any) -> Hardware:
    """JAX calls the devices of every vendor "gpu". Only their client says whose they are."""
    version = getattr(getattr(device, "client", None), "platform_version", "").lower()
    vendor = next((name for name in ("rocm", "oneapi") if name in version), "cuda")
    return Hardware(vendor if device.platform == "gpu" else device.platform, device.device_kind, device)


def default() -> Any:
    """The device of a step whose arguments are committed to none."""
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def of_step(ctx: mlir.LoweringRuleContext) -> Hardware:
    names = ctx.module_context.platforms
    if len(names) != 1:
        return Hardware()
    backend: Any = ctx.module_context.backend
    is_export = jax_lowering.is_export(ctx)
    if backend is not None and not is_export:
        found = of_device(_likeliest(ctx, backend.local_devices() or backend.devices()))
        if names[0] in (found.backend, found.device.platform):
            return found
    # An abstract mesh can name the kind of a device that is not there.
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in jax_lowering.operand_avals(ctx))]
    named = (each for mesh in meshes if (each := mesh.abstract_device) and each.platform in (names[0], "gpu"))
    return Hardware(names[0], next((each.device_kind for each in named if each.platform != "cpu"), ""), None, is_export)


def _likeliest(ctx: mlir.LoweringRuleContext, devices: list[Any]) -> Any:
    """JAX does not tell a lowering rule the step's devices, since it reuses the module for others.

    A mesh or the default device may name them. Otherwise the step's arguments lie where memory is in use.
    """
    meshes = [getattr(ctx.module_context.axis_context, "mesh", None), mesh_lib.get_concrete_mesh()]
    named = [
        each for mesh in meshes if isinstance(mesh, jax.sharding.Mesh) and not mesh.empty for each in mesh.local_devices
    ]
    for device in *named, jax.config.jax_default_device:
        if isinstance(device, jax.Device) and device in devices:
            return device
    if len(devices) == 1 or not jax_lowering.is_present(devices[0]):
        return devices[0]
    return max(devices, key=lambda device: (device.memory_stats() or {}).get("bytes_in_use", 0))
