"""The forward and the forward-backward algorithm, in memory linear in the number of tags.

A step's sum over previous tags is one matrix product of exponentials. On widely spread scores
that loses terms to underflow, and then the call is made again in the log domain.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.chains import finite_max, log_sum_exp
from jaxops.xla.passes import redo_unless


class Call(NamedTuple):
    """The operands and the option of `reference.crf.summed_paths`, and their target."""

    emissions: Array
    valid: Array
    transitions: Array
    start: Array
    end: Array
    marginals: bool
    wanted: frozenset[str]


def forward(call: Call) -> tuple[Array, ...]:
    """Returns what the reference does."""
    results, exact = _results(call, by_products=True)
    return redo_unless(exact, results, functools.partial(twin, call))


def twin(call: Call) -> tuple[Array, ...]:
    """Does so in the log domain, where no range of scores can underflow."""
    return _results(call, by_products=False)[0]


def backward(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    """Returns the gradient of each wanted operand. Only the last output has one."""
    cotangent = jnp.zeros_like(outputs[-1]) if cotangents[-1] is None else cotangents[-1]

    def gradients(by_products: bool) -> tuple[dict[str, Array], Array]:
        def last_output(wanted: dict[str, Any]) -> tuple[Array, Array]:
            results, exact = _results(call._replace(**wanted), by_products)
            return results[-1], exact

        wanted = {name: getattr(call, name) for name in call.wanted}
        _, pull, exact = jax.vjp(last_output, wanted, has_aux=True)
        return pull(cotangent)[0], exact

    fast, exact = gradients(by_products=True)
    exact = exact.all() & jnp.isfinite(sum(x.sum() for x in fast.values()))
    return redo_unless(exact, fast, lambda: gradients(by_products=False)[0])


def _results(call: Call, by_products: bool) -> tuple[tuple[Array, ...], Array]:
    """Also tells of each sequence whether products were exact."""
    emissions, valid, transitions, start, end, marginals, _ = call
    messages = functools.partial(_messages, emissions, valid, by_products)
    before, shifts, last, exact = messages(transitions, start)
    if not marginals:
        return (jnp.where(valid, shifts, 0), log_sum_exp(last + end, axis=1)), exact
    after, _, _, also_exact = messages(transitions.T, end, reverse=True)
    logits = jnp.where(valid[:, :, None], before + emissions + after, -jnp.inf)
    weights = jnp.exp(logits - finite_max(logits, axis=2))
    total = weights.sum(2, keepdims=True)
    return (weights / jnp.where(total == 0, 1, total),), exact & also_exact


def _messages(
    emissions: Array,
    valid: Array,
    by_products: bool,
    transitions: Array,
    start: Array,
    reverse: bool = False,
) -> tuple[Array, Array, Array, Array]:
    """Runs the forward algorithm.

    Returns:
        The message that reaches each step [B, T, N], the amount that each step takes out [B, T],
        the scores at the last valid step [B, N], and whether no product lost a term [B].
    """
    tops = finite_max(transitions, axis=0)
    factors, least = jnp.exp(transitions - tops), jnp.finfo(emissions.dtype).tiny ** 0.7

    def send(alpha: Array) -> Array:
        if not by_products:
            return log_sum_exp(alpha[:, :, None] + transitions, axis=1)
        # Beside a sum this large, the terms that underflow are too small to count.
        sums = jnp.matmul(jnp.exp(alpha), factors, precision=lax.Precision.HIGHEST)
        return jnp.where(sums < least, -jnp.inf, jnp.log(jnp.maximum(sums, least)) + tops)

    def step(carry: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[Any, Any]:
        (message, last), (emission, valid) = carry, now
        alpha = message + emission
        shift = finite_max(alpha, axis=1)
        alpha = alpha - shift
        sent = send(alpha)
        carry = jnp.where(valid, sent, message), jnp.where(valid, alpha, last)
        return carry, (message, shift, sent)

    first = jnp.broadcast_to(start, emissions[:, 0].shape)
    steps = emissions.swapaxes(0, 1), valid.T[:, :, None]
    # Else a gradient keeps T * N * N.
    body: Callable[..., Any] = step if by_products else jax.checkpoint(step, prevent_cse=False)
    (_, last), (arrived, shifts, sent) = lax.scan(body, (first, first), steps, reverse=reverse)
    # A sum that was too small is right if no path leads there.
    possible = (arrived + steps[0] > -jnp.inf).astype(factors.dtype)
    paths = possible @ (transitions > -jnp.inf).astype(factors.dtype)
    lost = jnp.where(steps[1] & (sent == -jnp.inf), paths, 0).sum((0, 2))
    return arrived.swapaxes(0, 1), shifts[:, :, 0].T, last, lost == 0
