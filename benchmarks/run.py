"""Measures groups of benchmarks, and prints their tables."""

import argparse
import importlib
import inspect
import os
import pathlib
import platform
import subprocess
import sys
import time

import jax

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1] / "examples"))

import page
from common import Plot, Row

GROUPS = [
    "resets",
    "frameworks",
    "choice",
    "gradients",
    "skipped_layers",
    "lanes",
    "caches",
    "masks",
    "layers",
    "trainers",
    "meshes",
    "sweep",
    "switches",
    "experts",
    "hand_forms",
    "loops",
    "whole_step",
    "optimizers",
    "rare_updates",
    "guarded_updates",
    "tracing",
]
# These take minutes, or need another package.
OPTIONAL = [
    "accelerator",
    "accelerator_resets",
    "accelerator_sweep",
    "gpu_counts",
    "hints",
    "rewrite_sweep",
    "growth",
    "decoder_guide",
    "loop_gradients",
    "craftax_reset",
    "diffrax_sweep",
    "blackjax_nuts",
    "gymnax_steps",
    "jumanji_steps",
    "pgx_games",
    "optimistix_fits",
    "published_steps",
]


def measure(group: str, flags: argparse.Namespace) -> None:
    module = importlib.import_module(group)
    if (count := getattr(module, "CPU_DEVICES", 0)) and os.environ.get("JAX_NUM_CPU_DEVICES") != str(count):
        # JAX divides the CPU once, when it starts.
        command = [sys.executable, __file__, group, *["--write"] * flags.write]
        subprocess.run(
            command, env=os.environ | {"JAX_NUM_CPU_DEVICES": str(count), "JAX_PLATFORMS": "cpu"}, check=True
        )
        return
    results: list[Row | Plot] = []
    start = time.perf_counter()
    for result in module.rows(flags):
        results.append(result)
        if isinstance(result, Row):
            print(", ".join(f"{k}: {v}" for k, v in page.cells(result).items() if v), file=sys.stderr, flush=True)
    print(f"{group} took {time.perf_counter() - start:.0f} s", file=sys.stderr)

    device = jax.devices()[0].device_kind
    setting = f"JAX {jax.__version__}, Python {platform.python_version()}, {device}, {os.cpu_count()} cores"
    parts = [
        f"## {getattr(module, 'TITLE', group.replace('_', ' ').capitalize())}",
        inspect.getdoc(module),
        *page.tables([result for result in results if isinstance(result, Row)]),
        *(page.draw(result, page.PAGE) for result in results if isinstance(result, Plot) and flags.write),
        f"`benchmarks/run.py {group}`: {setting}.",
    ]
    section = "\n\n".join(filter(None, parts))
    print(f"\n{section}\n", flush=True)
    if flags.write:
        page.replace_section(page.PAGE, group, section)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {GROUPS} (the default), or {OPTIONAL}")
    parser.add_argument("--write", action="store_true", help="put the tables and plots into docs/benchmarks.md")
    parser.add_argument("--tuning-half", action="store_true", help="sweep the seeds that are for fitting thresholds")
    flags = parser.parse_args()
    if unknown := set(flags.groups) - {*GROUPS, *OPTIONAL}:
        parser.error(f"unknown groups: {sorted(unknown)}")
    for group in flags.groups or GROUPS:
        measure(group, flags)
        jax.clear_caches()
