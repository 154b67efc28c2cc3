"""Sums, products, moments and norms, with the Array API's signatures and dtype rules."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops.core.arguments import accumulation_dtype, as_array, static_flag, static_float
from jaxops.core.backends import Implementation
from jaxops.core.casts import nan_unless
from jaxops.core.foreign import accepts_foreign
from jaxops.core.tracing import compiled_inline
from jaxops.numerics import reductions
from jaxops.numerics.moments import count, lowered_to_float, masked
from jaxops.ops.reductions.arguments import (
    Axis,
    DType,
    at_rank,
    inexact_dtype,
    read_dtype,
    read_slices,
    real_dtype,
    total_dtype,
)
from jaxops.ops.reductions.canonical import reduce, reduce_slices


@accepts_foreign
def sum(
    x: ArrayLike,
    /,
    *,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Sums over the given axes. Half precision accumulates in float32, and an empty sum is 0.

    Args:
        x: an array of any numeric or boolean dtype.
        axis: the axis or axes to reduce. None means all axes. The elements that are reduced to one
            result are called a slice.
        dtype: the dtype of the result, to which `x` is cast first. By default it is the dtype of
            `x`, but integers and booleans widen to the default integer width.
        keepdims: whether the reduced axes stay, with size 1.
        where: booleans that broadcast to `x`. A masked element affects neither the result
            nor a gradient, even if it is NaN.
        implementation: the back end to use; by default the fastest that supports the call.

    Example:
        >>> jaxops.sum(jnp.array([[1, 2], [3, 4]]), axis=1).tolist()
        [3, 7]
    """
    return _total("sum", x, axis, dtype, keepdims, where, implementation)


@accepts_foreign
def prod(
    x: ArrayLike,
    /,
    *,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the product of each slice, or 1 if it is empty. Arguments and dtypes follow `sum`.

    Example:
        >>> jaxops.prod(jnp.array([[1, 2], [3, 4]]), axis=1).tolist()
        [2, 12]
    """
    return _total("prod", x, axis, dtype, keepdims, where, implementation)


@accepts_foreign
def mean(
    x: ArrayLike,
    /,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the mean of each slice, or NaN if the slice is empty.

    Integers and booleans give the default floating-point dtype. The arguments are as in `sum`.

    Example:
        >>> float(jaxops.mean(jnp.array([1, 2, jnp.nan]), where=jnp.array([True, True, False])))
        1.5
    """
    slices = read_slices("mean", x, axis, where)
    return reduce_slices(
        slices,
        name="mean",
        reduction=reductions.MEAN,
        keepdims=keepdims,
        dtype=inexact_dtype(slices.x.dtype),
        implementation=implementation,
    )[0]


@accepts_foreign
def var(
    x: ArrayLike,
    /,
    *,
    axis: Axis = None,
    correction: ArrayLike = 0.0,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `sum(abs(x - mean) ** 2) / (n - correction)` for each slice of `n` elements.

    The result is real, and NaN unless `n > correction`. A `correction` of 1 gives the unbiased
    estimate. A large common offset costs no accuracy. The other arguments are as in `sum`.

    Example:
        >>> float(jaxops.var(1e7 + jnp.arange(4.0)))
        1.25
    """
    return _spread("var", x, axis, correction, keepdims, where, implementation)


@accepts_foreign
def std(
    x: ArrayLike,
    /,
    *,
    axis: Axis = None,
    correction: ArrayLike = 0.0,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the square root of `var`, even where `var` itself would overflow or underflow.

    On a constant slice the result and its gradient are 0.

    Example:
        >>> jax.grad(jaxops.std)(jnp.full(3, 0.1)).tolist()
        [0.0, 0.0, 0.0]
    """
    return _spread("std", x, axis, correction, keepdims, where, implementation)


@accepts_foreign
def vector_norm(
    x: ArrayLike,
    /,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    ord: float = 2,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `sum(abs(x) ** ord) ** (1 / ord)` for each slice, as a real number.

    It neither overflows nor underflows where the elements and the result are normal numbers, and
    its gradient at zero is 0. `ord` is static: inf gives the largest magnitude, -inf the smallest,
    and 0 counts the elements that are not zero. The other arguments are as in `sum`.

    Example:
        >>> f"{jaxops.vector_norm(jnp.array([3e20, 4e20])):.3g}"
        '5e+20'
    """
    slices = read_slices("vector_norm", x, axis, where)
    order = static_float(ord, "ord")
    if math.isnan(order):
        raise ValueError("ord must be a number, inf or -inf, got nan")
    dtype = real_dtype(slices.x.dtype)
    # From this order on, a norm equals the infinity norm to the last digit, and the powers would
    # overflow.
    if abs(order) >= 2.0 ** (jnp.finfo(accumulation_dtype(dtype)).nmant + 5):
        order *= math.inf
    return reduce_slices(
        slices,
        name="vector_norm",
        reduction=reductions.norm(order),
        keepdims=keepdims,
        dtype=dtype,
        implementation=implementation,
    )[0]


def _total(
    name: str,
    x: ArrayLike,
    axis: Axis,
    dtype: DTypeLike | None,
    keepdims: bool,
    where: ArrayLike | None,
    implementation: Implementation | None,
) -> Array:
    x, where, axes = read_slices(name, x, axis, where)
    result = total_dtype(x.dtype) if dtype is None else read_dtype(dtype, "dtype")
    if x.dtype.kind == "c" and result.kind != "c":
        raise TypeError(f"dtype must be complex when x is, got {result}; pass x.real or abs(x)")
    return _cast_and_reduce(
        x,
        where,
        name=name,
        axes=axes,
        keepdims=static_flag(keepdims, "keepdims"),
        dtype=result,
        implementation=implementation,
    )


@compiled_inline
def _cast_and_reduce(
    x: Array,
    where: Array | None,
    *,
    name: str,
    axes: tuple[int, ...],
    keepdims: bool,
    dtype: DType,
    implementation: Implementation | None,
) -> Array:
    # An implementation widens as it reads, so only a cast that can change a value is made here.
    widens = dtype.itemsize > x.dtype.itemsize and all(
        jnp.issubdtype(x.dtype, kind) == jnp.issubdtype(dtype, kind)
        for kind in (jnp.floating, jnp.complexfloating)
    )
    return reduce(
        x if widens else x.astype(dtype),
        where,
        name=name,
        reduction=reductions.SUM if name == "sum" else reductions.PRODUCT,
        axes=axes,
        keepdims=keepdims,
        dtype=dtype,
        implementation=implementation,
    )[0]


def _spread(
    name: str,
    x: ArrayLike,
    axis: Axis,
    correction: ArrayLike,
    keepdims: bool,
    where: ArrayLike | None,
    implementation: Implementation | None,
) -> Array:
    x, where, axes = read_slices(name, x, axis, where)
    if not isinstance(correction, int | float):
        correction = as_array(correction, "correction")
        if correction.ndim or correction.dtype.kind == "c":
            raise TypeError(f"correction must be one real number, got {correction!r}")
    else:
        correction = static_float(correction, "correction")
        correction = correction if abs(correction) < 2**127 else correction * math.inf
    return _corrected_spread(
        x,
        where,
        correction,
        name=name,
        axes=axes,
        keepdims=static_flag(keepdims, "keepdims"),
        implementation=implementation,
    )


@compiled_inline
def _corrected_spread(
    x: Array,
    where: Array | None,
    correction: Any,
    *,
    name: str,
    axes: tuple[int, ...],
    keepdims: bool,
    implementation: Implementation | None,
) -> Array:
    dtype = real_dtype(x.dtype)
    wide = accumulation_dtype(dtype)

    def run(x: Array, where: Array | None, reduction: Any, axes: tuple[int, ...]) -> Array:
        options = {"name": name, "keepdims": True, "dtype": wide, "implementation": implementation}
        return reduce(x, where, reduction=reduction, axes=axes, **options)[0]  # type: ignore[arg-type]

    where = at_rank(where, x.ndim)
    x, _ = lowered_to_float(x, where, axes)
    reduction = reductions.VARIANCE if name == "var" else reductions.DEVIATION
    if x.dtype.kind == "c":
        parts = jnp.stack([run(part, where, reduction, axes) for part in (x.real, x.imag)])
        spread = run(parts, None, reductions.SUM if name == "var" else reductions.NORM2, (0,))[0]
    else:
        spread = run(x, where, reduction, axes)
    n = count(x.real.astype(wide), where, axes)
    freedom = n - jnp.asarray(correction, wide)
    # An undefined slice is set to NaN last, so that its gradient cannot contaminate other slices.
    defined = (freedom > 0) & (n > 0)
    factor = reduction.finish(masked(n, defined, 1) / masked(freedom, defined, 1))
    spread = nan_unless(defined, masked(spread, defined) * factor).astype(dtype)
    return spread if keepdims else spread.squeeze(axes)
