"""The forward-backward algorithm."""

import jax.numpy as jnp
from jax import Array

from jaxops.core.backends import Passes
from jaxops.numerics.logsumexp import finite_max
from jaxops.xla.crf.messages import Call, is_exact, send_all
from jaxops.xla.passes import redo_unless


def forward(call: Call) -> tuple[Array]:
    """Returns each tag's probability at each step."""
    marginals, exact = _marginals(call, by_products=True)
    return redo_unless(exact, (marginals,), lambda: differentiable_forward(call))


def differentiable_forward(call: Call) -> tuple[Array]:
    """Returns the marginals, computed in log space so that no score can underflow."""
    return (_marginals(call, by_products=False)[0],)


def _marginals(call: Call, by_products: bool) -> tuple[Array, Array]:
    backwards = call._replace(transitions=call.transitions.T, start=call.end)
    before, after = send_all(call, by_products)[0], send_all(backwards, by_products, True)[0]
    emissions, valid = call.steps
    logits = jnp.where(valid, before + emissions + after, -jnp.inf)
    weights = jnp.exp(logits - finite_max(logits, axis=2))
    total = weights.sum(2, keepdims=True)
    exact = is_exact(call, before) & is_exact(backwards, after, reverse=True)
    return (weights / jnp.where(total == 0, 1, total)).swapaxes(0, 1), exact


PASSES = Passes(Call, forward, differentiable_forward=differentiable_forward)
