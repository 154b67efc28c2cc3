"""The engine for a paged cache: `mma`, on tiles whose rows are gathered from anywhere.

It copies by `cp.async` on every GPU, since TMA moves only whole boxes. A tile of 8-bit numbers
arrives as it is stored, and is widened in shared memory.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import indexed, registers
from pallas_kernels.attention.engine import Index, Ref, Work, divide, swizzled
from pallas_kernels.attention.mma import Mma
from pallas_kernels.attention.tiles import Tiles
from pallas_kernels.gpus import Capability

_WIDEST_STRIP = 64


class Rows(NamedTuple):
    """The parts of global memory that this engine's `Work` names: `source[numbers]`, 0 for -1."""

    source: Ref
    numbers: Array


class _Scratch(NamedTuple):
    resident: list[Ref]
    streamed: list[Ref]  # [stages, ...] each
    widened: dict[tuple[int, ...], Ref]  # by shape


class Gathering(Mma):
    def __init__(self, work: Work, tiles: Tiles, scratch: Any) -> None:
        super().__init__(work, tiles, scratch)
        self._widened = scratch.widened

    @staticmethod
    def scratch(
        tiles: Tiles, resident: Sequence[Any], streamed: Sequence[Any], capability: Capability
    ) -> Any:
        def in_strips(tile: Any) -> tuple[int, ...]:
            rows, size = tile.shape
            width = math.gcd(size, _WIDEST_STRIP)
            return size // width, rows, width

        def buffer(shape: tuple[int, ...], dtype: Any) -> Any:
            return plgpu.SMEM(shape, dtype, transforms=swizzled(shape[-1], dtype, tiled=True))

        narrow = {in_strips(x) for x in streamed if x.dtype.itemsize == 1}
        return _Scratch(
            [buffer(in_strips(x), x.dtype) for x in resident],
            [buffer((tiles.stages, *in_strips(x)), x.dtype) for x in streamed],
            {shape: buffer(shape, resident[0].dtype) for shape in narrow},
        )

    @classmethod
    def run(cls, work: Work, tiles: Tiles, scratch: Any) -> None:
        engine = cls(work, tiles, scratch)
        for (source, numbers), buffer in zip(work.resident(0), scratch.resident, strict=True):
            indexed.start_copy(source, numbers, buffer)
        for step in range(tiles.stages):
            for stream in range(len(scratch.streamed)):
                engine._fetch(stream, step)
        work.compute(engine)
        indexed.await_copies(but=0)

    def wait(self, stream: int, step: Index) -> Ref:
        """A widened tile lasts only until the next `wait`."""
        indexed.await_copies(but=self._stages * len(self._scratch.streamed) - 1)
        tile = self._scratch.streamed[stream].at[divide(step, self._stages)[1]]
        if jnp.dtype(tile.dtype).itemsize > 1:
            return tile
        wide = self._widened[tile.shape]
        for strip in range(tile.shape[0]):
            stored = plgpu.load(tile.at[strip], layout=registers.TILE, optimized=False)
            # Not every GPU converts directly.
            wide[strip] = stored.astype(jnp.float32).astype(wide.dtype)
        return wide

    def release(self, stream: int, step: Index) -> None:
        self._fetch(stream, step + self._stages)

    def _fetch(self, stream: int, step: Index) -> None:
        """Past the last step it copies zeros, so that as many copies follow each `wait`."""
        source, numbers = self._work.streamed(step)[stream]
        buffer = self._scratch.streamed[stream].at[divide(step, self._stages)[1]]
        indexed.start_copy(source, jnp.where(step < self._work.steps, numbers, -1), buffer)
