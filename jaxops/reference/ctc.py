"""CTC's textbook recursions, on `log_probs` [B, T, C], `labels` [B, U] and the two lengths [B].

A path's state is a position in the labels, with a blank before, between and after them. Each step
subtracts its largest score, as in the CRF.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.sharding import vary_like
from jaxops.numerics.logsumexp import finite_max, log_sum_exp


def log_likelihood(
    *, log_probs: Array, labels: Array, lengths: Array, label_lengths: Array, blank: int
) -> tuple[Array]:
    """Returns the logarithm of the sum over all paths, [B]."""

    def total(choices: Array) -> tuple[Array, None]:
        return log_sum_exp(choices, axis=0), None

    ends, shifts, _ = _forward(log_probs, _classes(labels, blank), lengths, label_lengths, total)
    return (shifts + log_sum_exp(ends, axis=1),)


def best_path(
    *, log_probs: Array, labels: Array, lengths: Array, label_lengths: Array, blank: int
) -> tuple[Array, Array]:
    """Returns the best path's classes [B, T], and whether it exists [B].

    It stores one byte for each state.
    """

    def best(choices: Array) -> tuple[Array, Array]:
        stay, step, skip = choices
        top = jnp.maximum(stay, jnp.maximum(step, skip))
        return top, jnp.where(stay == top, 0, jnp.where(step == top, 1, 2)).astype(jnp.int8)

    def back(state: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        moved = jnp.take_along_axis(now[0], state[:, None], 1, mode="clip")[:, 0]
        return jnp.where(now[1] < lengths, state - moved, state), state

    classes = _classes(labels, blank)
    ends, _, moves = _forward(log_probs, classes, lengths, label_lengths, best)
    last = ends.argmax(1).astype(jnp.int32)
    _, states = lax.scan(back, last, (moves, jnp.arange(moves.shape[0])), reverse=True)
    return jnp.take_along_axis(classes, states.T, 1, mode="clip"), ends.max(1) != -jnp.inf


def _classes(labels: Array, blank: int) -> Array:
    return lax.pad(labels, labels.dtype.type(blank), [(0, 0, 0), (1, labels.shape[1] != 0, 1)])


def _forward(
    log_probs: Array, classes: Array, lengths: Array, label_lengths: Array, combine: Any
) -> tuple[Array, Array, Any]:
    """Returns the final states' scores, the total shift, and each step's second result."""
    state, last = jnp.arange(classes.shape[1]), 2 * label_lengths[:, None]

    def earlier(x: Array, n: int, fill: float) -> Array:
        return jnp.pad(x, [(0, 0), (n, 0)], constant_values=fill)[:, :-n]

    may_skip = classes != earlier(classes, 2, -1)

    def step(alpha: Array, now: tuple[Array, Array]) -> tuple[Array, Any]:
        skip = jnp.where(may_skip, earlier(alpha, 2, -jnp.inf), -jnp.inf)
        new, kept = combine(jnp.stack([alpha, earlier(alpha, 1, -jnp.inf), skip]))
        new += jnp.take_along_axis(now[0], classes, 1, mode="clip")
        new, valid = jnp.where(state <= last, new, -jnp.inf), (now[1] < lengths)[:, None]
        shift = jnp.where(valid, finite_max(new, axis=1), 0)
        return jnp.where(valid, new - shift, alpha), (shift[:, 0], kept)

    first = jnp.broadcast_to(jnp.where(state == 0, 0, -jnp.inf), classes.shape)
    first = vary_like(first.astype(log_probs.dtype), log_probs)
    steps = log_probs.swapaxes(0, 1), jnp.arange(log_probs.shape[1])
    alpha, (shifts, kept) = lax.scan(step, first, steps)
    return jnp.where((state == last) | (state == last - 1), alpha, -jnp.inf), shifts.sum(0), kept
