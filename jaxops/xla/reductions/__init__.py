"""The reductions for which XLA:CPU's own lowering is far from the speed of memory."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.backends import Passes
from jaxops.core.casts import saturate
from jaxops.core.origin import Origin
from jaxops.numerics import extremes
from jaxops.numerics.moments import count, masked
from jaxops.numerics.reductions import MEAN, MULTIPLY, SUM, Reduction
from jaxops.xla import tuning
from jaxops.xla.reductions import folding, positions, squares

# XLA sums these at full speed as long as there is no mask. Others it first copies to a wider type.
_SUMMED_WELL = ("bfloat16", "float32", "float64", "complex64", "complex128")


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

    @property
    def is_at_hand(self) -> bool:
        """Whether `x` may be read in any order and more than once at no cost in memory."""
        return self.origin is Origin.STORED and not self.partitioned

    @property
    def may_fold(self) -> bool:
        """Whether an extreme may be folded: XLA shards no fold, and stores what one leaves."""
        long = max(self.x.shape[a] for a in self.axes) >= tuning.SHORTEST_COMPUTED
        return self.is_at_hand or (self.origin is Origin.DERIVED and long and not self.partitioned)


def unsupported_reason(call: Call) -> str | None:
    """Returns why the formula should run instead, or None."""
    x, reduction = call.x, call.reduction
    if not call.on_cpu:
        return "its forms are tuned for a CPU"
    # Under `vmap` a small input may be a huge one.
    small = x.size < tuning.SMALLEST_TUNED and not _formula_stores_its_input(call)
    if small or not 1 < math.prod(x.shape[a] for a in call.axes) < 2**31:
        return "the formula is as fast at this size"
    if reduction.operator == MULTIPLY and jnp.issubdtype(call.dtype, jnp.inexact):
        return "in another order, a partial product could leave the range"
    if _formula_is_as_fast(call):
        return "the formula is as fast, and XLA can fuse it with its neighbours"
    if call.index_dtype is not None or squares.fits_double(reduction, call.dtype):
        return None
    if call.partitioned:
        return "a reduced axis may be sharded, and folding would gather it"
    if not _formula_stores_its_input(call) and not (
        call.may_fold if reduction.picks else call.is_at_hand
    ):
        return "folding would store an input that the formula computes as it reads"
    return None


def _formula_stores_its_input(call: Call) -> bool:
    """Tells whether it takes two passes, for a scale or for NaN, that an older XLA keeps apart."""
    seeks_nan = call.reduction.picks and jnp.issubdtype(call.x.dtype, jnp.floating)
    twice = seeks_nan or squares.fits_double(call.reduction, call.dtype)
    return twice and call.index_dtype is None and not tuning.XLA_FUSES_PASSES


def _formula_is_as_fast(call: Call) -> bool:
    x, reduction, unmasked = call.x, call.reduction, call.where is None
    if reduction in (SUM, MEAN):
        return unmasked and x.dtype.name in _SUMMED_WELL
    if reduction.centered:
        return not unmasked
    if reduction.picks and reduction.order is None and call.index_dtype is None:
        # XLA is at its best along rows of float32 that are too short to fold well.
        along_rows = folding.along_short_rows(x, call.axes) and x.dtype == jnp.float32
        return along_rows and unmasked and call.propagate_nan and extremes.XLA_KEEPS_NAN
    return (
        reduction.takes_root
        and reduction.order != 2
        and not squares.fits_double(reduction, call.dtype)
    )


def forward(call: Call) -> tuple[Array, ...]:
    """Returns (values,) or (values, indices)."""
    reduction, dtype = call.reduction, call.dtype
    shape = [n for a, n in enumerate(call.x.shape) if a not in call.axes]
    x, where, axes = folding.merge_axes(call.x, call.where, call.axes)
    stored = call.origin is Origin.STORED
    found: list[Array] = []
    if call.index_dtype is not None:
        values, *found = _with_index(call, x, where, axes)
    elif reduction.picks and not call.may_fold:
        values, _ = _with_index(call._replace(index_dtype=jnp.int32), x, where, axes)
    elif squares.fits_double(reduction, dtype) and not (reduction.order == 2 and call.is_at_hand):
        values = squares.in_double(call.x, call.where, reduction, call.axes)
    elif reduction.centered:
        values = squares.spread(x, axes, reduction.takes_root, accumulation_dtype(x.dtype, dtype))
    elif reduction.order == 2:
        values = squares.norm(x, where, axes, accumulation_dtype(x.dtype, dtype))
    else:
        values = fold_values(x, where, reduction, axes, dtype, call.propagate_nan, stored)
    indices = [i.reshape(shape).astype(call.index_dtype) for i in found]
    # Of magnitudes, which are unsigned, that of the most negative integer does not fit.
    cast = saturate if jnp.issubdtype(dtype, jnp.integer) else jnp.astype
    return cast(values.reshape(shape), dtype), *indices


def _with_index(
    call: Call, x: Array, where: Array | None, axes: tuple[int, ...]
) -> extremes.Candidates:
    """Takes the operands with their axes merged."""
    plain = where is None and call.propagate_nan
    if call.may_fold and (not plain or positions.folds_well(x.shape, axes)):
        stored = call.origin is Origin.STORED
        return positions.by_folding(x, where, call.reduction, axes, call.propagate_nan, stored)
    if plain and call.is_at_hand:
        return positions.by_search(x, call.reduction, axes)
    where = extremes.taking_part(call.x, call.where, call.propagate_nan)
    terms = call.reduction.lift(call.x)
    return extremes.search(call.reduction, terms, where, call.axes, call.index_dtype)


def fold_values(
    x: Array,
    where: Array | None,
    reduction: Reduction,
    axes: tuple[int, ...],
    dtype: Any,
    propagate_nan: bool = True,
    stored: bool = True,
) -> Array:
    """Returns a reduction without indices, keeping the axes, in the type that it accumulates in."""
    identity = reduction.identity(reduction.terms(jnp.zeros((), x.dtype), dtype).dtype)

    def pick(a: Array, b: Array) -> Array:
        # Fewer instructions than `maximum`, which orders the signs of zero too.
        return jnp.where(extremes.holds(reduction, a, b), a, b)

    def read(part: folding.Part) -> Array:
        elements = part.take(x)
        mask = extremes.taking_part(elements, part.take_mask(where), propagate_nan)
        return masked(reduction.terms(elements, dtype), mask, identity)

    step = pick if reduction.picks else reduction.operator.pair
    total = folding.fold(step, x, axes, identity, read, stored)
    return total / count(x.astype(total.dtype), where, axes) if reduction.averaged else total


PASSES = Passes(Call, forward, unsupported_reason=unsupported_reason)
