"""Which device a call is traced for, and whether the Pallas kernels serve it."""

import contextlib
import functools
import importlib.metadata
import re
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.backend import backends, get_default_device

_interpreted = jax.make_user_context(None)
_warned_of_version = False
# The first ptxas of CUDA 12.8.0, and that of 12.9.1, which mends it.
_FIRST_BAD_PTXAS, _MENDED_PTXAS = (12, 8, 0), (12, 9, 86)
_DRIVER_VERSION = Path("/sys/module/nvidia/version")


class Gpu(NamedTuple):
    """The GPU that kernels are built for. A kernel's `Call` may have any of its fields."""

    capability: tuple[int, int]
    interpret: bool
    multiprocessors: int | None = None  # None if the device does not report it.


def default_device() -> Any:
    """Returns JAX's default device, which follows `jax.default_device`."""
    return get_default_device()


def default_platform() -> str:
    """Returns the default device's platform, as `backends.Target` names it."""
    platform = default_device().platform
    return {"cpu": "cpu", "gpu": "cuda", "cuda": "cuda"}.get(platform, "other")


def device_for(platform: str | None) -> Any:
    """Returns a local device of that platform, if the default one is not and there is one."""
    if platform is None or platform == default_platform() or platform not in backends():
        return default_device()
    return jax.local_devices(backend=platform)[0]


def attached_gpu() -> Any:
    """Returns the default device if it is a GPU that can run code, not one only compiled for."""
    if _interpreted.value is not None or "cuda" not in backends():
        return None
    return device if (device := default_device()) in jax.local_devices(backend="cuda") else None


@functools.cache
def describe(gpu: Any) -> dict[str, str]:
    """Returns what a kernel's machine code and its behaviour depend on, beside jaxops."""
    return {
        "gpu": gpu.device_kind,
        "driver": _driver_release(),
        "cuda": gpu.client.platform_version,
        "ptxas": _ptxas_release(),
        "jax": jax.__version__,
        "jaxlib": importlib.import_module("jaxlib.version").__version__,
    }


def target_gpu() -> Gpu | str:
    """Returns the GPU to build kernels for, or the reason why there is none."""
    capability, interpret, multiprocessors = _interpreted.value, True, None
    if capability is None:
        device = default_device()
        # AMD GPUs report a compute capability too, such as "gfx90a".
        reported = str(getattr(device, "compute_capability", ""))
        if device.platform not in ("gpu", "cuda") or not reported[:1].isdigit():
            return f"the default device is {device.device_kind}, not an NVIDIA GPU"
        capability, interpret = _parse_capability(reported), False
        multiprocessors = getattr(device, "core_count", None)
    if capability < (8, 0):
        return (
            f"the kernels need compute capability 8.0 or more, not {capability[0]}.{capability[1]}"
        )
    reason = _unsupported_version() or (None if interpret else _check_ptxas())
    if reason and not interpret:
        _warn_once(f"jaxops uses XLA on this GPU: {reason}")
    return reason or Gpu(capability, interpret, multiprocessors)


@contextlib.contextmanager
def interpret_kernels(compute_capability: str = "9.0") -> Iterator[None]:
    """Runs the Pallas kernels on the CPU as a GPU would, checking for races and stray accesses.

    The interpreter is for tests: it takes seconds for a few hundred tokens. Under a version of
    jax that the kernels do not serve, they refuse here as they would on a GPU.

    Args:
        compute_capability: the GPU whose kernels to run: "9.0" for an H100, "8.0" for an A100.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_interpreted(_parse_capability(compute_capability)))
        if _unsupported_version() is None:
            stack.enter_context(importlib.import_module("pallas_kernels.interpret").checked())
        yield


def _parse_capability(text: str) -> tuple[int, int]:
    """Reads a compute capability such as "9.0"."""
    match = re.fullmatch(r"(\d+)\.(\d+)[a-z]?", str(text))
    if match is None:
        raise ValueError(f'compute_capability must look like "9.0" or "8.6", got {text!r}')
    return int(match[1]), int(match[2])


def _unsupported_version() -> str | None:
    # Mosaic GPU's interface changes between minor releases, so the range is closed.
    if (0, 11, 2) <= jax.__version_info__[:3] < (0, 13):
        return None
    return f"the kernels need jax 0.11.2 or 0.12.x, and this is jax {jax.__version__}"


@functools.cache
def _check_ptxas() -> str | None:
    version = re.search(r"(\d+)\.(\d+)\.(\d+)", _ptxas_release())
    if version and _FIRST_BAD_PTXAS <= tuple(map(int, version.groups())) < _MENDED_PTXAS:
        return f"ptxas {version[0]} is known to miscompile kernels; install CUDA 12.9.1 or later"
    return None


def _ptxas_release() -> str:
    """Returns text with the version of the ptxas that JAX finds: a wheel's before the system's."""
    for name in ("nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12"):
        for wheel in importlib.metadata.distributions(name=name):
            return wheel.version
    return _output_of("ptxas", "--version")


def _driver_release() -> str:
    with contextlib.suppress(OSError):  # Under WSL there is no such file.
        return _DRIVER_VERSION.read_text().strip()
    return _output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0")


def _output_of(name: str, *arguments: str) -> str:
    if (program := shutil.which(name)) is None:
        return ""
    return subprocess.run([program, *arguments], capture_output=True, text=True).stdout.strip()


def _warn_once(message: str) -> None:
    global _warned_of_version
    if not _warned_of_version:
        _warned_of_version = True
        warnings.warn(message, stacklevel=2)
