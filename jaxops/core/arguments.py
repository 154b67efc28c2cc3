"""Reads and checks the kinds of argument that many ops share."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


def as_array(x: Any, name: str) -> Array:
    """Reads `x` as `jax.numpy` does."""
    if isinstance(x, jax.Array):
        return x
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers, got {type(x).__name__}") from error


def as_floating(x: Any, name: str) -> Array:
    """Reads an array of real floating-point numbers."""
    x = as_array(x, name)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"{name} must have a floating-point type, got {x.dtype}; "
            f"cast it with {name}.astype(jnp.float32)"
        )
    return x


def as_mask(x: Any, name: str) -> Array:
    """Reads a boolean array."""
    x = as_array(x, name)
    if x.dtype != bool:
        raise TypeError(f"{name} must be boolean, got {x.dtype}; pass {name} != 0")
    return x


def as_positions(x: Any, name: str, *, low: int | None = None, high: int | None = None) -> Any:
    """Reads integers of any type, such as lengths. Concrete ones must lie in [low, high].

    Returns:
        A tracer as it is, else a NumPy array, whose values `is_concrete` lets the caller read.
        Pass either through `clamp_positions` before any arithmetic.
    """
    # An array that spans several hosts cannot be read on one.
    if not is_concrete(x) or not getattr(x, "is_fully_addressable", True):
        x = as_array(x, name)
    else:
        x = np.asarray(x)
        x = x.astype(np.int32) if x.size == 0 else x  # An empty list reads as floating point.
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {x.dtype}; cast it with astype(jnp.int32)")
    if not isinstance(x, np.ndarray):
        return x
    if x.size and ((low is not None and x.min() < low) or (high is not None and x.max() > high)):
        bounds = f"at least {low}" if high is None else f"between {low} and {high}"
        raise ValueError(f"{name} must be {bounds}, got values from {x.min()} to {x.max()}")
    # Without 64-bit mode JAX would wrap larger values round.
    return np.asarray(_clamp(np, x, -(2**31), 2**31 - 1), np.int32)


def clamp_positions(x: Array, low: int, high: int) -> Array:
    """Clamps integers of any type to [low, high] as int32, with no wrapping on the way."""
    return jnp.clip(_clamp(jnp, x, low, high).astype(jnp.int32), low, high)


def _clamp(xp: Any, x: Any, low: int, high: int) -> Any:
    limits = xp.iinfo(x.dtype)
    return xp.clip(x, *(x.dtype.type(min(max(b, limits.min), limits.max)) for b in (low, high)))


def is_concrete(x: Any) -> bool:
    """Tells whether the values of `x` are known at trace time."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))


def has_symbolic_shape(x: Array) -> bool:
    """Tells whether a size of `x` is not known at trace time, as `jax.export` allows."""
    return any(map(jax.export.is_symbolic_dim, x.shape))


def static_float(x: Any, name: str) -> float:
    """Reads a real number that must be known at trace time."""
    if not is_concrete(x):
        raise TypeError(f"{name} must be a Python number, not a traced value; make it static")
    if np.ndim(x) != 0 or np.asarray(x).dtype.kind in "OSUc":
        raise TypeError(f"{name} must be one real number, got {x!r}")
    return float(x)


def static_flag(flag: Any, name: str) -> bool:
    """Reads an option that must be known at trace time."""
    if not is_concrete(flag):
        raise TypeError(f"{name} must be a Python bool, not a traced value; make it static")
    return bool(flag)


def static_int(x: Any, name: str) -> int:
    """Reads an integer that must be known at trace time."""
    if not is_concrete(x):
        raise TypeError(f"{name} must be a Python integer, not a traced value; make it static")
    try:
        return operator.index(x)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {x!r}") from None


def canonical_axes(axis: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """Returns `axis` as a sorted tuple of distinct axes from 0 up. None stands for all."""
    if axis is None:
        return tuple(range(ndim))
    given = [static_int(a, "axis") for a in (axis if isinstance(axis, Sequence) else [axis])]
    if not all(-ndim <= a < ndim for a in given):
        remedy = f"use axes from {-ndim} to {ndim - 1}" if ndim else "it has none to name"
        raise ValueError(f"axis {axis} is out of range for an array with {ndim} axes; {remedy}")
    axes = tuple(sorted({a % ndim for a in given}))
    if len(axes) < len(given):
        raise ValueError(f"axis {axis} has a repeated axis; name each one once")
    return axes


def check_broadcasts_to(shape: Sequence[int], target: Sequence[int], name: str, form: str) -> None:
    """Raises unless `shape` broadcasts to `target`, which the message spells as `form`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(n not in (1, m) for n, m in pairs):
        raise ValueError(
            f"{name} must broadcast to {form} = {tuple(target)}, got shape {tuple(shape)}; "
            "give each axis that size or 1"
        )


def accumulation_dtype(*dtypes: DTypeLike) -> np.dtype[Any]:
    """Returns the type to compute in: the widest of `dtypes`, and at least float32."""
    with jax.numpy_dtype_promotion("standard"):
        wide = (d for d in dtypes if jnp.issubdtype(d, jnp.inexact) and jnp.dtype(d).itemsize > 2)
        return jnp.result_type(jnp.float32, *wide)
