import collections
import functools
import gc
import math
import os
import pathlib
import tempfile
import unittest.mock

import helpers
import jax
import pytest
from helpers import CPU, QUICK_COMPILES, forced
from jax._src import config as private_config
from jax._src import dispatch

os.environ["STATEFX_CACHE_DIR"] = (_cache := tempfile.TemporaryDirectory()).name
os.environ.pop("STATEFX_STRATEGY", None)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

# Compiling is most of the suite's time, so compiled programs are kept between runs. `explain` reads their names, which
# must therefore be in the key. Line numbers are left out of programs, or any edit would empty the cache.
_COMPILED = pathlib.Path(__file__).parents[1] / "build" / "compiled"
jax.config.update("jax_compilation_cache_dir", os.environ.get("JAX_COMPILATION_CACHE_DIR", str(_COMPILED)))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
jax.config.update("jax_traceback_in_locations_limit", 0)

COMING_DEFAULTS = "jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3", "jax_scan3", "jax_use_simplified_jaxpr_constants"


def pytest_addoption(parser):
    parser.addoption("--coming-defaults", action="store_true", help="switch on what later JAX will do by default")
    parser.addoption("--accelerator", choices=["cuda", "rocm", "tpu"], help="run on this platform, and not on the CPU")


def pytest_configure(config):
    if platform := config.getoption("--accelerator"):
        use_accelerator(platform)
    else:
        start_jax("cpu", QUICK_COMPILES)
    if config.getoption("--coming-defaults"):
        for flag in filter(jax.config.values.__contains__, COMING_DEFAULTS):
            jax.config.update(flag, True)
        # JAX's own new scan has no gradient yet, and loses its carry if it stacks nothing. So the scans that tests
        # write stay as they are, and test_table.py puts a new one in a branch.
        jax.lax.scan, jax.lax.fori_loop = map(with_todays_scan, (jax.lax.scan, jax.lax.fori_loop))


def start_jax(platforms, flags):
    jax.config.update("jax_platforms", platforms)
    with unittest.mock.patch.dict(os.environ, flags):  # XLA reads its flags once, when it first compiles.
        jax.jit(lambda x: x + 1)(0)


def use_accelerator(platform):
    """Values are checked as on a CPU. A test is skipped where it needs more devices, or counts what a CPU gets."""
    # The workers and their child processes share one card, and the tests' tolerances are those of float32.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_DEFAULT_MATMUL_PRECISION="highest")
    jax.config.update("jax_default_matmul_precision", "highest")
    start_jax(f"{platform},cpu", {"XLA_FLAGS": "--xla_gpu_autotune_level=0"})  # Callbacks need the CPU.
    make_mesh = jax.make_mesh

    def make_mesh_or_skip(sizes, *args, **options):
        helpers.needs_devices(math.prod(sizes))
        return make_mesh(sizes, *args, **options)

    jax.make_mesh = make_mesh_or_skip


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu"):
        helpers.needs_a_cpu()


def with_todays_scan(loop):
    def call(*args, **options):
        with private_config.scan3(False):
            return loop(*args, **options)

    return functools.wraps(loop)(call)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers finish together."""
    items.sort(key=lambda item: item.path.name not in ("test_examples.py", "test_vmap.py"))
    cases = collections.defaultdict(list)
    for item in items:
        if hasattr(item, "callspec"):
            cases[item.path, item.originalname].append(item)
    for (path, _), own in cases.items():
        quick = each_value_once(own)[:: 3 if path.parent.name in SLOW_FOLDERS else 1]
        for item in own:
            if item not in quick:
                item.add_marker(pytest.mark.crossed)


# Here a case takes about a second, so the default run has only a third as many.
SLOW_FOLDERS = "cond", "lanes", "loop", "mesh", "optax", "properties", "rewrite", "rows", "state"


def each_value_once(cases):
    """A few of a test's cases, in which each value of each parameter appears."""
    if len(cases[0].callspec._idlist) == 1:
        return cases
    values = {case: set(enumerate(case.callspec._idlist)) for case in cases}
    uses = dict.fromkeys(set.union(*values.values()), 0)
    while 0 in uses.values():
        best = min(values, key=lambda case: sorted(uses[value] for value in values[case]))
        for value in values.pop(best):
            uses[value] += 1
    return [case for case in cases if case not in values]


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture(autouse=True)
def _fixed_device(request, monkeypatch):
    """Choices must not depend on how busy the machine is."""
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
    with forced(request.param):
        yield request.param
