"""Prints each target beside its measured figure, as a Markdown table."""

import argparse
import importlib
import os
import pathlib
import platform
import sys

import jax

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1] / "examples"))

GROUPS = ["resets", "frameworks", "choice", "gradients", "lanes", "whole_step", "optimizers", "tracing", "growth"]
OPTIONAL = ["craftax_reset"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {GROUPS} (the default), or {OPTIONAL}")
    parser.add_argument("--plot", metavar="FILE", help="draw time against the share of lanes")
    flags = parser.parse_args()
    if unknown := set(flags.groups) - {*GROUPS, *OPTIONAL}:
        parser.error(f"unknown groups: {sorted(unknown)}")
    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__}, Python {platform.python_version()}, {device}, {os.cpu_count()} cores")
    for group in flags.groups or GROUPS:
        print(f"\n### {group}\n\n| Case | statefx | At most | Beside it |\n|---|---|---|---|")
        for row in importlib.import_module(group).rows(flags):
            print(row, flush=True)
        jax.clear_caches()
