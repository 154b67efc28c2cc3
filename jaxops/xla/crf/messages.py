"""The forward algorithm, in memory linear in the number of tags.

A step's sum over previous tags can be one matmul of exponentiated scores. If the scores are widely
spread, terms underflow, and the caller then recomputes in log space.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.numerics.logsumexp import finite_max, log_sum_exp
from jaxops.xla.passes import largest_in_batch


class Call(NamedTuple):
    """The operands and the option of `reference.crf.summed_paths`."""

    emissions: Array
    valid: Array
    transitions: Array
    start: Array
    end: Array
    marginals: bool
    saving: bool = False

    @property
    def steps(self) -> tuple[Array, Array]:
        """The emissions [T, B, N] and the flags [T, B, 1]."""
        return self.emissions.swapaxes(0, 1), self.valid.T[:, :, None]

    @property
    def factors(self) -> Array:
        """The exponentiated transitions, divided by the largest one into each tag."""
        return jnp.exp(self.transitions - finite_max(self.transitions, axis=0))

    @property
    def least_sum(self) -> Any:
        """The smallest sum for which the terms that underflow are negligible."""
        return jnp.finfo(self.emissions.dtype).tiny ** 0.6


def product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def send_all(call: Call, by_products: bool, reverse: bool = False) -> tuple[Array, Array, Array]:
    """Runs the forward recursion, and returns three arrays.

    They are the message that reaches each step [T, B, N], the shift that the step subtracts [B, T],
    and the scores at the last valid step [B, N].
    """
    factors, tops, least = call.factors, finite_max(call.transitions, axis=0), call.least_sum

    def send(alpha: Array) -> Array:
        if not by_products:
            return log_sum_exp(alpha[:, :, None] + call.transitions, axis=1)
        sums = product(jnp.exp(alpha), factors)
        return jnp.where(sums < least, -jnp.inf, jnp.log(sums) + tops)

    def step(carry: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[Any, Any]:
        (message, last), (emission, valid) = carry, now
        alpha = message + emission
        shift = finite_max(alpha, axis=1)
        alpha = alpha - shift
        carry = jnp.where(valid, send(alpha), message), jnp.where(valid, alpha, last)
        return carry, (message, shift)

    first = jnp.broadcast_to(call.start, call.emissions[:, 0].shape)
    body: Callable[..., Any] = jax.checkpoint(step, prevent_cse=False)  # Avoids saving T * N * N.
    (_, last), (arrived, shifts) = lax.scan(body, (first, first), call.steps, reverse=reverse)
    return arrived, jnp.where(call.valid, shifts[:, :, 0].T, 0), last


def is_exact(call: Call, arrived: Array, reverse: bool = False) -> Array:
    """Tells for each sequence whether `send_all` by matmuls lost no path to underflow."""
    # The last step's message goes nowhere.
    edges = [(1, -1, 0) if reverse else (-1, 1, 0), (0, 0, 0), (0, 0, 0)]
    return has_no_path(call, arrived, lax.pad(arrived == -jnp.inf, False, edges))


def has_no_path(call: Call, arrived: Array, dropped: Array) -> Array:
    """Tells of each sequence whether its `dropped` sums [T, B, N] had no term at all."""
    allowed, dropped = (call.transitions > -jnp.inf).astype(arrived.dtype), call.steps[1] & dropped

    def step(t: Array, lost: Array) -> Array:
        paths = (arrived[t] + call.emissions[:, t] > -jnp.inf).astype(allowed.dtype) @ allowed
        return lost | (dropped[t] & (paths > 0)).any(1)

    steps = jnp.where(largest_in_batch(dropped), len(arrived), 0)
    return ~lax.fori_loop(0, steps, step, jnp.zeros_like(call.valid[:, 0]))
