"""Control flow for stateful JAX models that behaves like Python's and costs only what it runs and changes."""

import importlib
from types import ModuleType

from statefx._api.conditionals import cond, switch, when
from statefx._api.experts import dispatch
from statefx._api.loops import while_loop
from statefx._api.resets import periodic_reset, reset_if
from statefx._api.scans import scan
from statefx._cost.cache import calibrate
from statefx._explain.constants import constant, hoist_constants
from statefx._explain.explanation import explain
from statefx._explain.report import Report
from statefx._explain.vmap_report import VmapReport, explain_vmap
from statefx._rewrite.wrapper import rewrite
from statefx._state import purity as _purity
from statefx._tune.plan import Plan
from statefx._tune.tuner import tune

__version__ = "0.4.0"

__all__ = [
    "Plan",
    "Report",
    "VmapReport",
    "calibrate",
    "cond",
    "constant",
    "dispatch",
    "explain",
    "explain_vmap",
    "hoist_constants",
    "periodic_reset",
    "reset_if",
    "rewrite",
    "scan",
    "switch",
    "tune",
    "when",
    "while_loop",
]


def __getattr__(name: str) -> ModuleType:
    """Loads an adapter, and so its framework, on first use."""
    if name in ("haiku", "linen", "nnx", "optax", "testing"):
        return importlib.import_module(f"statefx.{name}")
    raise AttributeError(f"module 'statefx' has no attribute {name!r}")


# The core refuses a function that changes a framework's state, whether or not the program has imported the adapter.
_purity.FRAMEWORKS += [
    _purity.Framework("haiku", "statefx.haiku", lambda: __getattr__("haiku")._store.running_store()),
    _purity.Framework("flax.linen", "statefx.linen", lambda: __getattr__("linen")._store.running_store()),
    _purity.Framework("flax.nnx", "statefx.nnx", objects=lambda: __getattr__("nnx")._store.OBJECTS),
]
