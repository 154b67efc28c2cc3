"""The parts of attention's gradients that need no pass over the query-key pairs."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

# A log-sum-exp beyond this is rounded by more than 2**-16 in float32. With a bias of -1e9 on a
# whole row, it has lost the logarithm of the sum altogether.
COARSE_LSE = 256


def summed_like(like: Array, x: Array) -> Array:
    """Sums over the axes along which `like` was broadcast."""
    return x.sum(tuple(i for i, n in enumerate(like.shape) if n < x.shape[i]), keepdims=True)


def baseline(out: Array, d_out: Array, d_lse: Array | None) -> Array:
    """Returns b in `d_logits = p * (d_p - b)`, ignoring the NaN cotangents of padded queries."""
    total = jnp.where(out != 0, out * d_out, 0).sum(-1, keepdims=True)
    return total if d_lse is None else total - d_lse


def sink_gradient(
    sinks: Any, heads_first: bool, outputs: Sequence[Array], cotangents: Sequence[Any]
) -> Array:
    """Returns the gradient of the sinks: logits like any other, whose value is zero."""
    (out, lse), (d_out, d_lse) = outputs, cotangents
    d_total = None if d_lse is None else d_lse[..., None]
    own = baseline(out, d_out.astype(lse.dtype), d_total)[..., 0]
    time_axis = -1 if heads_first else -2
    logits = jnp.expand_dims(sinks, time_axis)
    share = jnp.where(logits == lse, 1, jnp.exp(logits - lse))  # Both may be infinite.
    return summed_like(sinks, -jnp.where(lse == -jnp.inf, 0, share * own).sum(time_axis))


def stored_gradients(operands: Mapping[str, Any], of_true: Mapping[str, Any]) -> dict[str, Array]:
    """Backpropagates from dequantized keys and values to the stored arrays and their scales."""
    gradients = dict(of_true)
    for name in ("key", "value"):
        x, scale, d_true = operands[name], operands[f"{name}_scale"], of_true.get(name)
        if scale is not None and d_true is not None:
            gradients[name] = _product_like(x, d_true, scale[..., None])
            gradients[f"{name}_scale"] = _product_like(scale[..., None], d_true, x)[..., 0]
    return gradients


def _product_like(like: Array, d_true: Array, factor: Array) -> Array:
    terms = jnp.where(d_true == 0, 0, d_true * factor.astype(d_true.dtype))  # Padding may be NaN.
    return summed_like(like, terms)
