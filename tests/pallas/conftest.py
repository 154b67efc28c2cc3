"""Marks every test in this folder `kernels`, and skips it under a jax that they do not serve."""

import contextlib
import os
import pathlib

import pytest

import jaxops
from jaxops.core import backends
from jaxops.core.device import target_gpu
from tests.pallas import compiling

with jaxops.interpret_kernels():
    _GPU_OR_REASON = target_gpu()
# The other modules test the interpreter or the compiler.
_ON_DEVICE = {
    f"test_{x}.py"
    for x in (
        "attention",
        "cross_entropy",
        "cumulative_sum",
        "flex",
        "normalization",
        "paged",
        "reductions",
        "softmax",
    )
}


class _Unserved(pytest.File):
    """Stands in for a module that may not even import."""

    def collect(self):
        pytest.skip(_GPU_OR_REASON, allow_module_level=True)


def pytest_addoption(parser):
    parser.addoption("--on-device", action="store_true", help="run the kernels on the real GPU")


def pytest_ignore_collect(collection_path, config):
    on_device = config.getoption("on_device", False)
    return True if on_device and collection_path.name not in _ON_DEVICE else None


@pytest.fixture(autouse=True)
def _real_device(request, monkeypatch):
    if request.config.getoption("on_device", False):
        if isinstance(reason := target_gpu(), str):
            pytest.exit(f"--on-device needs a GPU that the kernels serve: {reason}", 1)
        monkeypatch.setattr(jaxops, "interpret_kernels", lambda *_: contextlib.nullcontext())


def pytest_configure(config):
    config.addinivalue_line("markers", "every_jax: a kernel test to run on each jax that is served")
    config.addinivalue_line("markers", "smoke: the first tests to run on a real GPU")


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


@pytest.fixture
def no_cpu_kernels(monkeypatch):
    """Sends what the interpreted kernels refuse to XLA, as on a GPU."""
    monkeypatch.setattr(backends, "target_cpu", lambda: "this test plays a GPU")
