"""Finds the blocks of queries and keys that a mask function masks out."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core import sharding
from jaxops.core.arguments import static_int
from jaxops.core.tracing import compiled
from jaxops.numerics import mods
from jaxops.numerics.mods import Mod
from jaxops.numerics.pairs import Pairs
from jaxops.ops.attention.functions import MaskFunction, read_mask_mod

BLOCK_SIZE = 128
# Bounds memory in case XLA materializes the mask that one step evaluates.
_PAIRS_IN_A_STEP = 2**22
# Larger blocks are evaluated in square pieces of this size, so that a piece fits in one step.
_LONGEST_PIECE = 2**11
# Positions are int32, and a position plus the block size must fit too.
_LARGEST = 2**30


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["blocks", "_arrays"],
    meta_fields=["shape", "block_size", "_mod"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class BlockMask:
    """A pytree of a mask function and its precomputed blocks. See `create_block_mask`.

    Attributes:
        blocks: int8 `[B, N, query blocks, key blocks]`: 0 for a fully masked block, 1 for a
            partially masked one, and 2 for an unmasked one. B or N is 1 if the mask does not depend
            on that axis.
        shape: the numbers of sequences, heads, queries and keys that it was created for.
        block_size: the number of queries, and of keys, in a block.
    """

    blocks: Array
    shape: tuple[int | None, int | None, int, int]
    block_size: int
    _mod: Mod = dataclasses.field(repr=False)
    _arrays: tuple[Array, ...] = dataclasses.field(repr=False)

    def mask_mod(self, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Array:
        """Evaluates the mask function on scalars."""
        return self._mod(self._arrays, *(jnp.asarray(i, jnp.int32) for i in (b, h, q_idx, kv_idx)))


def create_block_mask(
    mask_mod: MaskFunction,
    batch: int | None,
    heads: int | None,
    queries: int,
    keys: int,
    *,
    block_size: int = BLOCK_SIZE,
) -> BlockMask:
    """Precomputes which blocks `mask_mod` masks out, so that layers can share the result.

    Arrays that the function closes over become part of the result. The full mask is never
    materialized.

    Args:
        mask_mod: as in `flex_attention`.
        batch: the number of sequences, or None for any.
        heads: the number of query heads, or None for any. If `batch` or `heads` is None and the
            function reads that index, the blocks are recomputed in each call.
        queries: the number of queries.
        keys: the number of keys.
        block_size: the number of queries, and of keys, in a block.

    Example:
        >>> causal = lambda b, h, q_idx, kv_idx: q_idx >= kv_idx
        >>> jaxops.create_block_mask(causal, None, None, 256, 256).blocks.tolist()
        [[[[1, 0], [2, 1]]]]
    """
    mod, arrays = read_mask_mod(mask_mod)
    shape = (
        None if batch is None else _read_size(batch, "batch"),
        None if heads is None else _read_size(heads, "heads"),
        _read_size(queries, "queries"),
        _read_size(keys, "keys"),
    )
    size = _read_size(block_size, "block_size", least=1)
    count = math.prod(n or 1 for n, read in zip(shape[:2], mod.reads, strict=False) if read)
    if (count := count * math.prod(-(-n // size) for n in shape[2:])) >= 2**31:
        raise ValueError(
            f"block_size must leave fewer than 2**31 blocks, got {size}, which leaves {count} for "
            f"(batch, heads, queries, keys) = {shape}; take larger blocks, or check those sizes"
        )
    return BlockMask(_create(arrays, mod=mod, shape=shape, size=size), shape, size, mod, arrays)


def _read_size(size: Any, name: str, least: int = 0) -> int:
    if (size := static_int(size, name)) < least:
        raise ValueError(f"{name} must be at least {least}, got {size}")
    if size > _LARGEST:
        raise ValueError(f"{name} must be at most 2**30, got {size}; positions are int32")
    return size


@compiled
def _create(arrays: Sequence[Array], *, mod: Mod, shape: tuple[Any, ...], size: int) -> Array:
    mod, arrays = mods.hoisted(mod, lax.stop_gradient(arrays))
    indices = number_rows((shape[0] or 1,), shape[1] or 1, 0)
    return find_blocks(mod, [x[None] for x in arrays], indices, shape[2], shape[3], size)


def number_rows(batch: tuple[int, ...], heads: int, offset: Any) -> tuple[Array, Array, Array]:
    """Returns the `indices` argument of `Pairs.of`. Several batch axes are flattened into one."""
    offset = jnp.asarray(offset, jnp.int32)[..., None]
    return (
        jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(*batch, 1),
        jnp.expand_dims(jnp.arange(heads, dtype=jnp.int32), range(len(batch))),
        jnp.expand_dims(offset, range(len(batch) + 1 - offset.ndim)),
    )


def find_blocks(
    mod: Mod, arrays: Sequence[Array], indices: Sequence[Array], queries: int, keys: int, size: int
) -> Array:
    """Returns what `BlockMask.blocks` describes, with the batch axes of `indices`."""
    if queries == 0 or keys == 0:
        return jnp.zeros((*[1] * indices[0].ndim, -(-queries // size), -(-keys // size)), jnp.int8)
    sides = _Side(queries, size), _Side(keys, size)

    def blocks(*operands: Array) -> tuple[Array]:
        states = _piece_states(mod, operands[3:], operands[:3], *sides)
        split = [n for side in sides for n in (side.blocks, side.pieces_in_a_block)]
        states = states.reshape(*states.shape[:-2], *split)
        return (_state(states.max((-3, -1)) > 0, states.min((-3, -1)) == 2),)

    operands = (*indices, *arrays)
    whole = tuple((None,) * x.ndim for x in operands), ((None,) * (indices[0].ndim + 2),)
    return sharding.with_inferred_shardings(blocks, sharding.Signature(*whole), operands)[0]


class _Side:
    """The queries or the keys, cut into blocks, and each block into pieces of one length."""

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, min(size, count)
        self.blocks = -(-count // size)
        self.pieces_in_a_block = -(-self.size // _LONGEST_PIECE)
        self.pieces = self.blocks * self.pieces_in_a_block
        self.length = -(-self.size // self.pieces_in_a_block)

    def positions(self, first: Any, pieces: int) -> Array:
        """Returns the positions in `pieces` pieces. A short piece repeats its last position."""
        number = first + jnp.arange(pieces, dtype=jnp.int32)[:, None]
        block, piece = jnp.divmod(number, self.pieces_in_a_block)
        within = piece * self.length + jnp.arange(self.length, dtype=jnp.int32)
        within = jnp.minimum(within, self.size - 1)
        return jnp.minimum(block * self.size + within, self.count - 1).ravel()


def _state(some: Array, every: Array) -> Array:
    return some.astype(jnp.int8) + every.astype(jnp.int8)


def _piece_states(
    mod: Mod, arrays: Sequence[Array], indices: Sequence[Array], rows: _Side, columns: _Side
) -> Array:
    """Returns `BlockMask.blocks` for the pieces. Each loop step handles one tile of all axes."""
    one = jnp.zeros(1, jnp.int32)
    lead = jax.eval_shape(lambda: Pairs.of(indices, one, one).run(mod, arrays)).shape[:-2]
    shape = (*lead, rows.pieces, columns.pieces)
    height = rows.length if mod.reads[2] else 1
    tile = _tile(shape, _PAIRS_IN_A_STEP // (height * columns.length))
    grid = [-(-n // t) for n, t in zip(shape, tile, strict=True)]

    def step(i: Array, states: Array) -> Array:
        # The last tile along an axis is shifted back to end at the edge.
        places = zip(jnp.unravel_index(i, grid), tile, shape, strict=True)
        corner = [jnp.minimum(place * t, n - t).astype(jnp.int32) for place, t, n in places]
        own = [lax.dynamic_slice(x, corner[:-2], [*map(min, x.shape, tile)]) for x in indices]
        times = rows.positions(corner[-2], tile[-2]), columns.positions(corner[-1], tile[-1])
        # Floating-point sums are far faster on a CPU than `any` and `all`.
        kept = Pairs.of(own, *times).run(mod, arrays).astype(jnp.float32)
        counts = kept.reshape(*kept.shape[:-2], -1, height, kept.shape[-1]).sum(-2)
        counts = jnp.broadcast_to(counts, (*tile[:-1], len(times[1]))).reshape(*tile, -1)
        found = _state(counts.max(-1) > 0, counts.min(-1) == height)
        return lax.dynamic_update_slice(states, found, corner)

    states = sharding.vary_like(jnp.zeros(shape, jnp.int8), arrays, indices)
    return lax.fori_loop(0, math.prod(grid), step, states) if states.size else states


def _tile(shape: Sequence[int], most: int) -> list[int]:
    """Returns the sides of an even tiling with at most `most` elements, last axes first."""
    tile: list[int] = []
    for n in reversed(shape):
        steps = -(-n // (most // math.prod(tile)))
        tile.insert(0, -(-n // steps) if n else 1)
    return tile
