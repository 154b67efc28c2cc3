"""Which blocks of queries and keys a mask function hides."""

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
# Bounds the memory if XLA stores the pairs that one step counts.
_PAIRS_IN_A_STEP = 2**22


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["blocks", "_arrays"],
    meta_fields=["shape", "block_size", "_mod"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class BlockMask:
    """A mask function with its blocks, as a pytree. `create_block_mask` makes one.

    Attributes:
        blocks: int8 `[B, N, query blocks, key blocks]`: 0 where the function hides every pair, 2
            where it hides none, and else 1. B or N is 1 if it makes no difference.
        shape: the batch, heads, queries and keys that it was made for.
        block_size: the queries, and the keys, in a block.
    """

    blocks: Array
    shape: tuple[int | None, int | None, int, int]
    block_size: int
    _mod: Mod = dataclasses.field(repr=False)
    _arrays: tuple[Array, ...] = dataclasses.field(repr=False)

    def mask_mod(self, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Array:
        """Is the function, on scalars."""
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
    """Finds the blocks that `mask_mod` hides, once for all the layers that share it.

    The arrays that the function closes over become part of the result. It never holds all pairs.

    Args:
        mask_mod: as in `flex_attention`.
        batch: the number of sequences, or None for any.
        heads: the number of query heads, or None for any. If either is None and the function
            reads that index, each call finds its blocks anew.
        queries: the number of queries.
        keys: the number of keys.
        block_size: the queries, and the keys, in a block.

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
    return BlockMask(_create(arrays, mod=mod, shape=shape, size=size), shape, size, mod, arrays)


def _read_size(size: Any, name: str, least: int = 0) -> int:
    if (size := static_int(size, name)) < least:
        raise ValueError(f"{name} must be at least {least}, got {size}")
    return size


@compiled
def _create(arrays: Sequence[Array], *, mod: Mod, shape: tuple[Any, ...], size: int) -> Array:
    mod, arrays = mods.hoisted(mod, lax.stop_gradient(arrays))
    indices = number_rows((shape[0] or 1,), shape[1] or 1, 0)
    return find_blocks(mod, [x[None] for x in arrays], indices, shape[2], shape[3], size)


def number_rows(batch: tuple[int, ...], heads: int, offset: Any) -> tuple[Array, Array, Array]:
    """Returns the `indices` of `Pairs.of`. Several batch axes count as one."""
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
    rows, columns = min(size, queries), min(size, keys)
    # A last block is filled up with its last query or key.
    all_keys = jnp.minimum(jnp.arange(-(-keys // size) * columns, dtype=jnp.int32), keys - 1)
    firsts = jnp.arange(0, queries, size, dtype=jnp.int32)

    def blocks(*operands: Array) -> tuple[Array]:
        def keep(first: Array) -> Array:
            own = jnp.minimum(first + jnp.arange(rows, dtype=jnp.int32), queries - 1)
            return Pairs.of(operands[:3], own, all_keys).run(mod, operands[3:])

        def row_of_blocks(first: Array) -> Array:
            # Floating-point sums are far faster on a CPU than `any` and `all`.
            kept = keep(first).astype(jnp.float32)
            counts = jnp.broadcast_to(kept.sum(-2), (*kept.shape[:-2], len(all_keys)))
            counts = counts.reshape(*kept.shape[:-2], -1, columns)
            some, every = counts.max(-1) > 0, counts.min(-1) == kept.shape[-2]
            return some.astype(jnp.int8) + every.astype(jnp.int8)

        at_once = max(_PAIRS_IN_A_STEP // max(jax.eval_shape(keep, firsts[0]).size, 1), 1)
        at_once = max(n for n in range(1, min(at_once, len(firsts)) + 1) if len(firsts) % n == 0)
        return (jnp.moveaxis(lax.map(row_of_blocks, firsts, batch_size=at_once), 0, -2),)

    operands = (*indices, *arrays)
    whole = tuple((None,) * x.ndim for x in operands), ((None,) * (indices[0].ndim + 2),)
    return sharding.with_inferred_shardings(blocks, sharding.Signature(*whole), operands)[0]
