"""The engine of compute capability 9.x: a producer warpgroup feeds `wgmma` consumers by TMA.

Each streamed buffer has two barriers. TMA completes `full`; every consumer arrives at `empty`.
Both sides pass through every phase of both, so neither can get a whole phase ahead.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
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
from pallas_kernels.gpus import Capability
from pallas_kernels.launch import WARPGROUP_AXIS

# Three warpgroups start with 168 registers a thread. What the producer gives up must cover what
# the two consumers take, or they would wait for ever.
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 24, 240


class _Scratch(NamedTuple):
    resident: list[Ref]  # [consumers, ...] each
    loaded: Ref
    streamed: list[Ref]  # [stages, ...] each
    full: list[Ref]
    empty: list[Ref]
    turns: Ref


class Hopper(Engine):
    def __init__(self, consumer: Array, tiles: Tiles, scratch: _Scratch) -> None:
        self._consumer, self._tiles, self._scratch = consumer, tiles, scratch
        self.first_row = consumer * tiles.rows

    @staticmethod
    def scratch(
        tiles: Tiles, resident: Sequence[Any], streamed: Sequence[Any], capability: Capability
    ) -> _Scratch:
        def buffers(count: int, tile: Any) -> Any:
            width = swizzle_width(tile)
            transforms = () if width is None else swizzled(width, tile.dtype, tiled=True)
            return plgpu.SMEM((count, *tile.shape), tile.dtype, transforms=transforms)

        staged = functools.partial(plgpu.Barrier, num_barriers=tiles.stages)
        return _Scratch(
            resident=[buffers(tiles.consumers, tile) for tile in resident],
            loaded=plgpu.Barrier(num_arrivals=len(resident), num_barriers=tiles.consumers),
            streamed=[buffers(tiles.stages, tile) for tile in streamed],
            full=[staged() for _ in streamed],
            empty=[staged(num_arrivals=tiles.consumers) for _ in streamed],
            turns=plgpu.Barrier(num_barriers=tiles.consumers),
        )

    @staticmethod
    def warpgroups(tiles: Tiles) -> int:
        return tiles.consumers + 1

    @classmethod
    def run(cls, work: Work, tiles: Tiles, scratch: _Scratch) -> None:
        warpgroup = lax.axis_index(WARPGROUP_AXIS)

        def consume() -> None:
            if tiles.consumers > 1:
                plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            engine, loaded = cls(warpgroup, tiles, scratch), scratch.loaded.at[warpgroup]
            sources = work.resident(engine.first_row)
            for source, buffer in zip(sources, engine.resident(), strict=True):
                plgpu.copy_gmem_to_smem(source, buffer, loaded)
            plgpu.barrier_wait(loaded)
            work.compute(engine)
            # Shared memory must outlive the stores that read it.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        def produce() -> None:
            if tiles.consumers > 1:
                plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")

            @pl.loop(0, work.steps)
            def _(step: Array) -> None:
                _, stage = divide(step, tiles.stages)
                streams = zip(
                    work.streamed(step), scratch.streamed, scratch.full, scratch.empty, strict=True
                )
                for source, buffer, full, empty in streams:
                    pl.when(step >= tiles.stages)(
                        functools.partial(plgpu.barrier_wait, empty.at[stage])
                    )
                    plgpu.copy_gmem_to_smem(source, buffer.at[stage], full.at[stage])

            # Nothing needs the last phases, but jax 0.11's interpreter wants each one awaited.
            @pl.loop(jnp.maximum(work.steps - tiles.stages, 0), work.steps)
            def _(step: Array) -> None:
                for empty in scratch.empty:
                    plgpu.barrier_wait(empty.at[divide(step, tiles.stages)[1]])

        lax.cond(warpgroup < tiles.consumers, consume, produce)

    def resident(self) -> Sequence[Ref]:
        # Hides that the address is the same in every step. The compiler would otherwise keep a
        # descriptor for every 16 columns in registers, and spill.
        consumer = lax.optimization_barrier(self._consumer)
        return [buffer.at[consumer] for buffer in self._scratch.resident]

    def wait(self, stream: int, step: Index) -> Ref:
        _, stage = divide(step, self._tiles.stages)
        plgpu.barrier_wait(self._scratch.full[stream].at[stage])
        return self.tile(stream, step)

    def tile(self, stream: int, step: Index) -> Ref:
        """Returns a streamed tile that has been awaited already."""
        return self._scratch.streamed[stream].at[divide(step, self._tiles.stages)[1]]

    def release(self, stream: int, step: Index) -> None:
        if swizzle_width(self._scratch.streamed[stream]) is None:
            plgpu.commit_smem()  # Ordinary reads are not otherwise ordered before TMA's write.
        _, stage = divide(step, self._tiles.stages)
        plgpu.barrier_arrive(self._scratch.empty[stream].at[stage])

    def read(self, stream: int, step: Index) -> Array:
        own = self.wait(stream, step).at[pl.ds(self.first_row, self._tiles.rows)]
        tile = plgpu.load(own, layout=registers.TILE)
        plgpu.commit_smem()
        self.release(stream, step)
        return tile

    def products(self, *pairs: tuple[Ref, Ref]) -> Sequence[Array]:
        def multiply(*totals: Ref) -> list[Array]:
            for total, (a, b) in zip(totals, pairs, strict=True):
                plgpu.wgmma(total, a, b.transpose((1, 0)))
            return [total[...] for total in totals]

        shapes = [(a.shape[0], b.shape[0]) for a, b in pairs]
        return pl.run_scoped(multiply, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))

    def accumulate(self, totals: Sequence[Array], *pairs: tuple[Array, Ref]) -> Sequence[Array]:
        narrow = [a.astype(b.dtype) for a, b in pairs]

        def multiply(totals: Sequence[Ref]) -> None:
            for total, a, (_, b) in zip(totals, narrow, pairs, strict=True):
                plgpu.wgmma(total, a, b)

        return pl.run_state(multiply)([plgpu.ACC.init(total) for total in totals])

    def store(self, ref: Ref, value: Array, spare: Ref) -> None:
        if (ref.shape, ref.dtype) != (spare.shape, spare.dtype):
            registers.store(ref, value)
            return
        spare[...] = value.astype(ref.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(spare, ref)

    # Two consumers take turns to issue their products, so that the tensor core works for one
    # while the other takes exponentials. Each must take as many turns as the other.

    def start_turns(self) -> None:
        if self._tiles.consumers > 1:
            pl.when(self._consumer == 1)(self.end_turn)

    def stop_turns(self) -> None:
        if self._tiles.consumers > 1:
            pl.when(self._consumer == 0)(self.await_turn)

    def await_turn(self) -> None:
        if self._tiles.consumers > 1:
            plgpu.barrier_wait(self._scratch.turns.at[self._consumer])

    def end_turn(self) -> None:
        if self._tiles.consumers > 1:
            plgpu.barrier_arrive(self._scratch.turns.at[1 - self._consumer])
