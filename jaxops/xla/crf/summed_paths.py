"""The logarithm of the sum over all paths, and its gradient."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.backends import Passes
from jaxops.numerics.logsumexp import finite_max, log_sum_exp
from jaxops.xla.crf.messages import Call, has_no_path, is_exact, product, send_all
from jaxops.xla.passes import largest_in_batch, redo_unless

_SCORES = ("emissions", "transitions", "start", "end")


def forward(call: Call) -> tuple[Array, ...]:
    """Returns the reference's outputs, followed by the messages if `saving`."""
    results = _results(call, by_products=True)
    exact = is_exact(call, results[2])
    return redo_unless(exact, results[: 2 + call.saving], lambda: differentiable_forward(call))


def differentiable_forward(call: Call) -> tuple[Array, ...]:
    """Computes the sum over paths in log space, so that no score can underflow."""
    return _results(call, by_products=False)[: 2 + call.saving]


def _results(call: Call, by_products: bool) -> tuple[Array, ...]:
    arrived, shifts, last = send_all(call, by_products)
    return shifts, log_sum_exp(last + call.end, axis=1), arrived


def backward(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    """Returns the gradient of each score. The shifts are constants, and have none."""
    _, rest, arrived = outputs
    d_rest = jnp.zeros_like(rest) if cotangents[1] is None else cotangents[1]

    def in_logarithms() -> dict[str, Array]:
        scores: dict[str, Any] = {name: getattr(call, name) for name in _SCORES}
        return jax.vjp(lambda scores: differentiable_forward(call._replace(**scores))[1], scores)[
            1
        ](d_rest)[0]

    alpha = arrived + call.steps[0]
    weights = jnp.exp(alpha - finite_max(alpha, axis=2))
    sums = product(weights, call.factors)
    lost = largest_in_batch(~has_no_path(call, arrived, sums < call.least_sum))
    return lax.cond(lost, in_logarithms, lambda: _by_products(call, arrived, weights, sums, d_rest))


def _by_products(
    call: Call, arrived: Array, weights: Array, sums: Array, d_rest: Array
) -> dict[str, Array]:
    """Sends each tag's probability back to the tags before it, by their shares in its sum."""
    (emissions, valid), factors = call.steps, call.factors
    step_numbers = jnp.arange(len(valid))[:, None, None]
    is_last = step_numbers == jnp.where(valid, step_numbers, -1).max(0)
    ends = jnp.where(is_last, arrived + emissions, -jnp.inf).max(0)
    ends = ends - finite_max(ends, axis=1) + call.end
    ends = jnp.exp(ends - finite_max(ends, axis=1))
    d_end = ends / jnp.maximum(ends.sum(1, keepdims=True), 1) * d_rest[:, None]

    def step(later: Array, now: Any) -> tuple[Array, Any]:
        weights, sums, valid, is_last = now
        shares = jnp.where(valid & ~(sums < call.least_sum), later / sums, 0)
        own = jnp.where(is_last, d_end, weights * product(shares, back))
        return jnp.where(valid, own, later), (own, shares)

    back, steps = factors.T, (weights, sums, valid, is_last)
    d_start, (d_emissions, shares) = lax.scan(step, jnp.zeros_like(d_end), steps, reverse=True)
    pairs = jnp.einsum("tbi,tbj->ij", weights, shares, precision=lax.Precision.HIGHEST)
    gradients = d_emissions.swapaxes(0, 1), factors * pairs, d_start.sum(0), d_end.sum(0)
    return dict(zip(_SCORES, gradients, strict=True))


PASSES = Passes(Call, forward, backward, differentiable_forward=differentiable_forward)
