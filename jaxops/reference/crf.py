"""The textbook recursions of a linear-chain CRF, on emissions [B, T, N] and flags `valid` [B, T].

Each step subtracts its largest score, or the running scores would grow and lose precision.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.casts import nan_unless
from jaxops.numerics.logsumexp import finite_max, log_sum_exp


def best_path(
    *, emissions: Array, valid: Array, transitions: Array, start: Array, end: Array
) -> tuple[Array, Array]:
    """Returns the best tags [B, T], arbitrary where not valid, and their score [B]."""
    alphas, shifts, last = _forward(emissions, valid, transitions, start, _largest)

    def back(onward: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        alpha, valid = now
        tag = (alpha + onward).argmax(1)
        return jnp.where(valid[:, None], transitions.T[tag], onward), tag

    _, tags = lax.scan(back, jnp.broadcast_to(end, last.shape), (alphas, valid.T), reverse=True)
    return tags.T, shifts.sum(1) + (last + end).max(1)


def _largest(x: Array, axis: int) -> Array:
    if x.shape[axis] > 16:
        return x.max(axis)
    # On so short an axis, XLA:CPU's own maximum takes several times longer.
    lowest = x.dtype.type(-jnp.inf)
    return lax.reduce(x, lowest, lambda a, b: jnp.where((a > b) | (a != a), a, b), (axis,))


def best_paths(
    *, emissions: Array, valid: Array, transitions: Array, start: Array, end: Array, count: int
) -> tuple[Array, Array]:
    """Returns the `count` best paths [B, count, T] and their scores [B, count].

    A state is a tag and the rank of a path among those that end in it, as `tag * count + rank`.
    """
    batch, tags = emissions.shape[0], len(transitions)
    by_state = functools.partial(jnp.repeat, repeats=count, axis=-1)

    def step(carry: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[Any, Any]:
        (arriving, last), (emission, valid) = carry, now
        alpha = arriving + by_state(emission)
        shift = finite_max(alpha, axis=1)
        sent, sources = lax.top_k((alpha - shift)[:, None] + by_state(transitions.T), count)
        new = lax.collapse(sent, 1), alpha - shift
        carry = jnp.where(valid, new[0], arriving), jnp.where(valid, new[1], last)
        return carry, (lax.collapse(sources, 1), shift, jnp.isnan(alpha).any(1, keepdims=True))

    def back(carry: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[Any, Array]:
        (later, begun), (sources, valid) = carry, now
        state = jnp.where(valid & begun, jnp.take_along_axis(sources, later, 1), later)
        return (state, begun | valid), state // count

    first = jnp.where(jnp.arange(tags * count) % count == 0, by_state(start), -jnp.inf)
    first, flags = jnp.broadcast_to(first, (batch, tags * count)), valid.T[:, :, None]
    (_, last), (sources, shifts, nans) = lax.scan(
        step, (first, first), (emissions.swapaxes(0, 1), flags)
    )
    scores, states = lax.top_k(last + by_state(end), count)
    _, paths = lax.scan(back, (states, jnp.zeros_like(flags[0])), (sources, flags), reverse=True)
    # A top-k may drop a NaN.
    spoilt = (flags & nans).any(0) | jnp.isnan(end).any()
    spoilt |= jnp.isnan(transitions).any() & (flags.sum(0) > 1)
    scores += jnp.where(flags, shifts, 0).sum(0)
    return paths.transpose(1, 2, 0), nan_unless(~spoilt, scores)


def summed_paths(
    *,
    emissions: Array,
    valid: Array,
    transitions: Array,
    start: Array,
    end: Array,
    marginals: bool,
) -> tuple[Array, ...]:
    """Returns the logarithm of the sum over all paths, as a term for each step and a last one.

    With `marginals` it returns the marginals instead, which are that logarithm's gradient.
    """

    def terms(emissions: Array) -> tuple[Array, Array]:
        _, shifts, last = _forward(emissions, valid, transitions, start, log_sum_exp)
        return shifts, log_sum_exp(last + end, axis=1)

    if not marginals:
        return terms(emissions)
    return (jax.grad(lambda emissions: terms(emissions)[1].sum())(emissions),)


def _forward(
    emissions: Array, valid: Array, transitions: Array, start: Array, combine: Any
) -> tuple[Array, Array, Array]:
    """Returns each step's scores [T, B, N], its shift [B, T], and the last valid scores."""

    def step(carry: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[Any, Any]:
        (arriving, last), (emission, valid) = carry, now
        shift = finite_max(arriving + emission, axis=1)
        alpha = arriving + emission - shift
        sent = combine(alpha[:, :, None] + transitions, axis=1)
        return (jnp.where(valid, sent, arriving), jnp.where(valid, alpha, last)), (alpha, shift)

    first = jnp.broadcast_to(start, emissions[:, 0].shape)
    steps = emissions.swapaxes(0, 1), valid.T[:, :, None]
    (_, last), (alphas, shifts) = lax.scan(step, (first, first), steps)
    return alphas, jnp.where(valid, shifts[:, :, 0].T, 0), last


def trellis(*, emissions: Array, transitions: Array, start: Array, lowest: float) -> list[Array]:
    """Returns Paddle's scores and best previous tags, [B, T, N]. No maximum is below `lowest`."""

    def step(carry: tuple[Array, Array], scores: Array) -> tuple[Any, Any]:
        alpha = carry[0] + scores
        sums = alpha[:, :, None] + transitions
        sums = jnp.where(sums > lowest, sums, lowest)
        track = sums.argmax(1)
        return (jnp.take_along_axis(sums, track[:, None], 1)[:, 0], track), (alpha, carry[1])

    start = jnp.broadcast_to(start, (emissions.shape[0], emissions.shape[2]))
    first = start, jnp.full_like(start, -1, int)
    return [y.swapaxes(0, 1) for y in lax.scan(step, first, emissions.swapaxes(0, 1))[1]]
