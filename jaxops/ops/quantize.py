"""8-bit quantization, with a scale for each slice."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops.core.arguments import as_floating, canonical_axes
from jaxops.core.backends import Implementation
from jaxops.core.casts import is_float8
from jaxops.core.dispatch import run
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.tracing import compiled
from jaxops.reference import quantize as reference


class Quantized(NamedTuple):
    """8-bit values, and a float32 scale for each slice."""

    values: Array
    scale: Array


def _layout(x: Array, axes: tuple[int, ...]) -> Layout:
    labels = tuple(f"axis{i}" for i in range(x.ndim))
    return {"x": labels}, (labels, tuple(a for i, a in enumerate(labels) if i not in axes))


_OP = Op(reference.quantize, _layout)


@accepts_foreign
def quantize(
    x: ArrayLike,
    dtype: DTypeLike,
    *,
    axis: int | Sequence[int] | None = -1,
    implementation: Implementation | None = None,
) -> Quantized:
    """Quantizes `x` to 8 bits, so that `values * expand_dims(scale, axis)` is nearest to `x`.

    A slice's scale is its largest finite magnitude divided by the dtype's largest value, or 1 if
    the slice is all zeros. Infinities saturate. NaN stays NaN in float8. int8 cannot represent NaN,
    so the slice's scale becomes NaN instead.

    Args:
        x: floating-point numbers.
        dtype: int8, or a float8 dtype such as `jnp.float8_e4m3fn`.
        axis: the axes along which numbers share a scale; None for all.
        implementation: "xla" and "reference" run the same code.

    Example:
        >>> values, scale = jaxops.quantize(jnp.array([-254.0, 100.0, 1.2]), jnp.int8)
        >>> values.tolist(), scale.item()
        ([-127, 50, 1], 2.0)
    """
    x = as_floating(x, "x")
    axes = canonical_axes(axis, x.ndim)
    return _quantize(x, dtype=_read_dtype(dtype), axes=axes, implementation=implementation)


def _read_dtype(given: Any) -> Any:
    problem = f"dtype must be int8 or a signed float8 type, got {given!r}; pass jnp.float8_e4m3fn"
    try:
        dtype = jnp.dtype(object if isinstance(given, Array) else given)
    except (TypeError, ValueError):
        raise TypeError(problem) from None
    if dtype != jnp.int8 and not (is_float8(dtype) and float(jnp.finfo(dtype).min) < 0):
        raise TypeError(problem)
    return dtype


@compiled
def _quantize(
    x: Array, *, dtype: Any, axes: tuple[int, ...], implementation: Implementation | None
) -> Quantized:
    return Quantized(*run(_OP, "quantize", {"x": x}, implementation, dtype=dtype, axes=axes))
