"""Reads and checks the kinds of argument that many ops share."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops.core.casts import saturate
from jaxops.enums._base import UpstreamEnum

E = TypeVar("E", bound=UpstreamEnum)


def as_array(x: Any, name: str) -> Array:
    """Reads `x` as `jax.numpy` does."""
    if isinstance(x, jax.Array):
        _refuse_key(x, name)
        return x
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers, got {type(x).__name__}") from error
    except OverflowError as error:
        raise ValueError(
            f"{name} holds an integer too large for JAX's default type; pass it as a float"
        ) from error


def _refuse_key(x: Any, name: str) -> None:
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        raise TypeError(f"{name} cannot be a PRNG key; check the order of the arguments")


def as_real(x: Any, name: str) -> Array:
    """Reads an array of real numbers of any type."""
    x = as_array(x, name)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, got {x.dtype}; pass {name}.real")
    return x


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


def as_exact(x: Any, name: str) -> Any:
    """Reads numbers at full width: into NumPy if they are concrete, and else as a JAX array."""
    # An array that spans several hosts cannot be read on one.
    if not is_concrete(x) or not getattr(x, "is_fully_addressable", True):
        return as_array(x, name)
    try:
        array = np.asarray(x)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(
            f"{name} must be an array of numbers of at most 64 bits, got {type(x).__name__}"
        )
    return array


def as_integers(x: Any, name: str) -> Any:
    """Reads integers of any dtype at full width, as `as_exact` does."""
    x = as_exact(x, name)
    if isinstance(x, np.ndarray) and x.size == 0:  # An empty list reads as floating point.
        return np.zeros(x.shape, np.int32)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {x.dtype}; cast it with astype(jnp.int32)")
    return x


def as_positions(x: Any, name: str, *, low: int | None = None, high: int | None = None) -> Any:
    """Reads integers of any type, such as lengths. Concrete ones must lie in [low, high].

    Returns:
        A tracer as it is, else a NumPy array, whose values `is_concrete` lets the caller read.
        Pass either through `clamp_positions` before any arithmetic.
    """
    x = as_integers(x, name)
    if not isinstance(x, np.ndarray):
        return x
    high = high if isinstance(high, int) else None  # A symbolic bound cannot be checked.
    if x.size and ((low is not None and x.min() < low) or (high is not None and x.max() > high)):
        bounds = f"at least {low}" if high is None else f"between {low} and {high}"
        raise ValueError(f"{name} must be {bounds}, got values from {x.min()} to {x.max()}")
    # Without 64-bit mode JAX would wrap larger values around.
    return np.asarray(saturate(x, np.int32))


def clamp_positions(x: Array, low: int, high: int) -> Array:
    """Clamps integers of any type to [low, high] as int32, with no wrapping on the way."""
    return jnp.clip(saturate(x, np.int32), low, high).astype(jnp.int32)


def shift_positions(x: Any, by: int, limit: int) -> Any:
    """Returns `x + by` clamped to [-limit, limit] as int32, however large the two terms are."""
    info = jnp.iinfo(x.dtype)
    low, high = (min(max(n - by, info.min), info.max) for n in (-limit, limit))
    clipped = x.clip(x.dtype.type(low), x.dtype.type(high))
    # The difference is small, so it is right even if both casts wrap around.
    above = clipped.astype(np.int32) - np.asarray(low, x.dtype).astype(np.int32)
    return above + np.int32(min(max(low + by, -limit), limit))


def is_concrete(x: Any) -> bool:
    """Tells whether the values of `x` are known at trace time."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))


def static_float(x: Any, name: str) -> float:
    """Reads a real number that must be known at trace time."""
    if not is_concrete(x):
        raise TypeError(f"{name} must be a Python number, not a traced value; make it static")
    _refuse_key(x, name)
    if isinstance(x, int):  # Of any size.
        return math.inf if x > sys.float_info.max else float(max(x, -sys.float_info.max))
    if isinstance(x, Sequence) or np.ndim(x) != 0 or np.asarray(x).dtype.kind in "OSUc":
        raise TypeError(f"{name} must be one real number, got {x!r}")
    return float(x)


def static_flag(flag: Any, name: str) -> bool:
    """Reads an option that must be known at trace time."""
    if not is_concrete(flag):
        raise TypeError(f"{name} must be a Python bool, not a traced value; make it static")
    _refuse_key(flag, name)
    if math.prod(getattr(flag, "shape", ())) != 1:
        raise TypeError(
            f"{name} must be one bool, got an array of shape {flag.shape}; pass True or False"
        )
    return bool(flag)


def static_int(x: Any, name: str) -> int:
    """Reads an integer that must be known at trace time."""
    if not is_concrete(x):
        raise TypeError(f"{name} must be a Python integer, not a traced value; make it static")
    try:
        return operator.index(x)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {x!r}") from None


def read_enum(kind: type[E], value: Any, name: str) -> E:
    """Reads a member of an enum in any spelling."""
    try:
        return kind.parse(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def read_dropout(rate: Any, key: Any) -> tuple[float, Array | None]:
    """Reads `dropout_rate`, and the `dropout_key` if it needs one."""
    rate = static_float(rate, "dropout_rate")
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate must lie in [0, 1), got {rate}; it is the share to drop")
    if rate == 0:
        return rate, None
    if key is None:
        raise ValueError(
            f"dropout_rate={rate} needs a dropout_key; pass dropout_key=jax.random.key(seed), "
            "or dropout_rate=0.0 for inference"
        )
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if typed else dtype == jnp.uint32 and np.ndim(key) == 1):
        raise TypeError(
            f"dropout_key must be one PRNG key, got {type(key).__name__} of shape {shape}; "
            "make one with jax.random.key(seed)"
        )
    return rate, key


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


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Tells whether `shape` broadcasts to `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(n in (1, m) for n, m in pairs)


def check_broadcasts_to(shape: Sequence[int], target: Sequence[int], name: str, form: str) -> None:
    """Raises unless `shape` broadcasts to `target`, which the message spells as `form`."""
    if not broadcasts_to(shape, target):
        raise ValueError(
            f"{name} must broadcast to {form} = {tuple(target)}, got shape {tuple(shape)}; "
            "give each axis that size or 1"
        )


def accumulation_dtype(*dtypes: DTypeLike) -> np.dtype[Any]:
    """Returns the type to compute in: the widest of `dtypes`, and at least float32."""
    with jax.numpy_dtype_promotion("standard"):
        wide = (d for d in dtypes if jnp.issubdtype(d, jnp.inexact) and jnp.dtype(d).itemsize > 2)
        return jnp.result_type(jnp.float32, *wide)
