"""The processor that CPU kernels are generated for, and whether they can be."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

# The version of XLA's foreign function interface that `llvm.codegen.ffi` declares.
FFI_MAJOR, FFI_MINOR = 0, 3
_OLDEST_LLVMLITE = (0, 50)
_CHECKED = os.environ.get("JAXOPS_CHECK_KERNELS", "") not in ("", "0")
_changes = jax.make_user_context(())


class Cpu(NamedTuple):
    """What kernels are compiled for, and the plan that they follow.

    Attributes:
        triple, name, features: the processor, in LLVM's terms.
        lanes: the float32 numbers in a vector. Any of 4, 8 and 16 runs on any processor.
        registers: the vector registers that a tile may count on.
        bfloat16_dot: whether matmuls of bfloat16 multiply pairs, without widening them.
        checked: whether every access to memory is tested against its buffer.
    """

    triple: str
    name: str
    features: str
    lanes: int
    registers: int
    bfloat16_dot: bool = False
    checked: bool = False

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


def describe(triple: str, name: str, features: str) -> Cpu:
    """Returns a processor with the plan that suits it."""
    cpu = Cpu(triple, name, features, lanes=4, registers=16)
    if cpu.has("avx512bw"):
        # Its dot product has twice float32's rate on AMD's cores, and half of it on Intel's.
        dot = cpu.has("avx512bf16") and name.startswith("znver")
        return cpu._replace(lanes=16, registers=32, bfloat16_dot=dot)
    if cpu.has("avx2"):
        return cpu._replace(lanes=8)
    return cpu._replace(registers=32) if cpu.has("neon") else cpu


def target_cpu() -> Cpu | str:
    """Returns the processor to build kernels for, or the reason why there is none."""
    host = _host()
    return host if isinstance(host, str) else host._replace(**dict(_changes.value))


@contextlib.contextmanager
def override_cpu(**fields: Any) -> Iterator[None]:
    """Generates kernels with other fields of `Cpu`, so that one machine can test every plan."""
    with _changes(tuple((dict(_changes.value) | fields).items())):
        yield


@functools.cache
def _host() -> Cpu | str:
    if reason := _unsupported_system() or _unsupported_llvmlite() or _unsupported_ffi():
        return reason
    import llvmlite.binding as llvm

    if platform.machine() == "x86_64":
        name, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    else:  # An Arm core's name implies extensions that a virtual machine may hide.
        name, features = "generic", "+neon"
    return describe(llvm.get_process_triple(), name, features)._replace(checked=_CHECKED)


def _unsupported_system() -> str | None:
    machine = platform.machine()
    if sys.platform in ("linux", "darwin") and machine in ("x86_64", "aarch64", "arm64"):
        return None
    return f"the kernels need Linux or macOS on x86-64 or Arm64, not {sys.platform} on {machine}"


def _unsupported_llvmlite() -> str | None:
    if importlib.util.find_spec("llvmlite") is None:
        return "llvmlite is not installed"
    version = importlib.import_module("llvmlite").__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_LLVMLITE:
        return f"the kernels need llvmlite {'.'.join(map(str, _OLDEST_LLVMLITE))}, not {version}"
    return None


def ffi_header() -> Path:
    """Returns the path of the C header that jaxlib ships for its foreign function interface."""
    return Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")


def _unsupported_ffi() -> str | None:
    header = ffi_header()
    found = header.exists() and re.search(rb"#define XLA_FFI_API_MAJOR (\d+)", header.read_bytes())
    if not found:
        return f"jaxlib lacks {header.name}, which gives the version of XLA's interface"
    if int(found[1]) != FFI_MAJOR:
        return f"the kernels need version {FFI_MAJOR} of XLA's interface, not {int(found[1])}"
    return None


@functools.cache
def cores() -> int:
    """Returns the number of cores that the process may use, as XLA's threads do."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
