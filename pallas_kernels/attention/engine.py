"""What an attention kernel asks of the code that moves and multiplies its tiles.

Every kernel has one shape: a block keeps some *resident* tiles, and *streams* others past them,
one of each in a step.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import registers
from pallas_kernels.attention.tiles import Tiles
from pallas_kernels.gpus import Capability
from pallas_kernels.launch import launch

Ref: TypeAlias = Any
Index: TypeAlias = Array | int


class Work(NamedTuple):
    """One block's work.

    Attributes:
        resident: the parts of global memory to keep, given a warpgroup's first row in the block.
        streamed: those to stream, given the step.
        steps: how many steps there are.
        compute: what each consumer does. It awaits and releases every streamed tile of every step.
    """

    resident: Callable[[Index], Sequence[Ref]]
    streamed: Callable[[Index], Sequence[Ref]]
    steps: Array
    compute: Callable[[Any], None]


class Engine(abc.ABC):
    """One consumer warpgroup's view of a block."""

    first_row: Index  # of this warpgroup, within the block

    @staticmethod
    @abc.abstractmethod
    def scratch(
        tiles: Tiles, resident: Sequence[Any], streamed: Sequence[Any], capability: Capability
    ) -> Any:
        """Returns the shared memory and barriers for tiles of the given shapes and types."""

    @staticmethod
    @abc.abstractmethod
    def warpgroups(tiles: Tiles) -> int:
        """Returns how many warpgroups a block has."""

    @classmethod
    @abc.abstractmethod
    def run(cls, work: Work, tiles: Tiles, scratch: Any) -> None:
        """Does one block's work."""

    @abc.abstractmethod
    def resident(self) -> Sequence[Ref]:
        """Returns this warpgroup's resident tiles. Call it where they are used."""

    @abc.abstractmethod
    def wait(self, stream: int, step: Index) -> Ref:
        """Returns a streamed tile, once it has arrived."""

    @abc.abstractmethod
    def release(self, stream: int, step: Index) -> None:
        """Lets a tile be overwritten. Within a step, streams are released in order."""

    @abc.abstractmethod
    def read(self, stream: int, step: Index) -> Array:
        """Awaits a streamed tile of the block's rows, returns this warpgroup's, and releases it."""

    @abc.abstractmethod
    def products(self, *pairs: tuple[Ref, Ref]) -> Sequence[Array]:
        """Returns `a @ b.T` for each resident tile `a` and streamed tile `b`."""

    @abc.abstractmethod
    def accumulate(self, totals: Sequence[Array], *pairs: tuple[Array, Ref]) -> Sequence[Array]:
        """Returns `total + a @ b` for each float32 tile `a` and streamed tile `b`."""

    @abc.abstractmethod
    def store(self, ref: Ref, value: Array, spare: Ref) -> None:
        """Writes a result to global memory. It may overwrite the resident tile `spare`."""

    def store_own(
        self, ref: Ref, value: Array, first: Index, length: int, spare: Ref | None = None
    ) -> None:
        """Writes a result, but for the rows of a block that slid back which another has too.

        The block starts at the row `first` of `length`.
        """
        rows = value.shape[0]

        def whole() -> None:
            return registers.store(ref, value) if spare is None else self.store(ref, value, spare)

        if length % rows == 0:
            return whole()
        tail = functools.partial(registers.store_tail, ref, value, length % rows)
        return lax.cond(divide(first, rows)[1] == 0, whole, tail)


def launch_blocks(
    engine: type[Engine],
    describe: Callable[..., Work],
    operands: Any,
    *,
    name: str,
    out_type: Sequence[Any],
    grid: tuple[int, ...],
    tiles: Tiles,
    resident: Sequence[jax.ShapeDtypeStruct],
    streamed: Sequence[jax.ShapeDtypeStruct],
    capability: Capability,
    interpret: bool,
    abreast: int = 1,
    exact_math: bool = False,
) -> Sequence[Array]:
    """Runs `describe(position in the grid, operands' references, *outputs')` in every block.

    `block_position` describes `abreast`.
    """
    arrays, operand_tree = jax.tree.flatten(operands)
    scratch, scratch_tree = jax.tree.flatten(engine.scratch(tiles, resident, streamed, capability))

    def body(*refs: Ref) -> None:
        inputs, outputs = refs[: len(arrays)], refs[len(arrays) : -len(scratch)]
        position = block_position(lax.axis_index("block"), grid, abreast)
        work = describe(position, jax.tree.unflatten(operand_tree, inputs), *outputs)
        engine.run(work, tiles, jax.tree.unflatten(scratch_tree, refs[-len(scratch) :]))

    # With 64-bit types on, every Python number in the kernel would become one.
    with jax.enable_x64(False):
        return launch(
            body,
            name=name,
            out_type=tuple(out_type),
            # Only a grid's last axis is long enough for every batch.
            grid={"block": math.prod(grid)},
            scratch_types=scratch,
            warpgroups=engine.warpgroups(tiles),
            interpret=interpret,
            # exp2, log2 and rsqrt become one instruction each, good to 2^-22.
            approx_math=not exact_math,
            # No reduction crosses warps, and these 2 KiB decide whether a second block fits.
            reduction_scratch_bytes=0,
            # Every layout is spelt out, so there is nothing to infer.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        )(*arrays)


def swizzled(width: int, dtype: Any, tiled: bool) -> tuple[Any, ...]:
    """Returns the transforms that spread rows of `width` numbers over all memory banks."""
    api: Any = plgpu  # mypy takes both transforms for abstract.
    tiling = [api.TilingTransform((8, width))] if tiled else []
    row_bytes = width * jnp.dtype(dtype).itemsize
    # A swizzle permutes the chunks of 16 bytes in a row, so a row of one chunk has none.
    return (*tiling, api.SwizzleTransform(row_bytes)) if row_bytes > 16 else ()


def swizzle_width(tile: Any) -> int | None:
    """Returns how many of a tile's columns are swizzled together. Packed statistics are not."""
    if not jnp.issubdtype(tile.dtype, jnp.floating):
        return None
    return math.gcd(tile.shape[-1], 128 // jnp.dtype(tile.dtype).itemsize)


def divide(number: Index, divisor: int) -> tuple[Any, Any]:
    """`divmod` of a number that is not negative, which needs no correction for signs."""
    if divisor == 1 or isinstance(number, int):
        return (number, 0) if divisor == 1 else divmod(number, divisor)
    return lax.div(number, jnp.int32(divisor)), lax.rem(number, jnp.int32(divisor))


def block_position(number: Index, grid: tuple[int, ...], abreast: int) -> tuple[Index, ...]:
    """Returns where the block lies that starts as the `number`th.

    The blocks of `abreast` heads, which must divide their number, go along the last axis together.
    """
    *heads, tiles = grid
    section, tile, member = _unravel(number, (math.prod(heads) // abreast, tiles, abreast))
    return *_unravel(section * abreast + member, tuple(heads)), tile


def _unravel(number: Index, shape: tuple[int, ...]) -> tuple[Index, ...]:
    position = []
    for size in reversed(shape):
        number, index = divide(number, size)
        position.append(index)
    return tuple(reversed(position))
