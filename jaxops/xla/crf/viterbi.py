"""Viterbi's algorithm."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.backends import Passes
from jaxops.core.casts import nan_unless
from jaxops.numerics.logsumexp import finite_max
from jaxops.xla import tuning


class Call(NamedTuple):
    """The operands, and their target."""

    emissions: Array
    valid: Array
    transitions: Array
    start: Array
    end: Array
    on_cpu: bool


def forward(call: Call) -> tuple[Array, Array]:
    """Returns the best tags [B, T], arbitrary where not valid, and their score [B].

    The forward loop keeps maxima alone, since an argmax is many times slower. The way back redoes
    the same sums for the one tag chosen, which is N of them and not N * N.
    """
    emissions, valid, transitions, start, end, on_cpu = call

    def step(carry: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[Any, Any]:
        (message, last), (emission, valid) = carry, now
        alpha = message + emission
        shift = finite_max(alpha, axis=1)
        alpha = lax.optimization_barrier(alpha - shift) if on_cpu else alpha - shift
        sent = _max_plus(alpha, transitions, on_cpu)
        return (jnp.where(valid, sent, message), jnp.where(valid, alpha, last)), (alpha, shift)

    def back(onward: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        alpha, valid = now
        sums = alpha + onward
        tag = jnp.where(sums == sums.max(1, keepdims=True), all_tags, all_tags[-1]).min(1)
        return jnp.where(valid, into.at[tag].get(mode="promise_in_bounds"), onward), tag

    into, all_tags, valid = transitions.T, jnp.arange(len(transitions)), valid.T[:, :, None]
    first = jnp.broadcast_to(start, emissions[:, 0].shape)
    (_, last), (alphas, shifts) = lax.scan(step, (first, first), (emissions.swapaxes(0, 1), valid))
    _, tags = lax.scan(back, jnp.broadcast_to(end, first.shape), (alphas, valid), reverse=True)
    spoilt = jnp.isnan(transitions).any() & (valid.sum((0, 2)) > 1)
    spoilt |= (valid & jnp.isnan(alphas)).any((0, 2))
    score = jnp.where(valid, shifts, 0).sum((0, 2)) + (last + end).max(1)
    return tags.T, nan_unless(~spoilt, score)


def _max_plus(alpha: Array, transitions: Array, on_cpu: bool) -> Array:
    """Returns `max_i(alpha[:, i] + transitions[i])`, and may drop a NaN."""
    if not on_cpu or len(transitions) > tuning.UNROLLED_TAGS:
        return (alpha[:, :, None] + transitions).max(1)
    sums = [alpha[:, i, None] + transitions[i] for i in range(len(transitions))]
    # This select is one x86 instruction, where a maximum that keeps NaN is several.
    return functools.reduce(lambda a, b: jnp.where(a > b, a, b), sums)


PASSES = Passes(Call, forward)
