"""The matmuls of dilated sliding-window attention, on validated arguments."""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from jaxops.core import dispatch
from jaxops.core.arguments import accumulation_dtype, clamp_positions
from jaxops.core.backends import Implementation
from jaxops.core.op import Layout, Op
from jaxops.core.tracing import compiled
from jaxops.ops.sequence_batch import allowing_gathers, over_batch
from jaxops.reference.attention import sliding_window as reference
from jaxops.xla.attention import sliding_window as xla


def _layout() -> Layout:
    steps = ("batch", None, None, None)
    return {"a": steps, "b": steps, "dilation": (None,), "inside": (None,) * 3}, [steps]


_OP = Op(
    reference.product, _layout, {"xla": xla.PASSES}, hints=frozenset({"by_slot"}), opaque=False
)


@compiled
def window_product(
    a: Array,
    b: Array,
    dilation: Array,
    *,
    which: Literal["score", "context"],
    w: int,
    slots: int,
    implementation: Implementation | None,
) -> Array:
    """Returns the scores of queries and keys, or the context of weights and values."""
    steps, dtype = a.shape[-3], jnp.result_type(a, b)

    def rows(batched: Any, dilation: Array) -> list[Array]:
        a, b = (x.astype(accumulation_dtype(dtype)) for x in batched)
        dilation = jnp.broadcast_to(_clamped(dilation, steps), a.shape[2])
        inside = _inside(steps, steps, dilation, w, slots)
        (y,) = dispatch.run(
            _OP,
            f"sldwin_atten_{which}",
            {"a": a, "b": b, "dilation": dilation, "inside": inside},
            implementation,
            which=which,
            w=w,
            by_slot=reference.product,
        )
        return [y.astype(dtype)]

    return over_batch(allowing_gathers(rows), a.shape[:-3], (a, b), dilation, num_results=1)[0]


@compiled
def window_mask(like: Array, dilation: Array, lengths: Array, *, w: int) -> Array:
    """Returns 1 where a step and the step that its slot addresses both lie within the length."""
    steps, _, slots = like.shape[-3:]
    dilation = _clamped(dilation, steps)
    inside = _inside(steps, clamp_positions(lengths, 0, steps), dilation, w, slots)
    return jnp.where(inside, 1, jnp.zeros_like(like))


def _clamped(dilation: Array, steps: int) -> Array:
    """Clamps the dilation to the length, beyond which it addresses no other step."""
    return clamp_positions(dilation, 1, steps + 1)


def _inside(steps: int, lengths: Array | int, dilation: Array, w: int, slots: int) -> Array:
    """Flags the slots [..., T, H, W] in range. It divides, since a product could overflow."""
    before = jnp.arange(steps)[:, None, None]
    after = jnp.expand_dims(jnp.asarray(lengths), (-1, -2, -3)) - 1 - before
    distance, dilation = jnp.arange(slots) - w, dilation[..., None]
    return (after >= 0) & (-distance <= before // dilation) & (distance <= after // dilation)
