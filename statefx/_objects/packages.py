"""Tells the code that may keep a model in its globals or classes from the code of libraries."""

import functools
import os
import sys
import types

_LIBRARIES = frozenset({"jax", "jaxlib", "flax", "haiku", "optax", "numpy", "statefx"})
_FRAMEWORKS = frozenset({"flax", "haiku"})
_STANDARD = os.path.dirname(os.__file__)


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_library(module_name: object) -> bool:
    """Whether a module is of JAX, NumPy or a framework."""
    return _package(module_name) in _LIBRARIES


def is_machinery(kind: type) -> bool:
    """Whether a type holds the state of a running Haiku or linen transform, which that framework's store watches."""
    return kind.__module__ in ("flax.core.scope", "flax.linen.module", "haiku._src.base")


def is_foreign(module_name: object) -> bool:
    """Whether a module is of a library, of Python, or of an installed package that imports no framework."""
    return is_library(module_name) or _is_foreign(_package(module_name), len(sys.modules))


@functools.lru_cache(1024)
def _is_foreign(package: str, loaded: int) -> bool:
    """`loaded` counts the imported modules, since a new one may change the answer."""
    path = str(getattr(sys.modules.get(package), "__dict__", {}).get("__spec__"))
    if package == "__main__" or not ("site-packages" in path or "dist-packages" in path):
        return package in sys.stdlib_module_names and (_STANDARD in path or os.sep not in path)
    modules = [module for name, module in sys.modules.copy().items() if _package(name) == package]
    values = (value for module in modules for value in list(getattr(module, "__dict__", {}).values()))
    return not any(type(value) is types.ModuleType and _package(value.__name__) in _FRAMEWORKS for value in values)
