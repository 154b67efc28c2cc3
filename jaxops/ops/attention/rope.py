"""Rotary position embeddings."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.core import arguments
from jaxops.core.foreign import accepts_foreign
from jaxops.core.sharding import Signature, with_inferred_shardings
from jaxops.core.tracing import compiled, with_current_settings
from jaxops.ops.rope_frequencies import RopeFrequencies


@accepts_foreign
def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    base: float = 10000.0,
    frequencies: ArrayLike | RopeFrequencies | None = None,
    interleaved: bool = False,
) -> Array:
    """Rotates pair i of each head's features by the angle `position * frequencies[i]`.

    Angles are computed in float64, so large positions are as accurate as small ones. Positions and
    frequencies given as Python numbers or NumPy arrays keep their 64-bit precision. The result has
    the dtype of `x`.

    Args:
        x: `[..., T, N, H]`.
        positions: broadcasts to `[..., T]`. Integers, or real numbers for interpolated positions.
        base: sets the default frequencies, `base ** (-2 * i / H)`, for which H must be even.
        frequencies: `[F]`, in radians per position. The first 2F features are rotated, and the rest
            are unchanged. If this is the result of `rope_frequencies`, the rotated features are
            also multiplied by its `attention_factor`.
        interleaved: pairs features 2i and 2i + 1, as GPT-J does. The default pairs i and i + F,
            as Llama does in Hugging Face's layout.

    Example:
        >>> x = jnp.array([[[1.0, 0.0]]])
        >>> jaxops.rope(x, [1], frequencies=[np.pi / 2]).round(3).astype(int).tolist()
        [[[0, 1]]]
    """
    x, places = arguments.as_floating(x, "x"), _read_exact(positions, "positions")
    if x.ndim < 3:
        raise ValueError(
            f"x must have shape [..., T, N, H], got {x.shape}; for one head, add an axis of size 1"
        )
    if places.dtype == bool:
        raise TypeError("positions must be real numbers, got bool; pass integers")
    arguments.check_broadcasts_to(places.shape, x.shape[:-2], "positions", "[..., T]")
    size, factor = x.shape[-1], None
    if isinstance(frequencies, RopeFrequencies):
        frequencies, factor = frequencies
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
    rates = _read_exact(frequencies, "frequencies")
    if rates.ndim != 1 or 2 * rates.size > size:
        raise ValueError(
            f"frequencies must have shape [F] with 2F at most the head size {size}, got "
            f"{rates.shape}; give one for each pair of features"
        )
    interleaved = arguments.static_flag(interleaved, "interleaved")
    return _rope(x, _terms(places), _terms(rates), factor, interleaved=interleaved)


def _read_exact(x: Any, name: str) -> Any:
    x = (arguments.as_array if isinstance(x, jax.Array) else arguments.as_exact)(x, name)
    if jnp.iscomplexobj(x):
        raise TypeError(f"{name} must be real numbers, got {x.dtype}; pass {name}.real")
    return x


def _terms(x: Any) -> list[Any]:
    """Splits `x` into arrays that sum to it, so that no precision is lost without 64-bit mode."""
    if not isinstance(x, np.ndarray) or x.itemsize < 8:
        return [x]
    terms, rest = [], x.astype(np.float64)
    for _ in range(3):
        terms.append(np.asarray(rest, np.float32))
        rest = rest - np.where(np.isfinite(rest), terms[-1], 0)
    return terms


def _angles(positions: list[Array], frequencies: list[Array], dtype: Any) -> Array:
    """Returns angles `[..., T, 1, F]`, reduced to [-pi, pi] so that `dtype` is precise enough."""

    def total(terms: list[Array], dtype: Any) -> Array:
        return sum((x.astype(dtype) for x in terms[1:]), terms[0].astype(dtype))

    def product(positions: list[Array], frequencies: list[Array], dtype: Any) -> Array:
        return total(positions, dtype)[..., None, None] * total(frequencies, dtype)

    @jax.custom_jvp
    def wrapped(positions: list[Array], frequencies: list[Array]) -> Array:
        with jax.enable_x64(True):
            angles = product(positions, frequencies, jnp.float64)
            return (angles - math.tau * lax.round(angles / math.tau)).astype(dtype)

    @wrapped.defjvp
    @with_current_settings
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        plain = functools.partial(product, dtype=dtype)
        return wrapped(*primals), jax.jvp(plain, primals, tangents)[1]

    return wrapped(positions, frequencies)


@compiled
def _rope(
    x: Array, positions: list[Array], frequencies: list[Array], factor: Any, *, interleaved: bool
) -> Array:
    arrays, tree = jax.tree.flatten((x, positions, frequencies, factor))

    def rotate(*arrays: Array) -> tuple[Array]:
        return (_rotated(*jax.tree.unflatten(tree, arrays), interleaved=interleaved),)

    # The result is sharded like `x`, whatever the other operands' shardings.
    labels = tuple(f"axis{i}" for i in range(x.ndim))
    signature = Signature((labels, *((None,) * jnp.ndim(y) for y in arrays[1:])), (labels,))
    return with_inferred_shardings(rotate, signature, arrays)[0]


def _rotated(
    x: Array, positions: list[Array], frequencies: list[Array], factor: Any, *, interleaved: bool
) -> Array:
    dtype, pairs = arguments.accumulation_dtype(x.dtype), frequencies[0].size
    angles = _angles(positions, frequencies, dtype)
    gain = 1 if factor is None else jnp.asarray(factor, dtype)
    # Unless the sines are materialized, XLA recomputes them for every head.
    cos, sin = lax.optimization_barrier((gain * jnp.cos(angles), gain * jnp.sin(angles)))
    turned, rest = x[..., : 2 * pairs].astype(dtype), x[..., 2 * pairs :]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else jnp.split(turned, 2, -1)
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return jnp.concatenate([turned.reshape(*x.shape[:-1], 2 * pairs).astype(x.dtype), rest], -1)
