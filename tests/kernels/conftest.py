"""Marks every test in this folder `kernels`, and skips it under a jax that they do not serve."""

import os
import pathlib

import pytest

import jaxops
from jaxops.core.device import target_gpu
from tests.kernels import compiling

with jaxops.interpret_kernels():
    _GPU_OR_REASON = target_gpu()


class _Unserved(pytest.File):
    """Stands in for a module that may not even import."""

    def collect(self):
        pytest.skip(_GPU_OR_REASON, allow_module_level=True)


def pytest_configure(config):
    config.addinivalue_line("markers", "every_jax: a kernel test to run on each jax that is served")


def pytest_pycollect_makemodule(module_path, parent):
    if isinstance(_GPU_OR_REASON, str):
        return _Unserved.from_parent(parent, path=module_path)
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if pathlib.Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.kernels)


@pytest.fixture(scope="session")
def compile_for():
    """Gives `compiling.compile_for`. Without the CUDA wheels it skips, and in CI it fails."""
    if missing := compiling.missing_wheels():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"compiling for a GPU needs Linux and `pip install {' '.join(missing)}`")
    yield compiling.compile_for
    compiling.stop_workers()
