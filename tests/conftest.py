import functools
import gc
import os
import tempfile
import unittest.mock

import jax
import pytest
from jax._src import dispatch

os.environ["STATEFX_CACHE_DIR"] = (_cache := tempfile.TemporaryDirectory()).name
os.environ.pop("STATEFX_STRATEGY", None)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

# Compiling is most of the suite's time. These flags only spare the making of machine code: XLA's own passes,
# which place the copies that tests count, run as usual. Subprocesses do not inherit them.
_FLAGS = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
with unittest.mock.patch.dict(os.environ, XLA_FLAGS=_FLAGS):
    jax.jit(lambda x: x + 1)(0)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers finish together."""
    items.sort(key=lambda item: item.path.name not in ("test_examples.py", "test_vmap.py"))


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture(autouse=True)
def _fixed_device(request, monkeypatch):
    """Choices must not depend on how busy the machine is."""
    from helpers import CPU

    from statefx._cost import cache

    if "measured" not in request.keywords:
        monkeypatch.setattr(cache, "constants_for", lambda device: CPU)


@pytest.fixture(autouse=True)
def _short_collections():
    """The leak checker collects garbage after every trace. This keeps earlier tests' objects out of that."""
    gc.freeze()


_single_operation = functools.cache(dispatch.xla_primitive_callable)


@pytest.fixture
def leak_checker(monkeypatch):
    # The checker turns JAX's caches off, and each eager operation would be compiled at each use.
    monkeypatch.setattr(dispatch, "xla_primitive_callable", _single_operation)
    with jax.checking_leaks():
        yield


@pytest.fixture(params=["auto", "cond", "select"])
def strategy(request):
    return request.param


@pytest.fixture(params=["gather", "loop", "select"])
def lowering(request):
    from helpers import forced

    with forced(request.param):
        yield request.param
