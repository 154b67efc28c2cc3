"""Reduces the rows of `x` that share an id. A row whose id is out of range is ignored."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.autodiff import differentiated_as
from jaxops.core.casts import saturate
from jaxops.core.sharding import vary_like
from jaxops.core.tracing import with_current_settings
from jaxops.numerics.moments import masked
from jaxops.numerics.reductions import ADD, MAX, MIN, MULTIPLY, SUM, Reduction


def reduce(
    *,
    x: Array,
    ids: Array,
    reduction: Reduction,
    count: int,
    dtype: Any,
    in_order: bool,
    indexed: bool,
) -> tuple[Array, ...]:
    """Returns the `count` results in `dtype`, and if `indexed` the row of each."""
    scatter = functools.partial(_scatter, ids=ids, count=count, in_order=in_order)
    if reduction.order is not None and jnp.issubdtype(x.dtype, jnp.inexact):
        # A dropped NaN would spoil its own gradient.
        x = masked(x, _by_row((ids >= 0) & (ids < count), x))
        x = abs(x) if x.dtype.kind == "c" else x
    if reduction.takes_root:
        return (_norm(abs(SUM.terms(x, dtype)), ids, scatter).astype(dtype),)
    terms = reduction.terms(x, dtype)
    if indexed:
        at = _first_winners(lax.stop_gradient(terms), ids, reduction, scatter)
        none = jnp.full((1, *x.shape[1:]), reduction.identity(terms.dtype))
        rows = terms if x.shape[0] != 0 else none
        return _cast(
            jnp.where(at < 0, none, jnp.take_along_axis(rows, at, 0, mode="clip")), dtype
        ), at
    if reduction.operator == MULTIPLY and x.shape[0] != 0 and count:
        by_scatter = lambda x, ids: [_scatter(reduction, x, ids, count, in_order)]  # noqa: E731
        by_scan = with_current_settings(functools.partial(_products_by_scan, count=count))
        return (_cast(differentiated_as(by_scatter, by_scan)(terms, ids)[0], dtype),)
    totals = scatter(reduction, terms)
    if reduction.averaged:
        totals /= _by_row(scatter(SUM, jnp.ones_like(ids)).clip(1), x).astype(totals.dtype)
    return (_cast(totals, dtype),)


def _cast(x: Array, dtype: Any) -> Array:
    """The magnitude of the most negative integer does not fit its own dtype."""
    return saturate(x, dtype) if jnp.issubdtype(dtype, jnp.integer) else x.astype(dtype)


def _by_row(vector: Array, like: Array) -> Array:
    return jnp.expand_dims(vector, range(1, like.ndim))


def _scatter(reduction: Reduction, terms: Array, ids: Array, count: int, in_order: bool) -> Array:
    if reduction.operator == ADD and terms.dtype in (jnp.float32, jnp.complex64):
        return _sums(terms, ids, count, in_order)
    return _in_own_type(reduction, terms, ids, count, in_order)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _sums(terms: Array, ids: Array, count: int, in_order: bool) -> Array:
    """A scatter adds one row at a time, so its error in float32 grows with their number."""
    with jax.enable_x64(True):
        wide = terms.astype(jnp.promote_types(terms.dtype, jnp.float64))
        return _in_own_type(SUM, wide, ids, count, in_order).astype(terms.dtype)


@_sums.defjvp
def _(count: int, in_order: bool, operands: Any, tangents: Any) -> tuple[Array, Array]:
    # The tangent transposes to a gather, which needs no extra precision.
    rest = operands[1], count, in_order
    return _sums(operands[0], *rest), _in_own_type(SUM, tangents[0], *rest)


def _in_own_type(
    reduction: Reduction, terms: Array, ids: Array, count: int, in_order: bool
) -> Array:
    totals = vary_like(jnp.full((count, *terms.shape[1:]), reduction.identity(terms.dtype)), terms)
    combine = getattr(totals.at[ids], reduction.operator.name)
    return combine(terms, mode="drop", indices_are_sorted=in_order, wrap_negative_indices=False)


def _own(totals: Array, ids: Array) -> Array:
    """Gives each row its segment's total, or any number if it has no segment."""
    if totals.shape[0] == 0:
        return jnp.ones((ids.size, *totals.shape[1:]), totals.dtype)
    return totals.at[ids].get(mode="clip")


def _first_winners(terms: Array, ids: Array, reduction: Reduction, scatter: Any) -> Array:
    wins = (terms == _own(scatter(reduction, terms), ids)) | (terms != terms)
    nowhere = MIN.identity(jnp.int32)
    at = scatter(MIN, jnp.where(wins, _by_row(lax.iota(jnp.int32, ids.size), terms), nowhere))
    return jnp.where(at == nowhere, -1, at)


def _norm(magnitudes: Array, ids: Array, scatter: Any) -> Array:
    """Scales by the largest, so that no square leaves the range. At zero the gradient is zero."""
    scale, limits = scatter(MAX, lax.stop_gradient(magnitudes)), jnp.finfo(magnitudes.dtype)
    scale = jnp.where(jnp.isfinite(scale), scale.clip(limits.tiny**0.5, limits.max**0.75), 1)
    total = scatter(SUM, jnp.square(magnitudes / _own(scale, ids)))
    return jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total))) * scale


def _products_by_scan(terms: Array, ids: Array, count: int) -> list[Array]:
    """Returns segment products in a form that JAX can differentiate, even at zeros."""
    order = jnp.argsort(ids)
    terms, ids = masked(terms, _by_row((ids >= 0) & (ids < count), terms), 1)[order], ids[order]

    def join(a: Any, b: Any) -> Any:
        return b[0], masked(a[1], _by_row(a[0] == b[0], a[1]), 1) * b[1]

    running = lax.associative_scan(join, (ids, terms))[1]
    last = jax.ops.segment_max(lax.iota(jnp.int32, ids.size), ids, count)
    return [masked(running.at[last].get(mode="clip"), _by_row(last >= 0, terms), 1)]
