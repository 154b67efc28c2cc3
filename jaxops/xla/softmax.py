"""Softmax, log-softmax and log-sum-exp, and their backward pass, arranged for XLA's fusions.

A select on an array of the input's size splits a fusion. So a slice of nothing but -inf is
handled by floors under its maximum and under its sum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.autodiff import Operands
from jaxops.core.extremes import XLA_KEEPS_NAN, extreme
from jaxops.core.moments import masked
from jaxops.xla.passes import floored, separate_copies
from jaxops.xla.reductions import fold_values, folding

# From this size and length on, folding saves more than its extra passes cost.
_FOLDED_SIZE, _FOLDED_AXIS = 2**19, 16


class _Exponentials(NamedTuple):
    """`terms = exp(logits - peak)`, and their `total` over each slice."""

    logits: Array
    peak: Array
    terms: Array
    total: Array

    @property
    def empty(self) -> Array:
        """Marks the slices where nothing takes part. In any other the largest term is 1."""
        return self.total < 0.5


def forward(
    x: Array, where: Array | None, *, kind: str, axes: tuple[int, ...], on_cpu: bool
) -> tuple[Array]:
    """Returns the result of `kind`."""
    if kind == "logsumexp" and on_cpu and _folds_well(x, axes):
        return (_folded_logsumexp(x, where, axes),)
    e = _exponentials(x, where, axes, on_cpu)
    if kind == "logsumexp":
        # Less an infinite peak, the terms are NaN.
        peak = e.peak if XLA_KEEPS_NAN else extreme(e.logits, True, axes, -jnp.inf)
        y = jnp.where(peak == jnp.inf, jnp.inf, e.peak + jnp.log(e.total))
        return (jnp.where(e.empty, -jnp.inf, y).squeeze(axes),)
    if kind == "softmax":
        return (masked(e.terms / e.total, where).astype(x.dtype),)
    return (masked(e.logits - e.peak - jnp.log(e.total), where, -jnp.inf).astype(x.dtype),)


def backward(
    operands: Operands,
    outputs: Sequence[Array],
    cotangents: Operands,
    *,
    wanted: tuple[bool, ...],
    kind: str,
    axes: tuple[int, ...],
    on_cpu: bool,
) -> Operands:
    """Returns the gradient of `x`."""
    (x, where), (y,), (dy,) = operands, outputs, cotangents
    assert x is not None
    assert dy is not None
    e = _exponentials(x, where, axes, on_cpu)
    dy = dy.astype(e.total.dtype)
    if kind == "softmax":
        dy = masked(dy, where)
        # A result in half precision is too coarse to serve.
        p = y if y.dtype == dy.dtype else e.terms / e.total
        dx = p * (dy - (p * dy).sum(axes, keepdims=True))
    else:
        is_log = kind == "log_softmax"
        dy = masked(dy, where) if is_log else jnp.expand_dims(dy, axes)
        share = (dy.sum(axes, keepdims=True) if is_log else dy) / e.total
        rows = e.peak, masked(share, ~e.empty), (~e.empty).astype(dy.dtype)
        x, (peak, share, live) = next(separate_copies((x, rows), on_cpu))
        dx = jnp.exp(masked(x.astype(dy.dtype), where, -jnp.inf) - peak) * share
        dx = dy * live - dx if is_log else dx
    return masked(dx, where).astype(x.dtype), None


def _folds_well(x: Array, axes: tuple[int, ...]) -> bool:
    """XLA's own kernel is faster along rows that stay in cache."""
    large = x.size >= _FOLDED_SIZE and any(x.shape[a] >= _FOLDED_AXIS for a in axes)
    return large and not folding.along_short_rows(x, axes)


def _folded_logsumexp(x: Array, where: Array | None, axes: tuple[int, ...]) -> Array:
    shape = [n for a, n in enumerate(x.shape) if a not in axes]
    x, where, axes = folding.merge_axes(x, where, axes)
    wide = accumulation_dtype(x.dtype)
    peak = jnp.maximum(fold_values(x, where, "max", axes, True, wide), jnp.finfo(wide).min)
    x, where, peak = next(separate_copies((x, where, peak), on_cpu=True))

    def read(part: folding.Part) -> Array:
        logits = masked(part.take(x).astype(wide), part.take_mask(where), -jnp.inf)
        return jnp.exp(logits - part.take(peak))

    total = folding.fold(jnp.add, x, axes, 0, read)
    return jnp.where(peak == jnp.inf, jnp.inf, peak + jnp.log(total)).reshape(shape)


def _exponentials(
    x: Array, where: Array | None, axes: tuple[int, ...], on_cpu: bool
) -> _Exponentials:
    x = next(separate_copies(x, on_cpu))  # Hides a concatenation from `floored`.
    logits = masked(x.astype(accumulation_dtype(x.dtype)), where, -jnp.inf)
    limits = jnp.finfo(logits.dtype)
    peak = floored(lax.max, logits, axes, limits.min, on_cpu)
    terms = jnp.exp(logits - peak)
    return _Exponentials(logits, peak, terms, floored(lax.add, terms, axes, limits.tiny, on_cpu))
