"""How a block gets its tile of each bias: a whole matrix is streamed ahead, as the keys are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.attention import registers
from pallas_kernels.attention.engine import Engine, Index, Ref
from pallas_kernels.attention.registers import COLUMNS, ROWS, spread
from pallas_kernels.attention.tiles import Tiles

# A bias with no more rows than this is read a row at a time rather than padded to a whole tile.
FEW_ROWS = 8


class Streams(NamedTuple):
    """The numbers of the biases that are streamed. They take consecutive streams from `first`."""

    chosen: tuple[int, ...]
    first: int
    tiles: Tiles

    @classmethod
    def choose(cls, biases: Sequence[Array], first: int, tiles: Tiles, room: int) -> "Streams":
        """Takes the matrices that fit `room` bytes. A vector is too small to be worth it."""
        chosen = []
        for i, bias in enumerate(biases):
            size = tiles.stages * tiles.block_rows * tiles.columns * bias.dtype.itemsize
            if bias.shape[-2] > FEW_ROWS and bias.shape[-1] > 1 and size <= room:
                chosen.append(i)
                room -= size
        return cls(tuple(chosen), first, tiles)

    @property
    def next_stream(self) -> int:
        return self.first + len(self.chosen)

    def types(self, biases: Sequence[Array]) -> list[Any]:
        shape = (self.tiles.block_rows, self.tiles.columns)
        return [jax.ShapeDtypeStruct(shape, biases[i].dtype) for i in self.chosen]

    def sources(self, matrices: Sequence[Ref], row: Index, column: Index) -> list[Ref]:
        """Returns what to stream, for the block's corner."""
        rows, columns = pl.ds(row, self.tiles.block_rows), pl.ds(column, self.tiles.columns)
        return [matrices[i].at[rows, columns] for i in self.chosen]

    def read(
        self, engine: Engine, step: Index, matrices: Sequence[Ref], row: Index, column: Index
    ) -> list[Array]:
        """Returns a warpgroup's tile of every bias, as float32, for the block's corner."""

        def tile(i: int) -> Array:
            if i in self.chosen:
                return engine.read(self.first + self.chosen.index(i), step)
            shape = (self.tiles.rows, self.tiles.columns)
            return _load(matrices[i], row + engine.first_row, column, shape)

        return [tile(i).astype(jnp.float32) for i in range(len(matrices))]


def _load(ref: Ref, row: Index, column: Index, shape: tuple[int, ...]) -> Array:
    """Reads a tile from a matrix in global memory, which may have size 1 on either axis."""
    rows, columns = pl.ds(row, shape[ROWS]), pl.ds(column, shape[COLUMNS])
    if ref.shape[ROWS] <= FEW_ROWS:
        return registers.load_rows(ref, column, shape)
    if ref.shape[COLUMNS] == 1:
        return spread(registers.load(ref.at[rows, 0]).astype(jnp.float32), shape)
    return registers.load(ref.at[rows, columns])
