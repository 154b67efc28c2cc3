"""The textbook recursions of a linear-chain CRF, on emissions [B, T, N] and flags `valid` [B, T].

Each step takes out its largest score. The running scores would else outgrow their precision.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.chains import finite_max, log_sum_exp


def best_path(
    *, emissions: Array, valid: Array, transitions: Array, start: Array, end: Array
) -> tuple[Array, Array]:
    """Returns the best tags [B, T], arbitrary where not valid, and their score [B]."""
    alphas, shifts, last = _forward(emissions, valid, transitions, start, jnp.max)

    def back(onward: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        alpha, valid = now
        tag = (alpha + onward).argmax(1)
        return jnp.where(valid[:, None], transitions.T[tag], onward), tag

    _, tags = lax.scan(back, jnp.broadcast_to(end, last.shape), (alphas, valid.T), reverse=True)
    return tags.T, shifts.sum(1) + (last + end).max(1)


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

    With `marginals` it returns those instead: they are that logarithm's gradient.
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
    """Returns each step's scores [T, B, N], what it took out [B, T], and the last valid scores."""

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
