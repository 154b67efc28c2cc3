"""Rotary position embeddings."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.core import arguments
from jaxops.core.foreign import accepts_foreign
from jaxops.core.tracing import compiled


@accepts_foreign
def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    base: float = 10000.0,
    frequencies: ArrayLike | None = None,
    interleaved: bool = False,
) -> Array:
    """Rotates pair i of each head's features by the angle `position * frequencies[i]`.

    Angles are at least float32, whatever the type of `x`. The result has the type of `x`.

    Args:
        x: `[..., T, N, H]`.
        positions: broadcasts to `[..., T]`. Integers, or real numbers for interpolated positions.
        base: sets the default frequencies, `base ** (-2 * i / H)`, for which H must be even.
        frequencies: `[F]`, in radians a position. The first 2F features turn; the rest stay.
        interleaved: pairs features 2i and 2i + 1, as GPT-J does. The default pairs i and i + F,
            as Llama does in Hugging Face's layout.

    Example:
        >>> x = jnp.array([[[1.0, 0.0]]])
        >>> jaxops.rope(x, [1], frequencies=[np.pi / 2]).round(3).astype(int).tolist()
        [[[0, 1]]]
    """
    x, positions = arguments.as_floating(x, "x"), arguments.as_array(positions, "positions")
    if x.ndim < 3:
        raise ValueError(
            f"x must have shape [..., T, N, H], got {x.shape}; for one head, add an axis of size 1"
        )
    if positions.dtype == bool or jnp.iscomplexobj(positions):
        raise TypeError(f"positions must be real numbers, got {positions.dtype}; pass integers")
    arguments.check_broadcasts_to(positions.shape, x.shape[:-2], "positions", "[..., T]")
    size = x.shape[-1]
    if frequencies is None:
        base = arguments.static_float(base, "base")
        if not base > 0:
            raise ValueError(f"base must be positive, got {base}; 10000.0 is usual")
        if size % 2:
            raise ValueError(
                f"x has the odd head size {size}, which cannot be paired; "
                "pass frequencies to rotate an even part of it"
            )
        frequencies = base ** (-np.arange(0, size, 2) / size)
        frequencies = frequencies.astype(arguments.accumulation_dtype(x.dtype))
    frequencies = arguments.as_array(frequencies, "frequencies")
    if frequencies.ndim != 1 or 2 * frequencies.size > size:
        raise ValueError(
            f"frequencies must have shape [F] with 2F at most the head size {size}, got "
            f"{frequencies.shape}; give one for each pair of features"
        )
    return _rope(x, positions, frequencies, interleaved=bool(interleaved))


@compiled
def _rope(x: Array, positions: Array, frequencies: Array, *, interleaved: bool) -> Array:
    dtype, pairs = arguments.accumulation_dtype(x.dtype), frequencies.size
    angles = positions.astype(dtype)[..., None, None] * frequencies.astype(dtype)
    # Unless they are stored, XLA computes the sines again for every head.
    cos, sin = lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    turned, rest = x[..., : 2 * pairs].astype(dtype), x[..., 2 * pairs :]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else jnp.split(turned, 2, -1)
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return jnp.concatenate([turned.reshape(*x.shape[:-1], 2 * pairs).astype(x.dtype), rest], -1)
