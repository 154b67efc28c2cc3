"""The rules for ties, NaN and indices that all implementations of min and max share."""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.casts import nan_unless
from jaxops.core.sharding import vary_like
from jaxops.numerics.moments import masked
from jaxops.numerics.reductions import LARGEST, Reduction

# Terms, and their positions.
Candidates: TypeAlias = tuple[Array, Array]
# Older versions of XLA:CPU can drop a NaN in the minimum or maximum of a large array.
XLA_KEEPS_NAN = jax.__version_info__ >= (0, 12)


def extreme(terms: Array, reduction: Reduction, axes: tuple[int, ...]) -> Array:
    """Returns the minimum or maximum, with keepdims. NaN propagates."""
    identity = reduction.identity(terms.dtype)
    best = reduction.operator.along(terms, axes, keepdims=True, initial=identity)
    if XLA_KEEPS_NAN or not jnp.issubdtype(terms.dtype, jnp.floating):
        return best
    return nan_unless(~jnp.isnan(terms).any(axes, keepdims=True), best)


def holds(reduction: Reduction, a: Array, b: Array) -> Array:
    """Tells where `a` is at least as extreme as `b`."""
    return ((a >= b) if reduction.operator == LARGEST else (a <= b)) | (a != a)


def better(reduction: Reduction, left: Candidates, right: Candidates) -> Candidates:
    """Selects the more extreme candidate elementwise. Ties go to the lower position."""
    (a, i), (b, j) = left, right
    keep = holds(reduction, a, b) & (~holds(reduction, b, a) | (i < j))
    return jnp.where(keep, a, b), jnp.where(keep, i, j)


def first_winner(reduction: Reduction, candidates: Candidates, axes: tuple[int, ...]) -> Candidates:
    """Finds the first extreme in one pass. The largest position means none, and becomes -1."""
    terms, at = candidates
    nowhere = at.dtype.type(jnp.iinfo(at.dtype).max)
    start = jnp.asarray(reduction.identity(terms.dtype)), jnp.asarray(nowhere)
    candidates, start = vary_like((candidates, start))
    best, at = lax.reduce(candidates, start, lambda a, b: better(reduction, a, b), axes)
    return best, jnp.where(at == nowhere, -1, at)


def search(
    reduction: Reduction, terms: Array, where: Array | None, axes: tuple[int, ...], dtype: Any
) -> Candidates:
    """Returns the extreme values and their positions, of dtype `dtype`, without the axes."""
    at = masked(positions(terms.shape, axes, dtype), where, jnp.iinfo(dtype).max)
    terms = masked(terms, where, reduction.identity(terms.dtype))
    return first_winner(reduction, (terms, jnp.broadcast_to(at, terms.shape)), axes)


def taking_part(x: Array, where: Array | None, propagate_nan: bool) -> Array | None:
    """Returns `where`, also masking NaNs unless they propagate. None means no mask."""
    if propagate_nan or not jnp.issubdtype(x.dtype, jnp.floating):
        return where
    return ~jnp.isnan(x) if where is None else where & ~jnp.isnan(x)


def positions(shape: tuple[int, ...], axes: tuple[int, ...], dtype: Any) -> Array:
    """Numbers the elements of a slice in row-major order. The other axes have size 1."""
    slice_shape = [n if a in axes else 1 for a, n in enumerate(shape)]
    return jnp.arange(math.prod(slice_shape), dtype=dtype).reshape(slice_shape)
