"""The operands of a call: how they are padded to whole tiles, and how a block finds its part."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.attention.band import Band
from pallas_kernels.attention.biases import Streams
from pallas_kernels.attention.engine import Engine, Index, Ref, divide
from pallas_kernels.attention.functions import Closures, Functions, Pairs
from pallas_kernels.attention.hopper import Hopper
from pallas_kernels.attention.mma import Mma
from pallas_kernels.attention.softmax import Scoring
from pallas_kernels.attention.tiles import (
    Pass,
    Tiles,
    choose_tiles,
    head_multiple,
    spare_memory,
    uses_wgmma,
)
from pallas_kernels.gpus import Capability, limits


class Operands(NamedTuple):
    """All share their batch axes. The query has them in full; the others may have size 1 there."""

    query: Array  # [..., T, N, H], or [..., N, T, H]; key and value likewise
    key: Array
    value: Array
    start: Array  # int32 [..., T]
    end: Array
    biases: tuple[Array, ...]  # [..., N, T, S], any axis 1. A mask is a bias of 0 and -inf.
    sinks: Array | None  # [..., N]
    traced_scale: Array | None  # float32 [..., 1]
    dropout_seeds: Array | None = None  # uint32 [..., N, 2]
    closures: Closures | None = None
    blocks: Array | None = None  # [..., N, query blocks, key blocks], as in `jaxops.BlockMask`


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _MergedHeads:
    """`[..., T, N, H]`, held as `[..., T, N * H]`: `cp.async` can tile only the last two axes."""

    data: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})


class Call(NamedTuple):
    """What is static about a call."""

    scoring: Scoring
    heads_first: bool
    output_dtype: Any
    padded: bool  # whether there may be a query that sees nothing, or a key that nothing sees
    capability: Capability
    interpret: bool
    tiles: Tiles | None  # in place of the usual ones, for a benchmark's sweep
    multiprocessors: int
    band: Band | None  # the ranges, if they are known when tracing
    reach: int | None  # the most keys in one range, if a window bounds that
    sloped: bool  # whether blocks may differ in their number of steps
    dropout_rate: float
    slides: bool  # whether a last tile slides back to end at the edge, in place of padding
    functions: Functions | None = None
    shifted: bool = False  # whether the last bias comes after the score function

    @property
    def exact_math(self) -> bool:
        return self.functions is not None and self.functions.need_exact_math

    @property
    def time_axis(self) -> int:
        return -2 if self.heads_first else -3

    @property
    def head_axis(self) -> int:
        return -3 if self.heads_first else -2

    def engine(self, kind: Pass) -> type[Engine]:
        return Hopper if self._uses_wgmma(kind) else Mma

    def _uses_wgmma(self, kind: Pass) -> bool:
        return uses_wgmma(kind, self.capability) and not self.slides

    def length_in_tiles(self, x: Array, tile: int) -> int:
        """Returns the length to pad a query or key to."""
        return x.shape[self.time_axis] if self.slides else round_up(x.shape[self.time_axis], tile)

    def stream_biases(
        self, kind: Pass, operands: Operands, tiles: Tiles, first_stream: int
    ) -> Streams:
        """Chooses among the biases of padded operands."""
        sizes = operands.key.shape[-1], operands.value.shape[-1]
        room = spare_memory(tiles, kind, self.capability, *sizes)
        return Streams.choose(operands.biases, first_stream, tiles, room)

    def choose_tiles(self, kind: Pass, operands: Operands) -> Tiles:
        if self.tiles is not None:
            return self.tiles
        multiple = head_multiple(self._uses_wgmma(kind))
        key_size, value_size = (round_up(x.shape[-1], multiple) for x in operands[1:3])
        scoring = self.scoring
        adjusted = scoring.adjusted or scoring.soft_cap is not None or self.dropout_rate > 0
        tiles = choose_tiles(
            kind, self.capability, key_size, value_size, adjusted, self._uses_wgmma(kind)
        )
        queries, keys = (x.shape[self.time_axis] for x in operands[:2])
        return tiles.cut_to(keys, queries) if kind == "dkv" else tiles.cut_to(queries, keys)

    @property
    def dropout_gain(self) -> float:
        return 1 / (1 - self.dropout_rate)

    def abreast(self, grid: tuple[int, ...], *streamed: Array) -> int:
        """Returns how many heads start their longest blocks before any starts a short one.

        With more the last blocks to start are shorter, but what they stream must stay in cache.
        """
        heads = math.prod(grid[:-1])
        total = sum(x.size * x.dtype.itemsize for x in streamed)
        fitting = heads * (limits(self.capability).cache * 2 // 3) // total if self.sloped else 1
        return next(n for n in range(max(min(fitting, heads), 1), 0, -1) if heads % n == 0)

    def pad_vectors(self, kind: Pass, x: Array, length: int) -> Array:
        """Pads a query, key or value to a length, and to a head size that the engine takes."""
        size = round_up(x.shape[-1], head_multiple(self._uses_wgmma(kind)))
        return pad_to(pad_to(x, self.time_axis, length), -1, size)

    def crop(self, x: Array, length: int, size: int) -> Array:
        """Undoes `pad_vectors`."""
        return x[..., :length, :size] if self.heads_first else x[..., :length, :, :size]

    def time_last(self, x: Array) -> Array:
        """Turns one number for each of the caller's vectors into `[..., N, T]`, or back."""
        return x if self.heads_first else x.swapaxes(-1, -2)

    def for_copying(self, x: Array) -> Any:
        """Views a query, key or value, without moving it, in a way that every engine can copy."""
        return x if self.heads_first else _MergedHeads(x.reshape(*x.shape[:-2], -1), x.shape)

    def inputs(self, operands: Operands) -> Operands:
        """Applies `for_copying` to the query, key and value, and drops ranges that are known."""
        if self.band is not None:
            operands = operands._replace(start=None, end=None)  # type: ignore[arg-type]
        query, key, value = map(self.for_copying, operands[:3])
        return operands._replace(query=query, key=key, value=value, blocks=None)

    def vectors(self, ref: Ref, batch: Sequence[Index], head: Index, first: Index, n: int) -> Ref:
        """Returns `n` consecutive vectors of one head."""
        if self.heads_first:
            return part(ref, *batch, head).at[pl.ds(first, n)]
        if isinstance(ref, _MergedHeads):
            size = ref.shape[-1]
            return part(ref.data, *batch).at[pl.ds(first, n), pl.ds(head * size, size)]
        return part(ref, *batch).at[pl.ds(first, n), head]


def part(ref: Ref, *index: Index) -> Ref:
    """Indexes leading axes, of which those of size 1 are broadcast."""
    return ref.at[(*(0 if n == 1 else i for i, n in zip(index, ref.shape, strict=False)), ...)]


def pairs_at(
    refs: Operands, call: Call, batch: Sequence[Index], head: Index, *place: Any
) -> Pairs | None:
    """Returns a tile's pairs if the call has functions. `place` is the rest of their fields."""
    if call.functions is None or refs.closures is None:
        return None
    indices, *arrays = refs.closures
    own = ([part(ref, *batch) for ref in group] for group in arrays)
    return Pairs(call.functions, Closures([part(x, *batch, head) for x in indices], *own), *place)


def adjusted_logits(
    call: Call,
    products: Array,
    biases: Sequence[Array],
    scale: Array | None,
    pairs: Pairs | None,
    partial: Array | None,
    with_slope: bool,
) -> tuple[Array, Array | None]:
    """Returns `Scoring.logits` with the call's score and mask functions applied."""
    if pairs is None:
        return call.scoring.logits(products, biases, scale)
    count = len(biases) - call.shifted
    logits, slope = call.scoring.logits(products, [*biases[:count], *pairs.biases()], scale)
    logits, slope = pairs.scored(logits, slope, with_slope)
    return pairs.masked(logits + biases[-1] if call.shifted else logits, partial), slope


def read_scale(refs: Operands, batch: Sequence[Index]) -> Array | None:
    """Returns a sequence's traced scale, if the call has one."""
    return None if refs.traced_scale is None else part(refs.traced_scale, *batch)[0]


def head_of(head: Index, heads: int, fewer: int) -> Index:
    """Returns which of `fewer` heads a query head shares."""
    return divide(head, heads // fewer)[0]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def tile_start(tile: Index, size: int, length: int) -> Any:
    """Returns a tile's first element. A last tile that would overhang slides back."""
    return tile * size if length % size == 0 else jnp.minimum(tile * size, length - size)


def by_tile(x: Array, size: int) -> Array:
    """Lays out the last axis as a kernel meets it: with the last tile slid back."""
    x = pad_to(x, -1, size)
    whole = x.shape[-1] // size * size
    return x if whole == x.shape[-1] else jnp.concatenate([x[..., :whole], x[..., -size:]], -1)


def pad_to(x: Array, axis: int, size: int, **how: Any) -> Array:
    if x.shape[axis] >= size:
        return x
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths, **how)


def pad_bias(bias: Array, rows: int, columns: int) -> Array:
    """Pads the last two axes, except where they are broadcast."""
    for axis, size in ((-2, rows), (-1, columns)):
        bias = bias if bias.shape[axis] == 1 else pad_to(bias, axis, size)
    return bias
