"""The one place where a Mosaic GPU kernel is launched, on a GPU or in the interpreter."""

import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpus import MAX_GRID_X, MAX_GRID_YZ

# The axis whose index tells the warpgroups of a block apart.
WARPGROUP_AXIS = "warpgroup"


def launch(
    body: Callable[..., None],
    *,
    name: str,
    out_type: Any,
    grid: Mapping[str, int],
    interpret: bool,
    scratch_types: Any = (),
    warpgroups: int = 1,
    **compiler_params: Any,
) -> Callable[..., Any]:
    """Returns a function of the kernel's operands that runs `body` once for each block.

    Args:
        body: takes references to the operands, the outputs and the scratch memory, in that order.
        name: what profiles and compiled programs call the kernel.
        out_type: the shapes and types of the outputs.
        grid: the number of blocks along each named axis. The last axis varies fastest, and only
            it may exceed 65,535.
        interpret: whether to run on the CPU, checking for races and stray accesses.
        scratch_types: shared memory and barriers: a sequence, or a mapping passed as keywords.
        warpgroups: the number of warpgroups in a block.
        **compiler_params: fields of `plgpu.CompilerParams`.
    """
    *slow, fastest = grid.values()
    # CUDA has three axes; Mosaic folds any further ones into the slowest.
    if fastest > MAX_GRID_X or max([math.prod(slow[:-1]), *slow[-1:]]) > MAX_GRID_YZ:
        raise ValueError(f"{name}: the grid {dict(grid)} is too large for a GPU; split the batch")
    threads = {"num_threads": warpgroups, "thread_name": WARPGROUP_AXIS} if warpgroups > 1 else {}
    return plgpu.kernel(
        body,
        kernel_name=name,
        out_type=out_type,
        scratch_types=scratch_types,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(**compiler_params),
        interpret=importlib.import_module("pallas_kernels.interpret").PARAMS if interpret else None,
        **threads,  # type: ignore[arg-type]
    )
