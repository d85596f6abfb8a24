"""Describes a GPU to XLA's compiler, from NVIDIA's public figures, so that a step can be compiled without one."""

from typing import NamedTuple

from statefx._cost import chips

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class Card(NamedTuple):
    device_kind: str  # As JAX reports it.
    generation: int  # The major compute capability.
    cores: int
    units_per_core: int  # For float32.
    gigahertz: float
    memory_bytes: int
    cache_bytes: int
    shared_bytes_per_core: int


CARDS = {
    "A100": Card("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 80 * GIB, 40 * MIB, 164 * KIB),
    "H100": Card("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 80 * GIB, 50 * MIB, 228 * KIB),
    "H200": Card("NVIDIA H200", 9, 132, 128, 1.98, 140 * GIB, 50 * MIB, 228 * KIB),
    "B200": Card("NVIDIA B200", 10, 148, 128, 1.965, 179 * GIB, 126 * MIB, 228 * KIB),
}


def target_config(card: Card) -> str:
    """The card as XLA's `GpuTargetConfigProto`, in text form."""
    fields = {
        "core_count": card.cores,
        "fpus_per_core": card.units_per_core,
        "clock_rate_ghz": card.gigahertz,
        "device_memory_size": card.memory_bytes,
        "memory_bandwidth": int(chips.named(card.device_kind).bytes_per_second),
        "l2_cache_size": card.cache_bytes,
        "shared_memory_per_core": card.shared_bytes_per_core,
        "shared_memory_per_block_optin": card.shared_bytes_per_core - KIB,  # CUDA keeps the rest for itself.
        # The same on all these generations.
        "shared_memory_per_block": 48 * KIB,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_core_limit": 1 << 16,
        "registers_per_block_limit": 1 << 16,
        "block_dim_limit_x": (1 << 31) - 1,
        "block_dim_limit_y": (1 << 16) - 1,
        "block_dim_limit_z": (1 << 16) - 1,
    }
    info = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{card.device_kind}" dnn_version_info {{ major: 9 minor: 10 }} '
        f'gpu_device_info {{ name: "{card.device_kind}" {info} '
        f"cuda_compute_capability {{ major: {card.generation} }} }}"
    )
