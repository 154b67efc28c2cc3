"""The one place where a Mosaic GPU kernel is launched, on a GPU or in the interpreter."""

import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpus import MAX_GRID_X, MAX_GRID_YZ

# The axis whose index tells the warpgroups of a block apart.
WARPGROUP_AXIS = "warpgroup"
# The one axis that all levels of `vmap` share.
_EXAMPLE_AXIS = "example"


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
    threads = {"num_threads": warpgroups, "thread_name": WARPGROUP_AXIS} if warpgroups > 1 else {}
    params = importlib.import_module("pallas_kernels.interpret").PARAMS if interpret else None

    def kernel(body: Callable[..., None], out_type: Any, grid: Mapping[str, int]) -> Any:
        _check_grid(name, grid)
        return plgpu.kernel(
            body,
            kernel_name=name,
            out_type=out_type,
            scratch_types=scratch_types,
            grid=tuple(grid.values()),
            grid_names=tuple(grid),
            compiler_params=plgpu.CompilerParams(**compiler_params),
            interpret=params,
            **threads,  # type: ignore[arg-type]
        )

    # The stock rule adds a slow axis to the grid for each `vmap`, whatever its size.
    def mapped(levels: tuple[_Level, ...]) -> Callable[..., Any]:
        @custom_vmap
        def call(*arrays: Array) -> Any:
            if not levels:
                return kernel(body, out_type, grid)(*arrays)
            sizes = tuple(level.size for level in levels)
            outputs = jax.tree.map(lambda y: y.update(shape=(*sizes, *y.shape)), out_type)
            examples = {_EXAMPLE_AXIS: math.prod(sizes)}
            axes = {**grid, **examples} if math.prod(sizes) > MAX_GRID_YZ else {**examples, **grid}
            count = len(jax.tree.leaves(out_type))
            return kernel(functools.partial(_on_example, body, levels, count), outputs, axes)(
                *arrays
            )

        @call.def_vmap
        def _(size: int, operands: Sequence[bool], *arrays: Array) -> tuple[Any, Any]:
            outputs = mapped((_Level(size, operands), *levels))(*arrays)
            return outputs, jax.tree.map(lambda _: True, outputs)

        return call

    return mapped(())


class _Level(NamedTuple):
    """One `vmap`: its size, and which operands have its axis."""

    size: int
    operands: Sequence[bool]


def _on_example(
    body: Callable[..., None], levels: Sequence[_Level], outputs: int, *refs: Any, **scratch: Any
) -> None:
    """Runs `body` on the block's own example of each operand and output."""
    number, stride = lax.axis_index(_EXAMPLE_AXIS), math.prod(level.size for level in levels)
    own = list(refs)
    for size, operands in levels:
        stride //= size
        index = lax.rem(lax.div(number, jnp.int32(stride)), jnp.int32(size))
        for i, has_axis in enumerate([*operands, *[True] * outputs]):
            own[i] = own[i].at[index] if has_axis else own[i]
    body(*own, **scratch)


def _check_grid(name: str, grid: Mapping[str, int]) -> None:
    *slow, fastest = grid.values()
    # CUDA has three axes; Mosaic folds any further ones into the slowest.
    if fastest > MAX_GRID_X or max([math.prod(slow[:-1]), *slow[-1:]]) > MAX_GRID_YZ:
        raise ValueError(f"{name}: the grid {dict(grid)} is too large for a GPU; split the batch")
