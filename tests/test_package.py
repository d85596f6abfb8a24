"""Importing, and the layers."""

import ast
import pathlib
import re

from helpers import python

ROOT = pathlib.Path(__file__).parents[1]
SOURCES = sorted((ROOT / "statefx").rglob("*.py"))
LAYERS = [
    *("_compat", "_jaxpr", "_hlo", "_cost", "_rows", "_mesh", "_lanes", "_cond", "_loop", "_experts"),
    *("_objects", "_state", "_api", "_rewrite", "_explain", "_tune"),
]


def test_importing_loads_no_framework_and_touches_nothing(tmp_path):
    script = """
import sys, statefx, statefx.testing
from jax._src import xla_bridge
print([name for name in ("haiku", "flax", "optax") if name in sys.modules], xla_bridge.backends_are_initialized())
"""
    env = {"STATEFX_CACHE_DIR": str(tmp_path / "cache"), "HOME": str(tmp_path)}
    assert python("-c", script, cwd=tmp_path, env=env).stdout.strip() == "[] False"
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_says_what_to_install():
    script = """
import importlib, sys
sys.modules.update(haiku=None, flax=None, optax=None)
for name in "haiku", "linen", "nnx", "optax":
    try:
        importlib.import_module("statefx." + name)
    except ImportError as error:
        print(error)
"""
    assert re.findall(r"statefx\[(\w+)\]", python("-c", script).stdout) == ["haiku", "flax", "flax", "optax"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_and_private_ones_stay_in_one_place():
    assert SOURCES
    for path in SOURCES:
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        below = LAYERS[: LAYERS.index(own)] if own in LAYERS else LAYERS
        for name in imports(path):
            package, _, rest = name.partition(".")
            if package == "statefx":
                assert rest.partition(".")[0] in (own, *below), (path, name)
            else:
                assert "._" not in name or "_compat" in (own, path.stem), (path, name)
                assert own not in LAYERS or package not in ("haiku", "flax", "optax"), (path, name)


def test_the_source_reads_no_heap_or_frame_locals_and_listens_to_nothing():
    for path in SOURCES:
        assert not {"gc", "jax.monitoring"} & set(imports(path)), path
        assert not re.search(r"\bf_locals\b|\bmonitoring\b|\bgetrefcount\b", path.read_text()), path
