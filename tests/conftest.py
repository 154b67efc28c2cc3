import importlib.util
import os
import sys

if "--on-device" not in sys.argv:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAXOPS_CHECK_KERNELS", "1")

import jax
import numpy as np
import pytest

import jaxops
from jaxops.core import cpu

# Tiles grow with the cores, and the tests' sizes and bounds are for those of two.
cpu.cores = lambda: 2

if importlib.util.find_spec("hypothesis"):  # The tests on a GPU need jax and pytest alone.
    from hypothesis import HealthCheck, settings

    # Seeded, so that a failure repeats; no deadline, since each new shape compiles.
    settings.register_profile(
        "jaxops",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("jaxops")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("backends"):
        metafunc.fixturenames[:] = dict.fromkeys([*metafunc.fixturenames, "implementation"])
        metafunc.parametrize("implementation", marker.args)


@pytest.fixture(autouse=True)
def _prefer_the_marked_backend(request):
    """Under a mark of tests/backends.py, calls that name no back end take `implementation`."""
    marked = request.node.get_closest_marker("backends")
    with jaxops.use_implementation(marked and request.node.callspec.params["implementation"]):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    # Thousands of live executables exhaust the process's memory mappings.
    yield
    jax.clear_caches()
