"""cuDNN's `cudnnReduceTensor`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops.core.arguments import (
    accumulation_dtype,
    as_array,
    check_broadcasts_to,
    is_concrete,
    read_enum,
    static_flag,
)
from jaxops.core.backends import Implementation
from jaxops.core.casts import saturate
from jaxops.core.foreign import accepts_foreign
from jaxops.core.tracing import compiled_inline
from jaxops.enums import NanPropagation, ReduceTensorIndices, ReduceTensorOp
from jaxops.numerics import reductions
from jaxops.numerics.reductions import Reduction
from jaxops.ops.reductions.arguments import (
    Axis,
    DType,
    Slices,
    inexact_dtype,
    read_dtype,
    read_slices,
    real_dtype,
    total_dtype,
)
from jaxops.ops.reductions.canonical import reduce
from jaxops.ops.reductions.extremes import ValuesAndIndices, check_index_fits, check_not_empty

REDUCTIONS = {
    ReduceTensorOp.ADD: reductions.SUM,
    ReduceTensorOp.MUL: reductions.PRODUCT,
    ReduceTensorOp.MIN: reductions.MIN,
    ReduceTensorOp.MAX: reductions.MAX,
    ReduceTensorOp.AMAX: reductions.ABSMAX,
    ReduceTensorOp.AVG: reductions.MEAN,
    ReduceTensorOp.NORM1: reductions.NORM1,
    ReduceTensorOp.NORM2: reductions.NORM2,
    ReduceTensorOp.MUL_NO_ZEROS: reductions.NONZERO_PRODUCT,
}


@accepts_foreign
def reduce_tensor(
    x: ArrayLike,
    op: ReduceTensorOp | int | str,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    indices: ReduceTensorIndices | int | str = "no_indices",
    index_dtype: DTypeLike | None = None,
    nan_propagation: NanPropagation | int | str = "propagate_nan",
    alpha: ArrayLike = 1,
    beta: ArrayLike = 0,
    previous: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array | ValuesAndIndices:
    """Returns `alpha * op(x) + beta * previous`, as cuDNN's `cudnnReduceTensor` does.

    Args:
        x: an array of any numeric or boolean dtype. MIN and MAX need a real one.
        op: ADD, MUL, MIN, MAX, AMAX (the largest magnitude), AVG, NORM1, NORM2 or MUL_NO_ZEROS (a
            product that treats 0 as 1).
        axis: the axis or axes to reduce. None means all axes.
        keepdims: whether the reduced axes stay, with size 1.
        indices: "flattened_indices" also returns the selected element's row-major position within
            the reduced axes, and sends that element the whole gradient. Ties resolve to the first.
            For MIN, MAX and AMAX only.
        index_dtype: any integer dtype that holds every position; the default integer dtype if None.
            In an unsigned dtype the largest value stands for -1.
        nan_propagation: with "not_propagate_nan", MIN, MAX and AMAX ignore NaNs, and an all-NaN
            slice returns the op's identity and index -1. The other ops always propagate NaN.
        alpha: a scalar, which may be traced. It applies before the result is rounded.
        beta: a scalar, like `alpha`. If it is 0, `previous` has no effect, even if it holds NaN.
        previous: broadcasts to the result.
        implementation: the back end to use; by default the fastest that supports the call.

    Returns:
        The values, or `(values, indices)`. Floating-point values have the dtype of `x`, or of
        `previous` if that is wider. Integers keep their dtype for MIN, MAX and AMAX. They widen as
        in `sum` for ADD, NORM1, MUL and MUL_NO_ZEROS, and become floating-point for AVG, NORM2 or a
        floating-point `alpha` or `beta`. With an integer `alpha` or `beta`, they saturate.

    Example:
        >>> x = jnp.array([[1.0, -7.0], [4.0, 2.0]])
        >>> values, at = jaxops.reduce_tensor(x, "amax", axis=1, indices="flattened_indices")
        >>> values.tolist(), at.tolist()
        ([7.0, 4.0], [1, 0])
        >>> float(jaxops.reduce_tensor(x, "norm1", alpha=0.5, beta=1, previous=3.0))
        10.0
    """
    op, keepdims = read_enum(ReduceTensorOp, op, "op"), static_flag(keepdims, "keepdims")
    reduction = REDUCTIONS[op]
    needs_order = reduction in (reductions.MIN, reductions.MAX)
    slices = read_slices(op.name, x, axis, None, real=needs_order)
    if needs_order:
        check_not_empty(op.name, slices)
    propagation = read_enum(NanPropagation, nan_propagation, "nan_propagation")
    weight = _read_factor(beta, "beta", 0)
    outputs = _blend(
        slices.x,
        _read_factor(alpha, "alpha", 1),
        weight,
        None if weight is None else _read_previous(previous, slices, keepdims),
        reduction=reduction,
        axes=slices.axes,
        keepdims=keepdims,
        index_dtype=read_index_dtype(op, indices, index_dtype, slices),
        propagate_nan=propagation == NanPropagation.PROPAGATE_NAN or not reduction.picks,
        implementation=implementation,
    )
    return outputs[0] if len(outputs) == 1 else ValuesAndIndices(*outputs)


def read_index_dtype(op: ReduceTensorOp, indices: Any, dtype: Any, slices: Slices) -> DType | None:
    if read_enum(ReduceTensorIndices, indices, "indices") == ReduceTensorIndices.NO_INDICES:
        return None
    if not REDUCTIONS[op].picks:
        raise ValueError(
            f"indices exist for MIN, MAX and AMAX only, got op {op.name}; pass indices='no_indices'"
        )
    dtype = read_dtype(int if dtype is None else dtype, "index_dtype")
    check_index_fits(dtype, slices)
    return dtype


def _read_factor(factor: Any, name: str, neutral: int) -> Array | None:
    """Returns None for a factor that is known to change nothing."""
    if not isinstance(factor, int | float):
        array = as_array(factor, name)
        if array.ndim:
            raise ValueError(f"{name} must be a scalar, got shape {array.shape}; pass one number")
    if is_concrete(factor) and np.asarray(factor) == neutral:
        return None
    return as_array(factor, name)


def _read_previous(previous: Any, slices: Slices, keepdims: bool) -> Array:
    if previous is None:
        raise ValueError("beta is traced or not 0, but previous is None; pass previous, or beta=0")
    previous = as_array(previous, "previous")
    sizes = enumerate(slices.x.shape)
    shape = [1 if a in slices.axes else n for a, n in sizes if keepdims or a not in slices.axes]
    check_broadcasts_to(previous.shape, shape, "previous", "the result's shape")
    return previous


def value_dtype(reduction: Reduction, dtype: DType) -> DType:
    if reduction.averaged:
        return inexact_dtype(dtype)
    if reduction.takes_root or (dtype.kind == "c" and reduction.order is not None):
        return real_dtype(dtype)
    return dtype if reduction.picks else total_dtype(dtype)


@compiled_inline
def _blend(
    x: Array,
    alpha: Array | None,
    beta: Array | None,
    previous: Array | None,
    *,
    reduction: Reduction,
    axes: tuple[int, ...],
    keepdims: bool,
    index_dtype: DType | None,
    propagate_nan: bool,
    implementation: Implementation | None,
) -> list[Array]:
    dtype = wide = value_dtype(reduction, x.dtype)
    terms = jax.tree.leaves((alpha, beta, previous))
    blended = dtype
    if terms and jnp.issubdtype(dtype, jnp.inexact):
        if previous is not None and jnp.issubdtype(previous.dtype, jnp.floating):
            blended = jax.dtypes.result_type(dtype, previous)  # It may be a running total.
        wide = accumulation_dtype(blended)
    values, *indices = reduce(
        x,
        None,
        name="reduce_tensor",
        reduction=reduction,
        axes=axes,
        keepdims=keepdims,
        dtype=dtype if reduction.picks else wide,
        index_dtype=index_dtype,
        propagate_nan=propagate_nan,
        implementation=implementation,
    )
    if not terms:
        return [values, *indices]
    if not jnp.issubdtype(dtype, jnp.inexact) or any(t.dtype.kind == "c" for t in terms):
        blended = wide = jax.dtypes.result_type(dtype, *terms)
    pairs = [(1 if alpha is None else alpha, values)]
    if beta is not None and previous is not None:
        # Only non-finite values, which 0 would not cancel, are dropped. That keeps the derivative
        # with respect to `beta`.
        pairs.append((beta, jnp.where((beta == 0) & ~jnp.isfinite(previous), 0, previous)))
    if jnp.issubdtype(blended, jnp.integer):
        return [_saturating_sum(pairs, blended), *indices]
    return [_sum_of_products(pairs, wide).astype(blended), *indices]


def _sum_of_products(pairs: Sequence[tuple[Any, Array]], dtype: Any) -> Array:
    products = (jnp.asarray(factor).astype(dtype) * x.astype(dtype) for factor, x in pairs)
    return functools.reduce(jnp.add, products)


def _saturating_sum(pairs: Sequence[tuple[Any, Array]], dtype: DType) -> Array:
    """Sums products of integers, saturating at the dtype's range."""
    # The wrapped integer total is exact modulo the dtype's range, and a floating-point estimate
    # shows whether it wrapped.
    wide = jnp.dtype(jnp.int32) if dtype.itemsize < 4 else dtype
    total, estimate = _sum_of_products(pairs, wide), _sum_of_products(pairs, float)
    wrapped = abs(estimate - total.astype(float)) > 2.0 ** (8 * wide.itemsize - 1)
    return jnp.where(wrapped, saturate(estimate, dtype), saturate(total, dtype))
