"""Deals a space out to blocks of one warpgroup, and a block's share to its threads.

Mosaic has no masked load or store. Where a dimension is not a multiple of what the threads cover,
the last piece slides back to end at the edge. The block that has the piece before it takes it
too, so no two blocks write one element.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from jax.experimental.mosaic.gpu import TiledLayout
from jax.experimental.pallas import cdiv
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpus import Limits
from pallas_kernels.skeleton.space import Space

_LANES, _WARPS = 32, 4
# The widest load, and what XLA promises of a buffer's address.
_VECTOR_BYTES = 16
# Neighbouring lanes should cover a whole cache line.
_LINE_BYTES = 128
# Where a tile need not fit on the chip they cover more, which suits the pages of DRAM.
_RUN_BYTES = 512
# Elements for a thread to aim at: enough loads in flight, few enough registers for many blocks.
_USUAL_ELEMENTS = 32
# The most elements of each operand that a thread holds. More spill in the backward passes.
_MOST_ELEMENTS = 64
# Loads that a thread has in flight while it streams a long slice.
_STREAMED_VECTORS = 8
# Blocks of this kernel that a multiprocessor runs at once, roughly.
_RESIDENT_BLOCKS = 8
# Blocks that sum over slices each write a row of partial sums, so there are fewer of them.
_SUMMING_BLOCKS = 4
# A share of a split slice: at least 64 KiB, to outweigh the second pass over partial results; at
# most a number of sequential additions whose rounding error stays near 1e-6.
_FEWEST_CHUNKS, _MOST_CHUNKS = 4, 128
# Shared memory for reductions across warps (4 KiB), and for aligning each buffer to 1 KiB.
_RESERVED_BYTES = 8 * 1024


class Threads(NamedTuple):
    """A warpgroup laid over rows and contiguous columns. Threads left over repeat others' work."""

    lanes: tuple[int, int]
    warps: tuple[int, int]
    vector: int

    @property
    def shape(self) -> tuple[int, int]:
        """What the warpgroup covers with one load."""
        return self.lanes[0] * self.warps[0], self.lanes[1] * self.warps[1] * self.vector

    @property
    def layout(self) -> Any:
        warp = (self.lanes[0], self.lanes[1] * self.vector)
        # Tiled, the dimensions end in: warps (-6, -5), lanes (-4, -3), 1, the vector.
        tiling = plgpu.Tiling((self.shape, warp, (1, self.vector)))
        warps: Any = (-6, -5) if max(self.warps) > 1 else (plgpu.Replicated(_WARPS),)
        spare = _LANES // math.prod(self.lanes)
        lanes: Any = (plgpu.Replicated(spare), -4, -3) if spare > 1 else (-4, -3)
        tiled = TiledLayout(tiling, warps, lanes, -1, _check_canonical=False).canonicalize()
        return plgpu.Layout.TILED(tiled.tiling, tiled.warp_dims, tiled.lane_dims, tiled.vector_dim)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one kernel covers a space.

    A tile is `width` neighbouring slices. The threads walk along it in steps, and load a chunk of
    steps at a time. The last chunk may be shorter, and holds the step that slides back.

    Attributes:
        space: what is covered.
        threads: how the threads lie over one step.
        width: slices in a tile.
        chunk_steps: steps in a chunk.
        splits: blocks that share the chunks of a tile.
        block_tiles: tiles that a block takes, one after another.
        staged: whether a tile is first copied to shared memory.
    """

    space: Space
    threads: Threads
    width: int
    chunk_steps: int
    splits: int = 1
    block_tiles: int = 1
    staged: bool = False

    @property
    def axis(self) -> int:
        """The axis of a tile along which its slices run."""
        return int(self.space.reduced > self.space.across)

    @property
    def length(self) -> int:
        return self.space.shape[self.space.reduced]

    @property
    def slices(self) -> int:
        return self.space.shape[self.space.across]

    @property
    def step(self) -> int:
        return self.threads.shape[self.axis]

    @property
    def padded_length(self) -> int:
        return cdiv(self.length, self.step) * self.step

    @property
    def chunk_length(self) -> int:
        return self.chunk_steps * self.step

    @property
    def chunks(self) -> int:
        return cdiv(self.length // self.step, self.chunk_steps)

    @property
    def block_chunks(self) -> int:
        return cdiv(self.chunks, self.splits)

    @property
    def tile_blocks(self) -> int:
        """Blocks across the slices."""
        return cdiv(self.slices // self.width, self.block_tiles)

    @property
    def grid(self) -> tuple[int, ...]:
        """Blocks along each batch dimension, along the slices, and across them."""
        return (*(self.space.shape[d] for d in self.space.batch), self.splits, self.tile_blocks)

    def tile_shape(self, length: int) -> tuple[int, int]:
        return (self.width, length) if self.axis else (length, self.width)


def in_registers(space: Space, itemsize: int) -> Plan | None:
    """Returns a plan whose tiles are a single chunk, if slices are short enough for one."""
    plan = _streamed(space, itemsize)
    steps = plan.padded_length // plan.step
    elements = steps * plan.threads.vector
    if elements > _MOST_ELEMENTS:
        return None
    # Where slices are short, a thread takes several.
    depth = _power_below(min(_USUAL_ELEMENTS // elements, plan.slices // plan.width))
    return dataclasses.replace(plan, width=plan.width * depth, chunk_steps=steps)


def in_shared_memory(space: Space, itemsize: int, element_bytes: int, gpu: Limits) -> Plan | None:
    """Returns a plan that stages `element_bytes` for each element of a tile, if they fit."""
    plan = _streamed(space, itemsize)
    plan = dataclasses.replace(plan, staged=plan.chunks > 1)
    needed = plan.width * plan.padded_length * element_bytes + _RESERVED_BYTES
    return plan if needed <= gpu.shared_memory else None


def split(space: Space, itemsize: int, gpu: Limits) -> Plan:
    """Returns a plan that streams slices, split among enough blocks to fill the GPU twice."""
    # Narrow arrays keep narrow tiles, or the tile that slides back would be much of the work.
    wide = space.shape[-1] * itemsize >= _WARPS * _RUN_BYTES
    plan = _streamed(space, itemsize, _RUN_BYTES if wide else _LINE_BYTES)
    blocks, wave = math.prod(plan.grid), _RESIDENT_BLOCKS * gpu.multiprocessors
    share = plan.chunks if blocks >= wave else cdiv(plan.chunks * blocks, 2 * wave)
    share = min(max(share, _FEWEST_CHUNKS), _MOST_CHUNKS)
    return dataclasses.replace(plan, splits=cdiv(plan.chunks, share))


def summing(plan: Plan, gpu: Limits) -> Plan:
    """Returns `plan` changed for sums over slices: a block takes one chunk of many tiles."""
    plan = dataclasses.replace(plan, splits=plan.chunks)
    block_tiles = cdiv(math.prod(plan.grid), _SUMMING_BLOCKS * gpu.multiprocessors)
    return dataclasses.replace(plan, block_tiles=min(block_tiles, plan.tile_blocks))


def _streamed(space: Space, itemsize: int, run_bytes: int = _LINE_BYTES) -> Plan:
    rows, columns = (space.shape[d] for d in sorted((space.reduced, space.across)))
    # Every offset is then a multiple of the vector. Mosaic assumes so, and a GPU faults otherwise.
    vector = math.gcd(columns, _VECTOR_BYTES // itemsize)
    along_rows = space.reduced > space.across
    if along_rows:
        wanted = cdiv(columns, _USUAL_ELEMENTS)
    else:
        wanted = _WARPS * _LANES // _power_above(cdiv(rows * vector, _USUAL_ELEMENTS))
    line = min(run_bytes // (vector * itemsize), _LANES)
    threads = _arrange(rows, columns // vector, vector, _power_above(max(wanted, line)))
    steps = max(_STREAMED_VECTORS, _USUAL_ELEMENTS // vector)
    return Plan(space, threads, threads.shape[1 - along_rows], steps)


def _arrange(rows: int, vectors: int, vector: int, wanted: int) -> Threads:
    """Lays out threads, `wanted` of them along a row if the array has room for that."""
    row_lanes = _power_below(min(rows, _LANES // _power_below(min(wanted, vectors, _LANES))))
    column_lanes = _power_below(min(vectors, _LANES // row_lanes))
    rows_fit, columns_fit = rows >= _WARPS * row_lanes, vectors >= _WARPS * column_lanes
    if columns_fit and (wanted > _LANES or not rows_fit):
        warps = (1, _WARPS)
    else:
        warps = (_WARPS if rows_fit else 1, 1)
    return Threads((row_lanes, column_lanes), warps, vector)


def _power_below(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def _power_above(n: int) -> int:
    return 1 << (n - 1).bit_length()
