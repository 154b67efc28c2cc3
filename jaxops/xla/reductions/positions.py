"""The smallest or largest element and its position, from one read of the input."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.numerics import extremes
from jaxops.numerics.extremes import Candidates
from jaxops.numerics.moments import masked
from jaxops.numerics.reductions import LARGEST, Reduction
from jaxops.xla import tuning
from jaxops.xla.reductions import folding


def folds_well(shape: Sequence[int], axes: tuple[int, ...]) -> bool:
    """Tells whether LLVM vectorizes the first fold. As scalar code it loses to `by_search`.

    It unrolls a short innermost loop, and then fails on the next one at most strides and lengths.
    """
    axis = folding.longest(shape, axes)
    if axis == len(shape) - 1:
        return shape[axis] > tuning.SHORT_ROW
    return shape[axis] > tuning.SHORT_COLUMN and (
        shape[-1] >= tuning.UNROLLED_STEPS or shape[-1] in (4, 8)
    )


def _is_worth_a_fold(shape: Sequence[int], axes: tuple[int, ...]) -> bool:
    axis = folding.longest(shape, axes)
    return shape[axis] > (tuning.UNROLLED_STEPS if axis == len(shape) - 1 else 1)


def by_search(x: Array, reduction: Reduction, axes: tuple[int, ...]) -> Candidates:
    """Returns the winning keys and their positions from two reads, which suits short axes."""
    first = axes[0]
    keys = jnp.moveaxis(reduction.lift(x), axes, range(first, first + len(axes)))
    keys = lax.collapse(keys, first, first + len(axes))
    at = keys.argmax(first) if reduction.operator == LARGEST else keys.argmin(first)
    return extremes.extreme(keys, reduction, (first,)).squeeze(first), at


def by_folding(
    x: Array,
    where: Array | None,
    reduction: Reduction,
    axes: tuple[int, ...],
    propagate_nan: bool,
    stored: bool,
) -> Candidates:
    """Returns the winning keys and their positions, -1 where there is none."""
    key_dtype = _key_dtype(reduction.lift(jnp.zeros((), x.dtype)).dtype)
    position_dtype = jnp.dtype(f"int{8 * key_dtype.itemsize}")
    nowhere = jnp.iinfo(position_dtype).max

    def read(part: folding.Part) -> Candidates:
        elements = part.take(x)
        mask = extremes.taking_part(elements, part.take_mask(where), propagate_nan)
        keys = reduction.lift(elements)
        keys = masked(keys, mask, reduction.identity(keys.dtype)).astype(key_dtype)
        return keys, masked(jnp.asarray(part.start, position_dtype), mask, nowhere)

    def unpack(packed: Array) -> Candidates:
        keys = lax.bitcast_convert_type(packed.real, key_dtype)
        return keys, lax.bitcast_convert_type(packed.imag, position_dtype)

    axis = folding.longest(x.shape, axes)
    in_order = where is None and propagate_nan
    nothing = (reduction.identity(key_dtype), position_dtype.type(nowhere))

    def first_fold(parts: list[folding.Part], offset: Array | int = 0) -> Candidates:
        """Tracks only which part won, and adds the position within the part after."""
        keys, starts = _winner(reduction, [read(part) for part in parts], in_order)
        positions = jnp.zeros((), position_dtype)
        for a in axes:
            if a == axis:
                within = starts + (parts[0].steps + offset)
            else:
                within = lax.broadcasted_iota(position_dtype, keys.shape, a)
            positions = positions * x.shape[a] + within
        return keys, positions if in_order else jnp.where(starts == nowhere, nowhere, positions)

    n = x.shape[axis]
    block = folding.block_length(x, axis) if stored else n  # A loop would store its operand.

    def fold_block(i: Array) -> Candidates:
        offset = jnp.minimum(i * block, n - block)
        return first_fold(folding.cut_block(x, axis, offset, block), offset)

    def merge_block(i: Array, so_far: Array) -> Array:
        return _pack(*_winner(reduction, [unpack(so_far), fold_block(i)], in_order=False), x.ndim)

    if block == n:
        packed = _pack(*first_fold(folding.cut(x, axis, finely=in_order, stored=stored)), x.ndim)
    else:
        shape = jax.eval_shape(fold_block, 0)[0].shape
        packed = _pack(jnp.full(shape, nothing[0]), jnp.full(shape, nothing[1]), x.ndim)
        packed = lax.fori_loop(0, -(-n // block), merge_block, packed)

    while packed.size > tuning.FEW_CANDIDATES and _is_worth_a_fold(packed.shape, axes):
        parts = folding.cut(packed, folding.longest(packed.shape, axes))
        candidates = [unpack(part.take(packed)) for part in parts]
        packed = _pack(*_winner(reduction, candidates, in_order=False), x.ndim)
    return extremes.first_winner(reduction, unpack(packed), axes)


def _winner(reduction: Reduction, candidates: Sequence[Candidates], in_order: bool) -> Candidates:
    """Picks elementwise. `in_order` promises that an earlier candidate has the lower position."""

    def better(left: Candidates, right: Candidates) -> Candidates:
        if not in_order:
            return extremes.better(reduction, left, right)
        keep = extremes.holds(reduction, left[0], right[0])
        return jnp.where(keep, left[0], right[0]), jnp.where(keep, left[1], right[1])

    return folding.pairwise(better, candidates)


def _pack(keys: Array, positions: Array, ndim: int) -> Array:
    """Stores the bits of both as one complex array, since a fusion has only one output."""
    carrier = f"float{8 * keys.dtype.itemsize}"
    halves = (lax.bitcast_convert_type(a, carrier) for a in jnp.broadcast_arrays(keys, positions))
    return folding.finish(lax.complex(*halves), ndim)


def _key_dtype(dtype: Any) -> Any:
    if dtype.itemsize >= 4:
        return dtype
    return jnp.dtype(jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32)
