"""Attention with user-defined score and mask functions."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.core import arguments
from jaxops.core.backends import Implementation
from jaxops.core.foreign import accepts_foreign
from jaxops.core.tracing import compiled
from jaxops.numerics import mods
from jaxops.numerics.mods import Mod
from jaxops.ops.attention import score_forms, validation
from jaxops.ops.attention.block_mask import BLOCK_SIZE, BlockMask, find_blocks, number_rows
from jaxops.ops.attention.canonical import AttentionResult, Functions, attend, make_operands
from jaxops.ops.attention.dot_product import AttentionOptions
from jaxops.ops.attention.functions import (
    MaskFunction,
    ScoreFunction,
    read_mask_mod,
    read_score_mod,
)
from jaxops.ops.attention.key_range import Sizes

# With fewer keys than this, there is too little work to skip.
_MOST_KEYS_WITHOUT_BLOCKS = 2 * BLOCK_SIZE
_OPTIONS = [
    name
    for name, parameter in inspect.signature(validation.read_arguments).parameters.items()
    if parameter.default is not parameter.empty
]


class _FlexOptions(AttentionOptions, total=False):
    bias: ArrayLike | None
    mask: ArrayLike | None


class _Traced(NamedTuple):
    """What the functions close over, and what else they need."""

    score_arrays: tuple[Array, ...]
    mask_arrays: tuple[Array, ...]
    offset: Array
    blocks: Array | None  # if they are known


@overload
def flex_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    score_mod: ScoreFunction | None = None,
    mask_mod: MaskFunction | None = None,
    block_mask: BlockMask | None = None,
    return_residual: Literal[False] = False,
    **options: Unpack[_FlexOptions],
) -> Array: ...


@overload
def flex_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    score_mod: ScoreFunction | None = None,
    mask_mod: MaskFunction | None = None,
    block_mask: BlockMask | None = None,
    return_residual: Literal[True],
    **options: Unpack[_FlexOptions],
) -> AttentionResult: ...


@accepts_foreign
def flex_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    score_mod: ScoreFunction | None = None,
    mask_mod: MaskFunction | None = None,
    block_mask: BlockMask | None = None,
    return_residual: bool = False,
    implementation: Implementation | None = None,
    **options: Any,
) -> Array | AttentionResult:
    """Computes attention with user-defined score and mask functions.

    Both functions take scalars, as in PyTorch. `b` is the batch index, `h` the query head, and
    `q_idx` includes `query_offset`. They may close over JAX arrays and index them, and
    floating-point arrays receive gradients. A query attends to a key only if every masking option
    allows it. The result of `score_mod` at a masked position has no effect, even if it is NaN.
    Memory is linear in the sequence lengths.

    Args:
        query: `[B, T, N, H]`. Without a batch axis `b` is 0; several batch axes are flattened.
        key: `[B, S, K, H]`.
        value: `[B, S, K, Hv]`.
        score_mod: `(score, b, h, q_idx, kv_idx)` returns the new logit. It runs after the scale,
            the soft cap and the bias. Returning -inf masks the key.
        mask_mod: `(b, h, q_idx, kv_idx)` returns true if the query attends to the key. Fully masked
            blocks are skipped.
        block_mask: a mask function with precomputed blocks, from `create_block_mask`. With a
            `query_offset`, the blocks are recomputed.
        return_residual: as in `dot_product_attention`.
        implementation: as in `dot_product_attention`.
        **options: any other option of `dot_product_attention`, including `bias` and `mask`.

    Example:
        ALiBi with a slope of log 2, on values 10 and 40:

        >>> alibi = lambda score, b, h, q_idx, kv_idx: score - jnp.log(2) * (q_idx - kv_idx)
        >>> zeros, value = jnp.zeros((2, 1, 1)), jnp.array([10.0, 40.0]).reshape(2, 1, 1)
        >>> out = jaxops.flex_attention(zeros, zeros, value, score_mod=alibi, is_causal=True)
        >>> print(*(round(x, 3) for x in out.ravel().tolist()))
        10.0 30.0
    """
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(
            f"flex_attention has no option {min(unknown)!r}; see dot_product_attention for them"
        )
    q = arguments.as_floating(query, "query")
    k = validation.read_stored(key, "key", options.get("key_scale"), "key_scale")
    v = validation.read_stored(value, "value", options.get("value_scale"), "value_scale")
    sizes = validation.read_sizes(q, k, v, options.get("heads_first", False))
    arrays, static = validation.read_arguments(q, k, v, sizes, **options)

    dtype = arguments.accumulation_dtype(q.dtype, k.dtype, v.dtype)
    score, score_arrays = (None, ()) if score_mod is None else read_score_mod(score_mod, dtype)
    offset = options.get("query_offset")
    mask, mask_arrays, blocks = _read_masks(mask_mod, block_mask, sizes, offset is not None)
    return _flex_attention(
        arrays,
        _Traced(score_arrays, mask_arrays, _read_offset(offset, sizes), blocks),
        options=static,
        score=score,
        mask=mask,
        block_size=BLOCK_SIZE if block_mask is None else block_mask.block_size,
        residual=arguments.static_flag(return_residual, "return_residual"),
        implementation=implementation,
    )


def _read_offset(offset: Any, sizes: Sizes) -> Any:
    """Reads the offset. The functions' indices are int32, so a concrete position must fit int32."""
    limits = np.iinfo(np.int32)
    last = limits.max - (sizes.queries if isinstance(sizes.queries, int) else 0)
    offset = validation.read_offset(offset, sizes)
    offset = arguments.as_positions(offset, "query_offset", low=limits.min, high=last)
    return (
        offset
        if isinstance(offset, np.ndarray)
        else arguments.clamp_positions(offset, limits.min, last)
    )


def _read_masks(
    mask_mod: Any, block_mask: Any, sizes: Sizes, shifted: bool
) -> tuple[Mod | None, tuple[Array, ...], Array | None]:
    """Returns one mask function, its arrays, and its blocks if they are valid for this call."""
    if block_mask is None:
        return (None, (), None) if mask_mod is None else (*read_mask_mod(mask_mod), None)
    if not isinstance(block_mask, BlockMask):
        raise TypeError(
            f"block_mask must be a BlockMask, got {type(block_mask).__name__}; make one with "
            "create_block_mask, or pass a function as mask_mod"
        )
    shape = (math.prod(sizes.batch), sizes.heads, sizes.queries, sizes.keys)
    pairs = list(zip(block_mask.shape, shape, strict=True))
    if any(own not in (None, 1, n) for own, n in pairs[:2]) or (
        not shifted and block_mask.shape[2:] != shape[2:]
    ):
        raise ValueError(
            f"block_mask was made for (batch, heads, queries, keys) = {block_mask.shape}, and this "
            f"call has {shape}; make it again, or pass its function as mask_mod"
        )
    if mask_mod is not None:
        own, arrays = read_mask_mod(mask_mod)
        return *read_mask_mod(lambda *xs: own(arrays, *xs) & block_mask.mask_mod(*xs)), None
    mod = block_mask._mod
    differs = any(read and (own or 1) != n for read, (own, n) in zip(mod.reads, pairs, strict=True))
    return mod, block_mask._arrays, None if shifted or differs else block_mask.blocks


@compiled
def _flex_attention(
    arrays: validation.Arrays,
    traced: _Traced,
    *,
    options: validation.Options,
    score: Mod | None,
    mask: Mod | None,
    block_size: int,
    residual: bool,
    implementation: Implementation | None,
) -> Array | AttentionResult:
    sizes = options.sizes
    closures = {"mask": mask and mods.hoisted(mask, lax.stop_gradient(traced.mask_arrays))}
    if score is not None:
        closures["bias"], closures["score"] = score_forms.split(score, traced.score_arrays)

    def batched(arrays: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(jnp.expand_dims(x, range(len(sizes.batch))) for x in arrays)

    operands: dict[str, Any] = {
        f"{name}_arrays": batched(c[1]) for name, c in closures.items() if c
    }
    static: dict[str, Any] = {f"{name}_mod": c[0] for name, c in closures.items() if c}
    if static:
        operands["indices"] = indices = number_rows(sizes.batch, sizes.heads, traced.offset)
    lengths = sizes.queries, sizes.keys
    known = not any(map(jax.export.is_symbolic_dim, (*sizes.batch, sizes.heads, *lengths)))
    if mask is not None and known and sizes.keys > _MOST_KEYS_WITHOUT_BLOCKS:
        if (blocks := traced.blocks) is None:
            closure = static["mask_mod"], operands["mask_arrays"]
            blocks = find_blocks(*closure, indices, *lengths, block_size)
        else:
            batch = (1,) * len(sizes.batch) if len(blocks) == 1 else sizes.batch
            blocks = blocks.reshape(*batch, *blocks.shape[1:])
        operands["blocks"], static["block_size"] = blocks, block_size

    out, lse = attend(
        make_operands(arrays, options),
        options,
        arrays.limits,
        needs_residual=residual,
        implementation=implementation,
        functions=Functions(operands, static),
    )
    return AttentionResult(out, lse) if residual else out
