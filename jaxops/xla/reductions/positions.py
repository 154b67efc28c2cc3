"""The smallest or largest element and its position, from one read of the input."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core import extremes
from jaxops.core.moments import masked
from jaxops.xla.reductions import folding

# Keys, and their positions.
_Candidates: TypeAlias = tuple[Array, Array]
# One scalar loop ends this many candidates sooner than several folds, which each wake threads.
_FEW = 2**17
# LLVM unrolls an innermost loop of fewer steps than this.
_UNROLLED = 16
# Up to these lengths, a last axis leaves too few parts, and XLA vectorizes any other by itself.
_SHORT_ROW, _SHORT_COLUMN = 48, 24


def folds_well(shape: Sequence[int], axes: tuple[int, ...]) -> bool:
    """Tells whether LLVM vectorizes the first fold. As scalar code it loses to `by_search`.

    It unrolls a short innermost loop, and then fails on the next one at most strides and lengths.
    """
    axis = folding.longest(shape, axes)
    if axis == len(shape) - 1:
        return shape[axis] > _SHORT_ROW
    return shape[axis] > _SHORT_COLUMN and (shape[-1] >= _UNROLLED or shape[-1] in (4, 8))


def _is_worth_a_fold(shape: Sequence[int], axes: tuple[int, ...]) -> bool:
    axis = folding.longest(shape, axes)
    return shape[axis] > (_UNROLLED if axis == len(shape) - 1 else 1)


def by_search(x: Array, combine: str, axes: tuple[int, ...]) -> _Candidates:
    """Returns the winning keys and their positions with `jax.numpy`: for a GPU, or short axes."""
    first = axes[0]
    keys = jnp.moveaxis(extremes.ranked(x, combine), axes, range(first, first + len(axes)))
    keys = lax.collapse(keys, first, first + len(axes))
    largest = extremes.PICKS_LARGEST[combine]
    best = extremes.extreme(keys, largest, (first,), extremes.identity(combine, keys.dtype))
    return best.squeeze(first), keys.argmax(first) if largest else keys.argmin(first)


def by_folding(
    x: Array, where: Array | None, combine: str, axes: tuple[int, ...], propagate_nan: bool
) -> _Candidates:
    """Returns the winning keys and their positions, -1 where there is none."""
    key_dtype = _key_dtype(extremes.ranked(jnp.zeros((), x.dtype), combine).dtype)
    position_dtype = jnp.dtype(f"int{8 * key_dtype.itemsize}")
    nowhere = jnp.iinfo(position_dtype).max

    def read(part: folding.Part) -> _Candidates:
        elements = part.take(x)
        mask = extremes.taking_part(elements, part.take_mask(where), propagate_nan)
        keys = extremes.ranked(elements, combine)
        keys = masked(keys, mask, extremes.identity(combine, keys.dtype)).astype(key_dtype)
        return keys, masked(jnp.asarray(part.start, position_dtype), mask, nowhere)

    def unpack(packed: Array) -> _Candidates:
        keys = lax.bitcast_convert_type(packed.real, key_dtype)
        return keys, lax.bitcast_convert_type(packed.imag, position_dtype)

    axis = folding.longest(x.shape, axes)
    in_order = where is None and propagate_nan
    nothing = (extremes.identity(combine, key_dtype), position_dtype.type(nowhere))

    def first_fold(parts: list[folding.Part], offset: Array | int = 0) -> _Candidates:
        """Tracks only which part won, and adds the position within the part after."""
        keys, starts = _winner(combine, [read(part) for part in parts], in_order)
        positions = jnp.zeros((), position_dtype)
        for a in axes:
            if a == axis:
                within = starts + (parts[0].steps + offset)
            else:
                within = lax.broadcasted_iota(position_dtype, keys.shape, a)
            positions = positions * x.shape[a] + within
        return keys, positions if in_order else jnp.where(starts == nowhere, nowhere, positions)

    n, block = x.shape[axis], folding.block_length(x, axis)

    def fold_block(i: Array) -> _Candidates:
        offset = jnp.minimum(i * block, n - block)
        return first_fold(folding.cut_block(x, axis, offset, block), offset)

    def merge_block(i: Array, so_far: Array) -> Array:
        return _pack(*_winner(combine, [unpack(so_far), fold_block(i)], in_order=False), x.ndim)

    if block == n:
        packed = _pack(*first_fold(folding.cut(x, axis, finely=in_order)), x.ndim)
    else:
        shape = jax.eval_shape(fold_block, 0)[0].shape
        packed = _pack(jnp.full(shape, nothing[0]), jnp.full(shape, nothing[1]), x.ndim)
        packed = lax.fori_loop(0, -(-n // block), merge_block, packed)

    while packed.size > _FEW and _is_worth_a_fold(packed.shape, axes):
        parts = folding.cut(packed, folding.longest(packed.shape, axes))
        candidates = [unpack(part.take(packed)) for part in parts]
        packed = _pack(*_winner(combine, candidates, in_order=False), x.ndim)
    keys, positions = lax.reduce(
        unpack(packed), nothing, lambda *pair: _winner(combine, pair, in_order=False), axes
    )
    return keys, jnp.where(positions == nowhere, -1, positions)


def holds(combine: str, a: Array, b: Array) -> Array:
    """Tells where `a` wins against `b` or ties with it."""
    return ((a >= b) if extremes.PICKS_LARGEST[combine] else (a <= b)) | jnp.isnan(a)


def _winner(combine: str, candidates: Sequence[_Candidates], in_order: bool) -> _Candidates:
    """Picks elementwise. `in_order` promises that an earlier candidate has the lower position."""

    def better(left: _Candidates, right: _Candidates) -> _Candidates:
        (a, i), (b, j) = left, right
        keep = holds(combine, a, b)
        if not in_order:
            keep &= ~holds(combine, b, a) | (i < j)
        return jnp.where(keep, a, b), jnp.where(keep, i, j)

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
