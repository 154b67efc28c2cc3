import importlib.util
import os
import sys

if "--on-device" not in sys.argv:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import numpy as np
import pytest

from jaxops.xla import tuning

# Tiles grow with the cores, and the tests' sizes and bounds are for those of two.
tuning.cores = lambda: 2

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
