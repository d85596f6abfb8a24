import gc
import os
import tempfile
import unittest.mock

import jax
import pytest

os.environ["STATEFX_CACHE_DIR"] = (_cache := tempfile.TemporaryDirectory()).name
os.environ.pop("STATEFX_STRATEGY", None)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

# Compiling is most of the suite's time. This flag only spares LLVM's work: XLA's own passes,
# which place the copies that tests count, run as usual. Subprocesses do not inherit it.
with unittest.mock.patch.dict(os.environ, XLA_FLAGS="--xla_backend_optimization_level=0"):
    jax.jit(lambda x: x + 1)(0)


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


@pytest.fixture
def leak_checker():
    with jax.checking_leaks():
        yield


@pytest.fixture(params=["auto", "cond", "select"])
def strategy(request):
    return request.param
