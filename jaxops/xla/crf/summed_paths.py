"""The forward and the forward-backward algorithm, in memory linear in the number of tags."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.chains import finite_max, log_sum_exp


class Call(NamedTuple):
    """The operands and the option of `reference.crf.summed_paths`."""

    emissions: Array
    valid: Array
    transitions: Array
    start: Array
    end: Array
    marginals: bool


def forward(call: Call) -> tuple[Array, ...]:
    """Returns what the reference does."""
    emissions, valid, transitions, start, end, marginals = call
    before, shifts, last = _messages(emissions, valid, transitions, start)
    if not marginals:
        return jnp.where(valid, shifts, 0), log_sum_exp(last + end, axis=1)
    after = _messages(emissions, valid, transitions.T, end, reverse=True)[0]
    logits = jnp.where(valid[:, :, None], before + emissions + after, -jnp.inf)
    weights = jnp.exp(logits - finite_max(logits, axis=2))
    total = weights.sum(2, keepdims=True)
    return (weights / jnp.where(total == 0, 1, total),)


def _messages(
    emissions: Array, valid: Array, transitions: Array, start: Array, *, reverse: bool = False
) -> tuple[Array, Array, Array]:
    """Runs the forward algorithm in the log domain, where no range of scores can underflow.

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
