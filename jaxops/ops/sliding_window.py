"""The products of dilated sliding-window attention, on checked arguments."""

import functools
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype, clamp_positions
from jaxops.core.tracing import compiled
from jaxops.ops.sequence_batch import allowing_gathers, over_batch
from jaxops.reference import sliding_window as reference
from jaxops.xla import sliding_window as xla

# With fewer slots the banded form gains little, and its sorted copies outweigh the scores.
_BANDED_SLOTS = 16


@compiled
def window_product(
    a: Array, b: Array, dilation: Array, *, which: Literal["score", "context"], w: int, slots: int
) -> Array:
    """Returns the scores of queries and keys, or the context of weights and values."""
    steps, dtype = a.shape[-3], jnp.result_type(a, b)
    if a.size == 0 or b.size == 0:
        return jnp.zeros((*a.shape[:-1], slots if which == "score" else b.shape[-1]), dtype)

    def rows(batched: Any, dilation: Array) -> list[Array]:
        a, b = (x.astype(accumulation_dtype(dtype)) for x in batched)
        dilation = jnp.broadcast_to(clamp_positions(dilation, 1, steps), a.shape[2])
        operands = a, b, dilation, _inside(steps, steps, dilation, w, slots)
        by_slot, banded = (functools.partial(getattr(m, which), w=w) for m in (reference, xla))
        if not _BANDED_SLOTS <= slots <= 2 * steps:
            return [by_slot(*operands).astype(dtype)]
        # The banded form would carry a NaN or inf beyond the windows that hold it.
        finite = jnp.isfinite(lax.stop_gradient(a.sum() + b.sum()))
        return [lax.cond(finite, banded, by_slot, *operands).astype(dtype)]

    return over_batch(allowing_gathers(rows), a.shape[:-3], (a, b), dilation, num_results=1)[0]


@compiled
def window_mask(like: Array, dilation: Array, lengths: Array, *, w: int) -> Array:
    """Returns 1 where a step and the step that its slot addresses both lie within the length."""
    steps, _, slots = like.shape[-3:]
    dilation = clamp_positions(dilation, 1, max(steps, 1))
    inside = _inside(steps, clamp_positions(lengths, 0, steps), dilation, w, slots)
    return jnp.where(inside, 1, jnp.zeros_like(like))


def _inside(steps: int, lengths: Array | int, dilation: Array, w: int, slots: int) -> Array:
    """Flags the slots [..., T, H, W] in range. It divides, since a product could overflow."""
    before = jnp.arange(steps)[:, None, None]
    after = jnp.expand_dims(lengths, (-1, -2, -3)) - 1 - before
    distance, dilation = jnp.arange(slots) - w, dilation[..., None]
    return (after >= 0) & (-distance <= before // dilation) & (distance <= after // dilation)
