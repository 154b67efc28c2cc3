"""The per-row statistics of logits that every cross-entropy variant is computed from."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Statistics(NamedTuple):
    """A row's statistics. They stay separate, since adding them to a peak of 1e8 would lose them.

    In an ignored row they are finite but meaningless.

    Attributes:
        peak: the largest logit. It is treated as a constant, so the next two carry the derivatives.
        log_total: the log-sum-exp minus the peak.
        picked: the label's logit, or 0 if the label lies outside this part of the row.
        shortfall: the mean of `peak - logit`, or 0 without label smoothing.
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
    """Moves the tokens that are not ignored to the front, in order, and pads to a `multiple`."""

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
    """Combines the statistics of equal shards of each row, across the given mesh axes."""
    part = Statistics(*own)
    peak = lax.pmax(part.peak, axes)
    rise = peak - part.peak
    return Statistics(
        peak,
        jnp.log(lax.psum(jnp.exp(part.log_total - rise), axes)),
        lax.psum(part.picked, axes),
        lax.pmean(part.shortfall + rise, axes),
    )
