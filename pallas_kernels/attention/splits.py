"""Shares a query's keys among several blocks, to fill the GPU, and joins their results in XLA."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention import softmax
from pallas_kernels.attention.engine import Index, divide

# Two blocks fit a multiprocessor's shared memory at head size 128.
_BLOCKS_PER_MULTIPROCESSOR = 2
# A split writes as many bytes as one step reads, so it should take several steps.
_LEAST_STEPS = 4
# Unrolled, the join is one launch, but each split adds to the time that it takes to compile.
_MOST_UNROLLED = 40


def count_splits(blocks: int, steps: int, multiprocessors: int) -> int:
    """Returns how many splits each of so many blocks gets, which take at most so many steps."""
    return max(
        1, min(_BLOCKS_PER_MULTIPROCESSOR * multiprocessors // blocks, steps // _LEAST_STEPS)
    )


def own_steps(steps: Index, split: Index, splits: int) -> tuple[Any, Array]:
    """Returns a split's first step, and its number of them.

    The splits share the steps in range, not the whole cache, so all have work at any position.
    """
    share, _ = divide(steps + splits - 1, splits)
    return split * share, jnp.clip(steps - split * share, 0, share)


def join(totals: Array, peaks: Array, masses: Array, sinks: Array | None) -> tuple[Array, Array]:
    """Takes the splits along the first axis. Returns the output and the log-sum-exp."""
    if len(totals) > _MOST_UNROLLED:
        peak = peaks.max(0, keepdims=True)
        shares = jnp.exp(peaks - softmax.finite_origin(peak))
        total, mass = (x.sum(0)[None] for x in (totals * shares[..., None], masses * shares))
        totals, peaks, masses = total, peak, mass
    # XLA would compute each row's weights in launches of their own, unless they are shaped like the
    # output. An element whose total is NaN comes out NaN anyway.
    spread_peaks = jnp.where(jnp.isnan(totals), totals, peaks[..., None])
    spread_sinks = None if sinks is None else sinks[..., None]
    weights, _ = _merge(spread_peaks, masses[..., None], spread_sinks)
    out = _sum([total * weight for total, weight in zip(totals, weights, strict=True)])
    return jnp.where(_sum(list(masses))[..., None] == 0, 0, out), _merge(peaks, masses, sinks)[1]


def _merge(peaks: Array, masses: Array, sinks: Array | None) -> tuple[list[Array], Array]:
    """Returns each split's weight, and the log-sum-exp. Unlike a reduction, all of it fuses."""
    peak = functools.reduce(jnp.maximum, list(peaks))
    origin = softmax.finite_origin(peak)
    shares = [jnp.exp(own - origin) for own in peaks]
    mass = _sum([own * share for own, share in zip(masses, shares, strict=True)])
    factor, lse = softmax.normalizer(peak, mass, sinks)
    return [share * factor for share in shares], lse


def _sum(terms: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, terms)
