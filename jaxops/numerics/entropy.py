"""The statistics of a row of logits from which every cross-entropy follows."""

from collections.abc import Sequence
from typing import NamedTuple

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
