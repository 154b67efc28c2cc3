"""The engine of every GPU from compute capability 8.0 on: one warpgroup loads, and uses `mma`.

It copies by `cp.async` on 8.x and by TMA later. A tile lies in shared memory as
`[strips, rows, width]`, each strip one swizzle wide. That way a tile may start at any row of an
array of any length, which a cache that must not be copied needs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import registers
from pallas_kernels.attention.engine import (
    Engine,
    Index,
    Ref,
    Work,
    divide,
    swizzle_width,
    swizzled,
)
from pallas_kernels.attention.tiles import Tiles
from pallas_kernels.gpus import Capability, limits


class _Scratch(NamedTuple):
    resident: list[Ref]
    streamed: list[Ref]  # [stages, ...] each
    # Barriers, which only TMA has.
    loaded: Ref | None
    full: list[Ref] | None


class Mma(Engine):
    first_row = 0

    def __init__(self, work: Work, tiles: Tiles, scratch: _Scratch) -> None:
        self._work, self._stages, self._scratch = work, tiles.stages, scratch
        self._released = 0  # streams, so far in the step that is being traced

    @staticmethod
    def scratch(
        tiles: Tiles, resident: Sequence[Any], streamed: Sequence[Any], capability: Capability
    ) -> _Scratch:
        has_tma = limits(capability).has_tma

        def buffer(tile: Any, *leading: int) -> Any:
            if (width := swizzle_width(tile)) is None:
                return plgpu.SMEM((*leading, *tile.shape), tile.dtype)
            rows, size = tile.shape
            # The same bytes either way: cp.async insists on a tiling, and with one TMA would
            # insist on a length that is a multiple of 8.
            transforms = swizzled(width, tile.dtype, tiled=not has_tma)
            shape = (*leading, size // width, rows, width)
            return plgpu.SMEM(shape, tile.dtype, transforms=transforms)

        kept = [buffer(x.update(shape=(tiles.rows, x.shape[1]))) for x in resident]
        staged = [buffer(x, tiles.stages) for x in streamed]
        if not has_tma:
            return _Scratch(kept, staged, None, None)
        whole = [x for x, tile in zip(kept, resident, strict=True) if tile.shape[0] == tiles.rows]
        loaded = plgpu.Barrier(num_arrivals=sum(_copies(x.shape) for x in whole)) if whole else None
        full = [
            plgpu.Barrier(num_arrivals=_copies(x.shape[1:]), num_barriers=tiles.stages)
            for x in staged
        ]
        return _Scratch(kept, staged, loaded, full)

    @staticmethod
    def warpgroups(tiles: Tiles) -> int:
        return 1

    @classmethod
    def run(cls, work: Work, tiles: Tiles, scratch: _Scratch) -> None:
        engine = cls(work, tiles, scratch)
        resident = list(zip(work.resident(0), scratch.resident, strict=True))
        for source, buffer in resident:
            if source.shape[0] == tiles.rows:
                _copy(source, buffer, scratch.loaded)
        for step in range(tiles.stages):
            for stream in range(len(scratch.streamed)):
                engine._fetch(stream, step)
        for source, buffer in resident:
            if source.shape[0] < tiles.rows:
                _fill(source, buffer)
        # cp.async copies finish in order, so there the first `wait` covers the resident tiles.
        if scratch.loaded is not None:
            plgpu.barrier_wait(scratch.loaded)
        work.compute(engine)
        if scratch.full is None:
            plgpu.wait_gmem_to_smem(0)  # There may have been no step, and so no `wait`.

    def resident(self) -> Sequence[Ref]:
        return self._scratch.resident

    def wait(self, stream: int, step: Index) -> Ref:
        _, stage = divide(step, self._stages)
        if self._scratch.full is not None:
            plgpu.barrier_wait(self._scratch.full[stream].at[stage])
        else:
            # cp.async can only await all but the latest few copies. Near the end fewer are made.
            copies = [_copies(buffer.shape[1:]) for buffer in self._scratch.streamed]
            later = sum(copies[stream + 1 :] + copies * (self._stages - 1))
            later += sum(copies[: self._released])
            furthest = step + self._stages - (0 if self._released else 1)
            lax.cond(
                furthest < self._work.steps,
                lambda: plgpu.wait_gmem_to_smem(later),
                lambda: plgpu.wait_gmem_to_smem(0),
            )
        return self._scratch.streamed[stream].at[stage]

    def release(self, stream: int, step: Index) -> None:
        assert stream == self._released, "`wait` counts on the order"
        self._released = (stream + 1) % len(self._scratch.streamed)
        if self._scratch.full is not None:
            plgpu.commit_smem()  # Ordinary reads are not otherwise ordered before TMA's write.
        self._fetch(stream, step + self._stages)

    def read(self, stream: int, step: Index) -> Array:
        ref = self.wait(stream, step)
        strips = [plgpu.load(ref.at[i], layout=registers.TILE) for i in range(ref.shape[0])]
        self.release(stream, step)
        return lax.concatenate(strips, 1)

    def _fetch(self, stream: int, step: Index) -> None:
        @pl.when(step < self._work.steps)
        def _() -> None:
            _, stage = divide(step, self._stages)
            full = self._scratch.full and self._scratch.full[stream].at[stage]
            _copy(self._work.streamed(step)[stream], self._scratch.streamed[stream].at[stage], full)

    def products(self, *pairs: tuple[Ref, Ref]) -> Sequence[Array]:
        def product(a: Ref, b: Ref) -> Array:
            total = registers.filled((a.shape[1], b.shape[1]), 0)
            for strip in range(a.shape[0]):
                left = plgpu.load(a.at[strip], layout=plgpu.Layout.MMA_LHS(a.dtype))
                total = plgpu.mma(total, left, _right_operand(b.at[strip].transpose((1, 0))))
            return total

        return [product(a, b) for a, b in pairs]

    def accumulate(self, totals: Sequence[Array], *pairs: tuple[Array, Ref]) -> Sequence[Array]:
        def add_product(total: Array, a: Array, b: Ref) -> Array:
            left, (strips, _, width) = _left_operand(a.astype(b.dtype)), b.shape
            parts = [
                plgpu.mma(total[:, i * width : (i + 1) * width], left, _right_operand(b.at[i]))
                for i in range(strips)
            ]
            return lax.concatenate(parts, 1)

        return [add_product(total, *pair) for total, pair in zip(totals, pairs, strict=True)]

    def store(self, ref: Ref, value: Array, spare: Ref) -> None:
        registers.store(ref, value)

    def keep_rows(self, tile: Ref, keep: Array) -> None:
        """Zeroes the other rows of a streamed tile."""
        for strip in range(tile.shape[0]):
            rows = plgpu.load(tile.at[strip], layout=registers.TILE)
            tile[strip] = jnp.where(registers.spread(keep, rows.shape), rows, 0)


def _copies(shape: tuple[int, ...]) -> int:
    """Returns how many copies fill a buffer: one for each strip, if it has any."""
    return shape[0] if len(shape) == 3 else 1


def _copy(source: Ref, buffer: Ref, barrier: Ref | None) -> None:
    # Nothing is read out of bounds. TMA keeps its default all the same, its most travelled path.
    mode = plgpu.OOBFillMode.PROMISE_IN_BOUNDS if barrier is None else None
    if len(buffer.shape) == 2:
        plgpu.copy_gmem_to_smem(source, buffer, barrier, oob_mode=mode)
        return
    strips, _, width = buffer.shape
    for i in range(strips):
        part = source.at[:, pl.ds(i * width, width)]
        plgpu.copy_gmem_to_smem(part, buffer.at[i], barrier, oob_mode=mode)


def _fill(source: Ref, buffer: Ref) -> None:
    """Brings in a few rows through registers, since a copy would need them padded to a tile."""
    strips, rows, width = buffer.shape
    for i in range(strips):
        buffer[i] = registers.load_rows(source, i * width, (rows, width)).astype(buffer.dtype)


def _right_operand(ref: Ref) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.MMA_RHS(ref.dtype))


def _left_operand(tile: Array) -> Array:
    """Relabels a result as `mma`'s left operand, a cast that Mosaic does not offer.

    Each thread already holds the right elements, in the right order.
    """
    layout = plgpu.Layout.MMA_LHS(tile.dtype)

    def relabel_layout(_: Any, old: Any) -> Any:
        new = layout.to_mgpu()
        same = old.registers.reshape(new.registers_shape(old.shape))
        return mgpu.FragmentedArray(_registers=same, _layout=new, _is_signed=None)

    result = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout)
    return plgpu.inline_mgpu(arg_types=(registers.TILE,), return_type=result)(relabel_layout)(tile)
