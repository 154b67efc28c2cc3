"""The reductions whose reference takes more passes on a CPU than `jax.numpy`'s formula does."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.backends import Passes
from jaxops.core.casts import nan_unless, saturate
from jaxops.core.origin import Origin
from jaxops.numerics import extremes
from jaxops.numerics.moments import average, count, masked
from jaxops.numerics.reductions import LARGEST, Reduction
from jaxops.xla import tuning
from jaxops.xla.moments import moments

# Relative to the mean, equal numbers deviate from their rounded float64 mean by less than this,
# and fewer than 2**31 float32 numbers that are not all equal deviate by far more.
_NO_DEVIATION = 2.0**-51


class Call(NamedTuple):
    """The operands and options that `ops.reductions.canonical` describes, and their target."""

    x: Array
    reduction: Reduction
    axes: tuple[int, ...]
    propagate_nan: bool
    dtype: Any
    on_cpu: bool
    partitioned: bool
    origin: Origin
    where: Array | None = None
    index_dtype: Any = None


def unsupported_reason(call: Call) -> str | None:
    """Returns why the reference should run instead, or None."""
    if not call.on_cpu:
        return "its forms are for a CPU"
    if not 1 < math.prod(call.x.shape[a] for a in call.axes) < 2**31:
        return "the formula is as fast at this size"
    if _is_plain_search(call) or _seeks_nan(call) or _fits_double(call) or _may_redo(call):
        return None
    return "the formula is as fast, and XLA can fuse it with its neighbours"


def _is_plain_search(call: Call) -> bool:
    """Tells whether `jax.numpy`'s `argmax` applies, which has no rule for an empty slice."""
    plain = call.where is None and call.propagate_nan
    return call.index_dtype is not None and plain and call.x.size >= tuning.SMALLEST_TUNED


def _may_redo(call: Call) -> bool:
    """Tells whether to square a materialized input unscaled, and redo it if that was inexact."""
    stored = call.origin is Origin.STORED and not call.partitioned
    return call.reduction.order == 2 and stored and call.x.size >= tuning.SMALLEST_TUNED


def _seeks_nan(call: Call) -> bool:
    """Tells whether the formula takes a second pass, for a NaN that XLA's maximum may drop."""
    floating = jnp.issubdtype(call.x.dtype, jnp.floating)
    alone = call.reduction.picks and call.index_dtype is None
    return floating and alone and not extremes.XLA_KEEPS_NAN


def _fits_double(call: Call) -> bool:
    """Tells whether the terms are integer powers that float64 holds with precision to spare."""
    powers = call.reduction.order in {*range(-7, 8)} - {0, 1}
    masked_mean = call.reduction.centered and call.where is not None
    return powers and accumulation_dtype(call.dtype) == jnp.float32 and not masked_mean


def forward(call: Call) -> tuple[Array, ...]:
    """Returns (values,) or (values, indices)."""
    x, reduction, axes = call.x, call.reduction, call.axes
    if _may_redo(call):
        return (_from_moments(call).squeeze(axes).astype(call.dtype),)
    if not reduction.picks:
        return (_in_double(x, call.where, reduction, axes).astype(call.dtype),)
    if _is_plain_search(call):
        values, indices = _plain_search(reduction.lift(x), reduction, axes)
        return saturate(values, call.dtype), indices.astype(call.index_dtype)
    where = extremes.taking_part(x, call.where, call.propagate_nan)
    values, _ = extremes.search(reduction, reduction.lift(x), where, axes, jnp.int32)
    return (saturate(values, call.dtype),)


def _plain_search(keys: Array, reduction: Reduction, axes: tuple[int, ...]) -> extremes.Candidates:
    first, stop = axes[0], axes[0] + len(axes)
    keys = lax.collapse(jnp.moveaxis(keys, axes, range(first, stop)), first, stop)
    at = keys.argmax(first) if reduction.operator == LARGEST else keys.argmin(first)
    if extremes.XLA_KEEPS_NAN:
        return extremes.extreme(keys, reduction, (first,)).squeeze(first), at
    return extremes.search(reduction, keys, None, (first,), jnp.int32)[0], at  # As `_seeks_nan`.


def _from_moments(call: Call) -> Array:
    x, reduction = call.x.astype(accumulation_dtype(call.x.dtype, call.dtype)), call.reduction
    unit, _, _, total = moments(x, call.where, call.axes, reduction.centered)
    n, size = count(x, call.where, call.axes), 1 / unit
    total = nan_unless(n > 0, total) if reduction.averaged else total * n
    return jnp.sqrt(total) * size if reduction.takes_root else total * size * size


def _in_double(x: Array, where: Array | None, reduction: Reduction, axes: tuple[int, ...]) -> Array:
    """Takes the plain formula in float64, which needs no pass to find a scale."""
    with jax.enable_x64(True):
        x = x.astype(jnp.float32)
        if not reduction.centered:
            terms = masked(reduction.lift(x.astype(jnp.float64)), where)
            return reduction.finish(terms.sum(axes)).astype(jnp.float32)
        # Negating one pass keeps the two from sharing a float64 array that XLA might materialize.
        mean = -average((-x).astype(jnp.float64), None, axes)
        variance = average(reduction.lift(x.astype(jnp.float64) - mean), None, axes)
        variance -= jnp.square(mean * _NO_DEVIATION)
        variance = (variance + abs(variance)) / 2  # A select would split XLA's fusion.
        return reduction.finish(variance).astype(jnp.float32).squeeze(axes)


PASSES = Passes(Call, forward, unsupported_reason=unsupported_reason)
