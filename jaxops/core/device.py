"""Which device a call is traced for, and whether the Pallas kernels serve it."""

import contextlib
import importlib
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.backend import get_default_device

_interpreted = jax.make_user_context(None)
_warned_of_version = False


class Gpu(NamedTuple):
    """The GPU that kernels are built for. Its fields are keywords of every Pallas entry point."""

    capability: tuple[int, int]
    interpret: bool


def default_device() -> Any:
    """Returns JAX's default device, which follows `jax.default_device`."""
    return get_default_device()


def target_gpu() -> Gpu | str:
    """Returns the GPU to build kernels for, or the reason why there is none."""
    capability, interpret = _interpreted.value, True
    if capability is None:
        device = default_device()
        # AMD GPUs report a compute capability too, such as "gfx90a".
        reported = str(getattr(device, "compute_capability", ""))
        if device.platform not in ("gpu", "cuda") or not reported[:1].isdigit():
            return f"the default device is {device.device_kind}, not an NVIDIA GPU"
        capability, interpret = _parse_capability(reported), False
    if capability < (8, 0):
        return (
            f"the kernels need compute capability 8.0 or more, not {capability[0]}.{capability[1]}"
        )
    reason = _version_refusal()
    if reason and not interpret:
        _warn_once(f"jaxops uses XLA on this GPU: {reason}")
    return reason or Gpu(capability, interpret)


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
        if _version_refusal() is None:
            stack.enter_context(importlib.import_module("pallas_kernels.interpret").checked())
        yield


def _parse_capability(text: str) -> tuple[int, int]:
    """Reads a compute capability such as "9.0"."""
    match = re.fullmatch(r"(\d+)\.(\d+)[a-z]?", str(text))
    if match is None:
        raise ValueError(f'compute_capability must look like "9.0" or "8.6", got {text!r}')
    return int(match[1]), int(match[2])


def _version_refusal() -> str | None:
    # Mosaic GPU's interface changes between minor releases, so the range is closed.
    if (0, 11, 2) <= jax.__version_info__[:3] < (0, 13):
        return None
    return f"the kernels need jax 0.11.2 or 0.12.x, and this is jax {jax.__version__}"


def _warn_once(message: str) -> None:
    global _warned_of_version
    if not _warned_of_version:
        _warned_of_version = True
        warnings.warn(message, stacklevel=2)
