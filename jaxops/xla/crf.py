"""The recursions of a linear-chain CRF, on emissions [B, T, N] and flags `valid` [B, T].

Each carries a message: for every tag, the score of arriving there at the next valid step. The
first message is the start scores, and a step that is not valid passes its message on unchanged,
so no step is special.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# Up to this many tags, the maximum over previous tags is written out as elementwise maxima. They
# fuse into one vectorised loop, whose compile time grows with the number of tags.
_UNROLLED_TAGS = 64


def best_path(
    emissions: Array, valid: Array, transitions: Array, start: Array, end: Array
) -> tuple[Array, Array]:
    """Returns the best tags [B, T], arbitrary where not valid, and their score [B].

    The forward loop keeps maxima alone, since an argmax is many times slower. The way back redoes
    the same sums for the one tag chosen, which is N of them and not N * N.
    """

    def forward(carry: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[Any, Array]:
        (message, last), (emission, valid) = carry, now
        alpha = lax.optimization_barrier(message + emission)
        sent = _max_plus(alpha, transitions)
        return (jnp.where(valid, sent, message), jnp.where(valid, alpha, last)), alpha

    def back(onward: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        alpha, valid = now
        sums = alpha + onward
        tag = jnp.where(sums == sums.max(1, keepdims=True), all_tags, all_tags[-1]).min(1)
        return jnp.where(valid, into.at[tag].get(mode="promise_in_bounds"), onward), tag

    into, all_tags, valid = transitions.T, jnp.arange(len(transitions)), valid.T[:, :, None]
    first = jnp.broadcast_to(start, emissions[:, 0].shape)
    (_, last), alphas = lax.scan(forward, (first, first), (emissions.swapaxes(0, 1), valid))
    _, tags = lax.scan(back, jnp.broadcast_to(end, first.shape), (alphas, valid), reverse=True)
    spoilt = jnp.isnan(transitions).any() & (valid.sum((0, 2)) > 1)
    spoilt |= (valid & jnp.isnan(alphas)).any((0, 2))
    return tags.T, jnp.where(spoilt, jnp.nan, (last + end).max(1))


def _max_plus(alpha: Array, transitions: Array) -> Array:
    """Returns `max_i(alpha[:, i] + transitions[i])`, and may drop a NaN."""
    if len(transitions) > _UNROLLED_TAGS:
        return (alpha[:, :, None] + transitions).max(1)
    sums = [alpha[:, i, None] + transitions[i] for i in range(len(transitions))]
    # This select is one x86 instruction, where a maximum that keeps NaN is several.
    return functools.reduce(lambda a, b: jnp.where(a > b, a, b), sums)


def messages(
    emissions: Array, valid: Array, transitions: Array, start: Array, *, reverse: bool = False
) -> tuple[Array, Array, Array]:
    """Runs the forward algorithm in the log domain, where no range of scores can underflow.

    Each step takes out its largest score, so that precision does not decay with length.

    Returns:
        The message that reaches each step [B, T, N], the amount that each step takes out [B, T],
        and the scores at the last valid step [B, N].
    """

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Else a gradient keeps T * N * N.
    def step(carry: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[Any, Any]:
        (message, last), (emission, valid) = carry, now
        alpha = message + emission
        shift = finite_max(alpha, axis=1)
        alpha = alpha - shift
        sent = log_sum_exp(alpha[:, :, None] + transitions, axis=1)
        return (jnp.where(valid, sent, message), jnp.where(valid, alpha, last)), (message, shift)

    first = jnp.broadcast_to(start, emissions[:, 0].shape)
    steps = emissions.swapaxes(0, 1), valid.T[:, :, None]
    (_, last), (arrived, shifts) = lax.scan(step, (first, first), steps, reverse=reverse)
    return arrived.swapaxes(0, 1), shifts[:, :, 0].T, last


def finite_max(x: Array, axis: int) -> Array:
    """Returns a constant to subtract before `exp`: the maximum, or 0 where that is not finite."""
    largest = lax.stop_gradient(x).max(axis, keepdims=True)
    return jnp.where(jnp.isfinite(largest), largest, 0)


def log_sum_exp(x: Array, axis: int) -> Array:
    """Over nothing but -inf, gives -inf with derivatives of 0, at every order."""
    shift = finite_max(x, axis)
    total = jnp.exp(x - shift).sum(axis)
    empty = total == 0
    return jnp.where(empty, -jnp.inf, jnp.log(jnp.where(empty, 1, total)) + shift.squeeze(axis))
