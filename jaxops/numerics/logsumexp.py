"""A log-sum-exp for scores that may all be -inf, as those of a CRF or of CTC."""

import jax.numpy as jnp
from jax import Array, lax


def finite_max(x: Array, axis: int) -> Array:
    """Returns a constant to subtract from scores: the maximum, or 0 where that is not finite."""
    largest = lax.stop_gradient(x).max(axis, keepdims=True)
    return jnp.where(jnp.isfinite(largest), largest, 0)


def log_sum_exp(x: Array, axis: int) -> Array:
    """A log-sum-exp that is -inf for all -inf input, with zero derivatives of every order."""
    shift = finite_max(x, axis)
    total = jnp.exp(x - shift).sum(axis)
    empty = total == 0
    return jnp.where(empty, -jnp.inf, jnp.log(jnp.where(empty, 1, total)) + shift.squeeze(axis))
