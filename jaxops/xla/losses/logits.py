"""The statistics of given logits. The backward pass is elementwise, so it can overwrite them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.backends import Passes
from jaxops.core.casts import rounded
from jaxops.numerics.entropy import Statistics, Upstream, capped, upstream


class Call(NamedTuple):
    """The reference's operands and options."""

    logits: Array
    labels: Array
    smoothed: bool
    soft_cap: float | None = None


def forward(call: Call) -> Statistics:
    """Returns the statistics."""
    found = statistics(_widened(call), call.labels, call.smoothed)
    return Statistics(*(jnp.where(call.labels >= 0, x, 0) for x in found))


def backward(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    """Returns the gradient of the logits."""
    rows = upstream(outputs, cotangents, call.logits.shape[-1], call.smoothed)
    gradient = logit_gradient(_widened(call), call.labels, rows, call.soft_cap)
    return {"logits": jnp.where(call.labels[..., None] >= 0, gradient, 0).astype(call.logits.dtype)}


def _widened(call: Call) -> Array:
    dtype = call.logits.dtype
    return capped(rounded(call.logits.astype(accumulation_dtype(dtype)), dtype), call.soft_cap)


def statistics(z: Array, labels: Array, smoothed: bool) -> Statistics:
    """A label may lie outside these logits, and all of them may be -inf."""
    size = z.shape[-1]
    peak = jnp.maximum(lax.stop_gradient(z).max(-1), jnp.finfo(z.dtype).min)
    picked = jnp.take_along_axis(z, labels.clip(0, size - 1)[..., None], -1, mode="clip")[..., 0]
    return Statistics(
        peak,
        jnp.log(jnp.exp(z - peak[..., None]).sum(-1)),
        jnp.where((labels >= 0) & (labels < size), picked, 0),
        (peak[..., None] - z).mean(-1) if smoothed else jnp.zeros_like(picked),
    )


def logit_gradient(z: Array, labels: Array, rows: Upstream, cap: float | None) -> Array:
    """Returns the gradient of the logits before their cap, given those after it."""
    hit = labels[..., None] == lax.iota(labels.dtype, z.shape[-1])
    gradient = rows.share * jnp.exp(z - rows.peak) + jnp.where(hit, rows.picked, 0)
    if rows.each is not None:
        gradient += rows.each
    if cap is None:
        return gradient
    return gradient * jnp.where(z == -jnp.inf, 1, 1 - jnp.square(z / cap))


PASSES = Passes(Call, forward, backward)
