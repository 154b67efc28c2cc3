"""Compiles a function for a named GPU on a machine that has none, and reads back the result.

    kernels = compile_for("H100", function, jax.ShapeDtypeStruct(...), ...)

Mosaic serves one architecture in a process, so each GPU has a worker process, and `function` must
pickle: a module's function, or a `functools.partial` of one. It is traced with that GPU as JAX's
default device, so public jaxops functions choose the kernels that they would choose there.
"""

import collections
import concurrent.futures
import contextlib
import ctypes
import dataclasses
import functools
import importlib.metadata
import inspect
import itertools
import multiprocessing
import os
import re
import tempfile
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType

from pallas_kernels.gpus import MAX_GRID_YZ, limits

GPUS = {"A100": (8, 0), "L4": (8, 9), "H100": (9, 0), "B200": (10, 0), "RTX PRO 6000": (12, 0)}
WHEELS = ("jax-cuda13-plugin", "jax-cuda13-pjrt", "nvidia-cuda-nvcc", "nvidia-cuda-nvdisasm")

_workers = {}
_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One Mosaic kernel, as ptxas left it."""

    name: str
    registers: int  # of each thread at launch
    spilled_bytes: int
    shared_memory: int
    warnings: tuple[str, ...]
    sass: str = dataclasses.field(repr=False)

    @property
    def instructions(self):
        """Counts the instructions, under the opcode ("LDG") and the full name ("LDG.E.128")."""
        names = re.findall(r"\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", self.sass)
        return collections.Counter(key for name in names for key in {name, name.split(".")[0]})


@dataclasses.dataclass(frozen=True)
class Program:
    """A compiled function. Iterating over it gives its kernels, by name."""

    kernels: tuple[Kernel, ...]
    temporary_bytes: int
    hlo: str = dataclasses.field(repr=False)

    def __iter__(self):
        return iter(self.kernels)


def missing_wheels():
    """Returns the names of the compile-only CUDA wheels that are not installed."""
    return [name for name in WHEELS if not any(importlib.metadata.distributions(name=name))]


def compile_for(gpu, function, *arguments, specs=None, axis_type=AxisType.Auto):
    """Compiles `function` for a GPU in `GPUS`. Of the arguments, only shapes and types count.

    Given `specs`, a `PartitionSpec` for each argument, it compiles for two such GPUs, along a mesh
    axis named "device" of the given type.

    Raises:
        AssertionError: if a kernel needs more shared memory than the GPU has.
    """
    if gpu not in _workers:
        context = multiprocessing.get_context("spawn")
        _workers[gpu] = concurrent.futures.ProcessPoolExecutor(1, context)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    request = (gpu, function, shapes, specs, axis_type, jax.config.jax_enable_x64)
    try:
        program = _workers[gpu].submit(_compile, *request).result()
    except concurrent.futures.BrokenExecutor:
        del _workers[gpu]  # The compiler aborted; the next call gets a new worker.
        raise
    for kernel in program:
        assert kernel.shared_memory <= limits(GPUS[gpu]).shared_memory, kernel
    return program


def on_host_of(gpu):
    """Returns a context in which that GPU is the default device. Nothing can run on it."""
    return jax.default_device(_devices(gpu, 1)[0])


def lower_for(gpu, function, *arguments):
    """Stops before the compiler, and so is much quicker. Returns the program's text."""
    with on_host_of(gpu), _numbered_kernels() as sizes:
        text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert max(sizes.values(), default=0) <= limits(GPUS[gpu]).shared_memory
    return text


def stop_workers():
    while _workers:
        _workers.popitem()[1].shutdown(cancel_futures=True)


@functools.cache
def _devices(gpu, count):
    (major, minor), resources = GPUS[gpu], limits(GPUS[gpu])
    description = f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {gpu}"
        gpu_device_info {{
          cuda_compute_capability {{
            major: {major}
            minor: {minor}
            feature_extension: {"ACCELERATED_FEATURES" if major >= 9 else "NONE"}
          }}
          core_count: {resources.multiprocessors}
          shared_memory_per_block: 49152
          shared_memory_per_block_optin: {resources.shared_memory}
          shared_memory_per_core: {resources.shared_memory + 1024}
          registers_per_block_limit: 65536
          registers_per_core_limit: 65536
          threads_per_warp: 32
          threads_per_block_limit: 1024
          threads_per_core_limit: 2048
          block_dim_limit_x: {2**31 - 1}
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
          fpus_per_core: 128
          clock_rate_ghz: 1.5
          memory_bandwidth: {2 * 10**12}
          l2_cache_size: {40 * 2**20}
          device_memory_size: {80 * 2**30}
        }}
    """
    return topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    ).devices


@contextlib.contextmanager
def _printed_to(file):
    """Redirects standard output, where the compiler prints its reports."""
    original = os.dup(1)
    os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)


@contextlib.contextmanager
def _numbered_kernels():
    """Gives a dictionary that fills with the shared memory of each kernel lowered, by name.

    Mosaic reports on a kernel only the first time that it meets it, so each name gets a number.
    """
    from jax.experimental.mosaic.gpu import core

    lower, sizes = core._lower_as_gpu_kernel, {}

    def numbered(*args, **kwargs):
        call = inspect.signature(lower).bind(*args, **kwargs)
        name = call.arguments["kernel_name"] = f"{call.arguments['kernel_name']}_{next(_numbers)}"
        # The compiler takes any grid, and the launch would abort.
        assert max(call.arguments["grid"][1:]) <= MAX_GRID_YZ, (name, call.arguments["grid"])
        sizes[name] = core._smem_tree_size(call.arguments["smem_scratch_shape"])
        return lower(*call.args, **call.kwargs)

    with mock.patch.object(core, "_lower_as_gpu_kernel", numbered):
        yield sizes


def _compile(gpu, function, shapes, specs, axis_type, x64):
    os.environ.update(MOSAIC_GPU_DUMP_PTXAS="1", MOSAIC_GPU_DUMP_SASS="1")
    devices = _devices(gpu, 1 if specs is None else 2)
    mesh = jax.sharding.Mesh(np.array(devices), ("device",), axis_types=(axis_type,))

    def placed(argument, spec):
        return jax.tree.map(lambda x: x.update(sharding=jax.NamedSharding(mesh, spec)), argument)

    shapes = [placed(*pair) for pair in zip(shapes, specs or [jax.P()] * len(shapes), strict=True)]
    jax.clear_caches()
    with jax.default_device(devices[0]), jax.enable_x64(x64), _numbered_kernels() as sizes:
        lowered = jax.jit(function).lower(*shapes)
    with tempfile.TemporaryFile("w+") as file:
        with _printed_to(file):
            # One thread, so that the kernels' reports do not interleave.
            compiled = lowered.compile({"xla_gpu_force_compilation_parallelism": 1})
        file.seek(0)
        kernels = _read_reports(file.read(), sizes)
    return Program(kernels, compiled.memory_analysis().temp_size_in_bytes, compiled.as_text())


def _read_reports(text, sizes):
    kernels = []
    complaints = re.findall(r"^ptxas.*(?:warning|Performance Loss|\(C7\d+\)).*", text, re.M)
    for name, shared_memory in sorted(sizes.items()):
        symbol = f"{name}_mosaic_gpu_kernel"
        usage = re.search(
            rf"properties for {symbol}\n.* (\d+) bytes spill stores.*\n.*Used (\d+) registers", text
        )
        if usage is None:
            continue  # XLA found the call dead, or the same as another.
        sass = re.search(rf"^{symbol}:$(.*?)(?:^//-|\Z)", text, re.DOTALL | re.MULTILINE)
        # A complaint that names no kernel counts against them all.
        warnings = [x for x in complaints if symbol in x or "_mosaic_gpu_kernel" not in x]
        registers, spilled = int(usage[2]), int(usage[1])
        name = name.rpartition("_")[0]
        kernels.append(Kernel(name, registers, spilled, shared_memory, tuple(warnings), sass[1]))
    return tuple(kernels)
