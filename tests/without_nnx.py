"""A pytest plugin for a JAX with which `flax.nnx` does not import. Load it with `-p without_nnx`.

Many test files cover all three frameworks, so NNX cannot be left out by file. Here a placeholder takes the place
of `flax.nnx` and `statefx.nnx`. A file can import it and subclass what it holds; a test that calls any of it
is skipped.
"""

import sys
import types

import flax
import pytest

import statefx
from statefx._state import purity


class SkipsWhenCalled(type):
    def __call__(cls, *args, **kwargs):
        pytest.skip("needs flax.nnx")

    def __getattr__(cls, name):
        if name in ("lazy_init", "ToNNX", "held"):  # In modules within the two.
            return cls
        raise AttributeError(name)


class Placeholder(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return SkipsWhenCalled(name, (), {})


def pytest_configure():
    purity.FRAMEWORKS[:] = [each for each in purity.FRAMEWORKS if each.module != "flax.nnx"]
    for package in flax, statefx:
        package.nnx = Placeholder(f"{package.__name__}.nnx")
        sys.modules[package.nnx.__name__] = package.nnx


def pytest_ignore_collect(collection_path):
    """The adapter's own files, which are collected for their docstrings' examples."""
    return True if collection_path.match("statefx/nnx") else None
