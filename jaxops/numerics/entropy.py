"""The statistics of a row of logits from which every cross-entropy follows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Statistics(NamedTuple):
    """They are kept apart, since at a peak of 1e8 their sum would lose all but the peak.

    Each is finite, and of no meaning, in a row that is ignored.

    Attributes:
        peak: the largest logit. It counts as a constant, so the next two carry the derivatives.
        log_total: the log-sum-exp less the peak.
        picked: the label's logit, or 0 if these logits are a part of the row that lacks it.
        shortfall: the mean of the peak less each logit, or 0 if there is no smoothing.
    """

    peak: Array
    log_total: Array
    picked: Array
    shortfall: Array


class Upstream(NamedTuple):
    """For each row, `[..., 1]`: the logits' gradient is `share * exp(z - peak) + each + picked`."""

    peak: Array
    share: Array
    each: Array | None
    picked: Array  # at the label alone


class Tokens:
    """Moves the tokens that count to the front, in order, and pads them to a `multiple`."""

    def __init__(self, labels: Array, multiple: int) -> None:
        counts, length = labels.ravel() >= 0, -(-labels.size // multiple) * multiple
        (self.order,) = jnp.nonzero(counts, size=length, fill_value=counts.size)
        self.count, self.shape = counts.sum(dtype=jnp.int32), labels.shape

    def packed(self, x: Array, fill: float = 0) -> Array:
        rows = x.reshape(math.prod(self.shape), *x.shape[len(self.shape) :])
        return rows.at[self.order].get(mode="fill", fill_value=fill)

    def unpacked(self, x: Array) -> Array:
        rows = jnp.zeros((math.prod(self.shape), *x.shape[1:]), x.dtype)
        return rows.at[self.order].set(x, mode="drop").reshape(*self.shape, *x.shape[1:])


def upstream(
    outputs: Sequence[Array], cotangents: Sequence[Any], size: int, smoothed: bool
) -> Upstream:
    """Reads the cotangents of the statistics of rows of `size` logits."""
    peak, log_total = (x[..., None] for x in outputs[:2])
    d = Statistics(*(jnp.zeros_like(peak) if c is None else c[..., None] for c in cotangents))
    each = -d.shortfall / size if smoothed else None
    return Upstream(peak, d.log_total * jnp.exp(-log_total), each, d.picked)


def capped(z: Array, cap: float | None) -> Array:
    """Applies the soft cap. A logit of -inf excludes its class, and stays as it is."""
    return z if cap is None else jnp.where(z == -jnp.inf, z, cap * jnp.tanh(z / cap))


def join_shards(own: Sequence[Array], axes: tuple[str, ...]) -> Statistics:
    """Joins the statistics of equal parts of each row, which lie along some axes of a mesh."""
    part = Statistics(*own)
    peak = lax.pmax(part.peak, axes)
    rise = peak - part.peak
    return Statistics(
        peak,
        jnp.log(lax.psum(jnp.exp(part.log_total - rise), axes)),
        lax.psum(part.picked, axes),
        lax.pmean(part.shortfall + rise, axes),
    )
